"""The models whose text we produce: the tuned decoder, and stock mlx-lm for the rest."""
