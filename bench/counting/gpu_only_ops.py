"""Makes MLX and mlx-lm build, on a CPU, the graph that they would build on an M5.

On a CPU, `mx.fast` expands each of its operations into many primitives. Here each becomes the one that a GPU has.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx_lm.models import gated_delta

from bench.counting.graph import extension
from mlx_spec.kernels import compilation

MAX_VECTOR_ATTENTION_ROWS = 8
MAX_VECTOR_ATTENTION_QUERIES = 32  # for each KV head
WIDE_HEAD_DIM = 256
MIN_ROWS_TO_FUSE_WIDE_HEADS = 512  # This is for an M5, and a causal mask.

_attention = mx.fast.scaled_dot_product_attention
_dequantize = mx.dequantize


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    if weight is None:
        return extension().placeholder("RMSNorm", [x], [x])[0]
    if x.dtype != weight.dtype:
        dtype = mx.result_type(x, weight)
        x = x.astype(dtype)
        weight = weight.astype(dtype)
    return extension().placeholder("RMSNorm", [x, weight], [x])[0]


def _rope(x: mx.array, dims: int, *, offset: int | mx.array, freqs: mx.array | None = None, **_: Any) -> mx.array:
    inputs = [array for array in (x, offset, freqs) if isinstance(array, mx.array)]
    return extension().placeholder("RoPE" if dims == x.shape[-1] else "PartialRoPE", inputs, [x])[0]


def _scaled_dot_product_attention(
    q: mx.array, k: mx.array, v: mx.array, *, mask: mx.array | str | None = None, **options: Any
) -> mx.array:
    _, heads, rows, head_dim = q.shape
    if rows <= MAX_VECTOR_ATTENTION_ROWS:
        is_fused = rows * heads // k.shape[1] <= MAX_VECTOR_ATTENTION_QUERIES
    else:
        is_fused = head_dim < WIDE_HEAD_DIM or (isinstance(mask, str) and rows >= MIN_ROWS_TO_FUSE_WIDE_HEADS)
    if not (is_fused or options.get("force_fused")):
        return _attention(q, k, v, mask=mask, **options)  # A GPU then runs the same separate steps as a CPU.
    inputs = [array for array in (q, k, v, mask) if isinstance(array, mx.array)]
    return extension().placeholder("ScaledDotProductAttention", inputs, [q])[0]


def _dequantize_in_one_step(*arguments: Any, **options: Any) -> mx.array:
    inputs = [array for array in (*arguments, *options.values()) if isinstance(array, mx.array)]
    return extension().placeholder("Dequantize", inputs, [_dequantize(*arguments, **options)])[0]


def _gated_delta_update(*arguments: mx.array | None, **options: mx.array | None) -> list[mx.array]:
    inputs = [array for array in (*arguments, *options.values()) if array is not None]
    q, _, v = inputs[:3]
    batch, _, value_heads, value_dim = v.shape
    state = mx.zeros((batch, value_heads, value_dim, q.shape[-1]))
    return extension().placeholder("GatedDeltaUpdate", inputs, [v, state])


@contextmanager
def building_gpu_graphs() -> Iterator[None]:
    """Within this block, graphs have a GPU's primitives and fused kernels, and only a `SimulatedGpu` can run them."""
    as_on_a_mac = {"default_device": lambda: mx.gpu, "metal": SimpleNamespace(is_available=lambda: True)}
    with ExitStack() as stack:
        for owner, name, replacement in [
            (mx.fast, "rms_norm", _rms_norm),
            (mx.fast, "rope", _rope),
            (mx.fast, "scaled_dot_product_attention", _scaled_dot_product_attention),
            (mx.fast, "gated_delta_update", _gated_delta_update),
            (mx, "dequantize", _dequantize_in_one_step),
            (compilation, "should_compile", lambda: True),
            (gated_delta, "mx", SimpleNamespace(**vars(mx) | as_on_a_mac)),
        ]:
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(
            patch.multiple(
                gated_delta,
                _gated_delta_kernel=gated_delta._make_gated_delta_kernel(),
                _gated_delta_kernel_packed=gated_delta._make_gated_delta_packed_kernel(),
            )
        )
        yield
