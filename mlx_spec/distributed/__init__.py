"""Runs one model across several processes that `mlx.launch` has started."""
