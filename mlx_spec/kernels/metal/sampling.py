"""Launches the kernels that sample tokens and select draft candidates. They keep no state.

Each function has the arguments and the result of its reference implementation, in `kernels/sampling.py`.
"""

import mlx.core as mx

from mlx_spec.kernels.metal.library import MAX_THREADGROUP, SIMD_WIDTH, MetalLibrary, padded
from mlx_spec.kernels.sampling import SamplingParams

MAX_TOP_K = 512  # the largest `k` of `launch_top_k`

# The numbers of the variants of top-k. The second takes two dispatches, and lets a few rows occupy more of the GPU.
WHOLE_ROWS = 0
SPLIT_ROWS = 1
PARTS_PER_ROW = 8
MIN_SPLIT_SIZE = 2**14 + 1  # Each part then has more than MAX_TOP_K tokens.


def launch_sample(library: MetalLibrary, logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
    """Sample one token from each row of `logits [rows, vocabulary]`."""
    rows, size = logits.shape
    settings = mx.array([sampling.temperature, sampling.top_p, min(sampling.top_k, size), sampling.min_p], mx.float32)
    (tokens,) = library.launch(
        "sample",
        inputs=[padded(logits), padded(keys), settings],
        template=[],
        grid=(MAX_THREADGROUP, rows, 1),
        threadgroup=(MAX_THREADGROUP, 1, 1),
        outputs=[((rows,), mx.int32)],
    )
    return tokens


def launch_gumbel(library: MetalLibrary, tokens: mx.array, keys: mx.array) -> mx.array:
    """Return the Gumbel noise that sampling would add to each of `tokens [rows, pool]`."""
    rows, pool = tokens.shape
    (noise,) = library.launch(
        "gumbel",
        inputs=[padded(tokens.astype(mx.int32)), padded(keys)],
        template=[],
        grid=(pool, rows, 1),
        threadgroup=(SIMD_WIDTH, 1, 1),
        outputs=[(tokens.shape, mx.float32)],
    )
    return noise


def top_k_variants(rows: int, size: int, cores: int) -> tuple[int, ...]:
    """Return the variants of `launch_top_k` for so many rows of this size, with the default first."""
    if size < MIN_SPLIT_SIZE:
        return (WHOLE_ROWS,)
    # Ranking a part takes as much arithmetic as ranking a whole row, so a split pays only where cores would idle.
    has_idle_cores = rows * PARTS_PER_ROW <= 2 * cores
    return (SPLIT_ROWS, WHOLE_ROWS) if has_idle_cores else (WHOLE_ROWS, SPLIT_ROWS)


def launch_top_k(library: MetalLibrary, logits: mx.array, k: int, variant: int) -> tuple[mx.array, mx.array]:
    """Return the ids and the log-probabilities of each row's likeliest tokens, both `[rows, k]`."""
    rows = logits.shape[0]
    parts = PARTS_PER_ROW if variant == SPLIT_ROWS else 1
    lists_shape = (rows, parts, k) if variant == SPLIT_ROWS else (rows, k)
    ids, logprobs, totals = library.launch(
        "top_k",
        inputs=[padded(logits), k, parts],
        template=[],
        grid=(MAX_THREADGROUP, rows * parts, 1),
        threadgroup=(MAX_THREADGROUP, 1, 1),
        outputs=[(lists_shape, mx.int32), (lists_shape, mx.float32), ((rows, parts, 2), mx.float32)],
    )
    if variant == SPLIT_ROWS:
        ids, logprobs = library.launch(
            "top_k_merge",
            inputs=[logits, ids, totals],
            template=[],
            grid=(parts * k, rows, 1),
            threadgroup=(SIMD_WIDTH, 1, 1),
            outputs=[((rows, k), mx.int32), ((rows, k), mx.float32)],
        )
    return ids, logprobs
