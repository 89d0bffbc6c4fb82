"""Scripts that measure mlx-spec. Run each from the repository's root, as `python -m bench.NAME`.

docs/benchmarks.md has their results.
"""

# On Linux, mlx_spec gives MLX a fast BLAS only if it is imported before MLX. This line ensures that for every script.
import mlx_spec  # noqa: F401
