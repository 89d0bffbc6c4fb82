"""The models whose text we produce: the tuned decoder, and the wrapper for the rest of mlx-lm's."""
