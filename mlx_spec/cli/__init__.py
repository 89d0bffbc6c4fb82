"""The `mlx-spec` command.

Importing MLX and mlx-lm takes seconds. A subcommand therefore imports the library inside its functions, and `--help`
and most mistakes in the flags are answered without that wait.
"""
