"""The hot operations: plain-MLX twins that specify them, and the back ends that run them faster."""
