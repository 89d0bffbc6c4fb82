"""The workload of the attention kernels."""

from collections.abc import Callable

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase
from mlx_spec.kernels.metal.workloads.base import (
    NORM_EPS,
    TREE_PARENTS,
    LayerFunction,
    Workload,
    WorkloadLimits,
    normal,
    one_after_another,
)


def _attention(
    backend: Backend,
    limits: WorkloadLimits,
    rows: int,
    context: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    rope_dims: int,
    window: int,
    normed: bool,
    gated: bool,
) -> Workload:
    context = min(context, limits.context)
    norm = backend.norm(1 + 0.1 * normal(head_dim), NORM_EPS)
    rope = Rope.plain(rope_dims, base=1e7) if rope_dims else None
    norms = (norm, norm) if normed else None
    attention = backend.attention(AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rope, norms, window, gated))
    query_heads = 2 * heads if gated else heads  # each head's gate is as wide as its query
    qkv = normal(rows, (query_heads + 2 * kv_heads) * head_dim).astype(backend.dtype)

    def make_layer(seed: int) -> LayerFunction:
        cache = attention.make_cache()
        cache.restore(
            normal(kv_heads, context, head_dim, seed=2 * seed), normal(kv_heads, context, head_dim, seed=2 * seed + 1)
        )
        layout = TreeLayout.tree(context, TREE_PARENTS[:rows])
        if rows == 1:  # the kernel gets a single row only as the child of a row that is still pending
            mx.eval(attention(-qkv, [cache], [layout]))
            layout = TreeLayout(context, depths=mx.array([1]), mask=mx.array([[True, True]]))
        mx.eval(cache.buffers)
        return lambda x: attention(x, [cache], [layout])

    return one_after_another([make_layer(seed) for seed in range(limits.layers)], qkv)


WORKLOADS: dict[str, Callable[..., Workload]] = {"attention": _attention}


def survey(dispatcher: Dispatcher) -> list[KernelCase]:
    """Return the cases that `mlx-spec doctor` autotunes: some shapes of Qwen3.5-9B and its drafter."""
    heads = {"heads": 16, "kv_heads": 4, "head_dim": 256, "rope_dims": 64, "window": 0, "normed": True, "gated": True}
    return [
        dispatcher.case("attention", rows=16, context=1024, **heads),
        dispatcher.case("attention", rows=8, context=8192, **heads),
    ]
