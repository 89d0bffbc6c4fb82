"""Speed against mlx-lm and against our own plain decoding, side by side."""
