"""Runs any other architecture through mlx-lm's own layers, with our caches, positions and matmul."""
