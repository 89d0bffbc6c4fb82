"""The `mlx-spec` command. Each subcommand imports the library only when it runs."""
