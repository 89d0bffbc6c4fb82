"""What `mlx-spec bench` runs: it times mlx-lm, our plain decoding and each way of drafting on the same prompts."""
