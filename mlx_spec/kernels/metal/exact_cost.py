"""Measures what the exact mode costs on this Mac, on four layers of Qwen3.5-9B with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.compare import REPEATS, Timer, best_times
from mlx_spec.kernels.metal.workloads.base import NORM_EPS, TREE_PARENTS, Workload, normal, random_matrix

GROUP_SIZE = 64
CONV_WIDTH = 4
DELTA_LAYERS = 3  # for each attention layer

Sublayer = Callable[[mx.array, TreeLayout], mx.array]


@dataclass(frozen=True)
class LayerSizes:
    """The sizes of the layers and of their passes. A DeltaNet has `heads` key heads, and twice as many value heads."""

    hidden: int = 4096
    intermediate: int = 12288
    heads: int = 16
    kv_heads: int = 4
    head_dim: int = 256
    delta_head_dim: int = 128
    context: int = 1024
    tree_nodes: int = 16
    prefill_rows: int = 512


QWEN_9B = LayerSizes()


class ExactCost(NamedTuple):
    """The time of a pass in the exact mode, divided by its time in the usual mode."""

    plain: float
    tree: float
    prefill: float


def measure_exact_cost(exact: Backend, usual: Backend, timer: Timer, sizes: LayerSizes) -> ExactCost:
    """Time the same passes on both backends, in turns.

    Raises:
        MlxSpecError: If the exact mode cannot run on this Mac.
    """
    exact_layers = _make_layers(exact, sizes)
    usual_layers = _make_layers(usual, sizes)

    def time_ratio(layout: TreeLayout) -> float:
        x = normal(layout.depths.size, sizes.hidden).astype(usual.dtype)
        exact_pass = _one_pass(exact_layers, x, layout)
        usual_pass = _one_pass(usual_layers, x, layout)
        mx.eval(exact_pass(), usual_pass())  # This compiles and autotunes.
        exact_seconds, usual_seconds = best_times(exact_pass, usual_pass, timer, REPEATS)
        return round(exact_seconds / usual_seconds, 2)

    return ExactCost(
        plain=time_ratio(TreeLayout.chain(sizes.context, 1)),
        tree=time_ratio(TreeLayout.tree(sizes.context, TREE_PARENTS[: sizes.tree_nodes])),
        prefill=time_ratio(TreeLayout.chain(sizes.context, sizes.prefill_rows)),
    )


def _one_pass(sublayers: list[Sublayer], x: mx.array, layout: TreeLayout) -> Workload:
    def run() -> list[mx.array]:
        y = x
        for sublayer in sublayers:
            y = sublayer(y, layout)
        return [y]

    return run


def _make_layers(backend: Backend, sizes: LayerSizes) -> list[Sublayer]:
    """Return the sublayers in order. Each has weights of its own, so that none is read from the GPU's caches."""
    sublayers = []
    for make_mixer in [_make_delta_net] * DELTA_LAYERS + [_make_attention]:
        sublayers.append(make_mixer(backend, sizes))
        sublayers.append(_make_mlp(backend, sizes))
    return sublayers


def _matrix(outputs: int, inputs: int) -> Matrix:
    return random_matrix(outputs, inputs, GROUP_SIZE, seed=0)


def _make_mlp(backend: Backend, sizes: LayerSizes) -> Sublayer:
    norm = backend.norm(mx.ones(sizes.hidden), NORM_EPS)
    gate_up = backend.gated_linear(_matrix(sizes.intermediate, sizes.hidden), _matrix(sizes.intermediate, sizes.hidden))
    down = backend.linear(_matrix(sizes.hidden, sizes.intermediate))
    return lambda x, _: down(gate_up(x, norm), residual=x)


def _make_attention(backend: Backend, sizes: LayerSizes) -> Sublayer:
    head_dim = sizes.head_dim
    head_norm = backend.norm(mx.ones(head_dim), NORM_EPS)
    rope = Rope.plain(head_dim // 4, base=1e7)
    norms = (head_norm, head_norm)
    spec = AttentionSpec(sizes.heads, sizes.kv_heads, head_dim, head_dim**-0.5, rope, norms, gated=True)
    attention = backend.attention(spec)
    cache = attention.make_cache()
    cached = normal(sizes.kv_heads, sizes.context, head_dim)
    cache.restore(cached, cached)
    norm = backend.norm(mx.ones(sizes.hidden), NORM_EPS)
    qkv = backend.linear(_matrix(2 * (sizes.heads + sizes.kv_heads) * head_dim, sizes.hidden))
    out = backend.linear(_matrix(sizes.hidden, sizes.heads * head_dim))
    return lambda x, layout: out(attention(qkv(x, norm), [cache], [layout]), residual=x)


def _make_delta_net(backend: Backend, sizes: LayerSizes) -> Sublayer:
    head_dim = sizes.delta_head_dim
    value_heads = 2 * sizes.heads
    channels = 2 * value_heads * head_dim
    spec = DeltaSpec(
        key_heads=sizes.heads,
        value_heads=value_heads,
        key_dim=head_dim,
        value_dim=head_dim,
        conv=normal(CONV_WIDTH, channels),
        a_log=normal(value_heads),
        dt_bias=normal(value_heads),
        norm=backend.norm(mx.ones(head_dim), NORM_EPS),
    )
    delta_net = backend.delta_net(spec)
    state = delta_net.new_state()
    norm = backend.norm(mx.ones(sizes.hidden), NORM_EPS)
    projection = backend.linear(_matrix(channels + value_heads * (head_dim + 2), sizes.hidden))
    out = backend.linear(_matrix(sizes.hidden, value_heads * head_dim))

    def run(x: mx.array, layout: TreeLayout) -> mx.array:
        mixed = delta_net(projection(x, norm), state, layout)
        state.commit([0])  # The next pass needs this commit, so its cost is counted.
        return out(mixed, residual=x)

    return run
