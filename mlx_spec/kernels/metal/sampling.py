"""Launches the kernels that sample tokens and score draft candidates. They keep no state.

Each function has the arguments and the result of its reference implementation, in `kernels/sampling.py` or
`kernels/frontier.py`.
"""

import mlx.core as mx

from mlx_spec.kernels.metal.library import MAX_THREADGROUP, SIMD_WIDTH, MetalLibrary
from mlx_spec.kernels.sampling import SamplingParams, log_softmax

MAX_TOP_K = 512  # the largest `k` of `launch_top_k`
RESCORE_ALIGNMENT = 8  # the vectors of `launch_rescore` must have a multiple of this many elements


def launch_sample(library: MetalLibrary, logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
    """Sample one token from each row of `logits [rows, vocabulary]`."""
    rows, size = logits.shape
    settings = mx.array([sampling.temperature, sampling.top_p, min(sampling.top_k, size), sampling.min_p], mx.float32)
    (tokens,) = library.launch(
        "sample",
        inputs=[logits, keys, settings],
        template=[("T", logits.dtype)],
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
        inputs=[tokens, keys],
        template=[],
        grid=(pool, rows, 1),
        threadgroup=(SIMD_WIDTH, 1, 1),
        outputs=[(tokens.shape, mx.float32)],
    )
    return noise


def launch_top_k(library: MetalLibrary, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """Return the ids and the log-probabilities of each row's likeliest tokens, both `[rows, k]`."""
    rows = logits.shape[0]
    ids, logprobs = library.launch(
        "top_k",
        inputs=[logits, k],
        template=[],
        grid=(MAX_THREADGROUP, rows, 1),
        threadgroup=(MAX_THREADGROUP, 1, 1),
        outputs=[((rows, k), mx.int32), ((rows, k), mx.float32)],
    )
    return ids, logprobs


def launch_rescore(
    library: MetalLibrary, queries: mx.array, vectors: mx.array, logits: mx.array, depths: mx.array
) -> mx.array:
    """Return Weaver's log-probabilities `[nodes, pool]` for the candidate pool at each node's depth."""
    nodes = queries.shape[0]
    pool = vectors.shape[1]
    (scores,) = library.launch(
        "rescore",
        inputs=[queries, vectors, logits, depths],
        template=[],
        grid=(SIMD_WIDTH, pool, nodes),
        threadgroup=(SIMD_WIDTH, MAX_THREADGROUP // SIMD_WIDTH, 1),
        outputs=[((nodes, pool), mx.float32)],
    )
    return log_softmax(scores)
