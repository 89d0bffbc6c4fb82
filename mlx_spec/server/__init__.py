"""`mlx-spec serve`: OpenAI's protocol over the engine's one loop."""
