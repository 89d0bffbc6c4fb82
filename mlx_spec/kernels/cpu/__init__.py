"""The CPU back end: C++ kernels and their launchers. Importing this package must not import MLX."""
