"""The workload of the Gated DeltaNet kernels."""

from collections.abc import Callable

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase
from mlx_spec.kernels.metal.workloads.base import (
    ACCEPTED_PATH,
    NORM_EPS,
    TREE_PARENTS,
    Workload,
    WorkloadLimits,
    normal,
    one_after_another,
)


def _delta_net(
    backend: Backend,
    limits: WorkloadLimits,
    rows: int,
    chain: bool,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    taps: int,
) -> Workload:
    conv_width = taps  # `taps` is its key in the stored results
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    conv = normal(conv_width, channels)
    a_log = normal(value_heads) - 2
    dt_bias = normal(value_heads, seed=1)
    norm = backend.norm(1 + 0.1 * normal(value_dim), NORM_EPS)
    delta_net = backend.delta_net(DeltaSpec(key_heads, value_heads, key_dim, value_dim, conv, a_log, dt_bias, norm))
    window = normal(conv_width - 1, channels)
    matrices = 0.1 * normal(value_heads, value_dim, key_dim)
    if chain:
        layout = TreeLayout.chain(0, rows)
        path = list(range(rows))
    else:
        layout = TreeLayout.tree(0, TREE_PARENTS[:rows])
        path = [node for node in ACCEPTED_PATH if node < rows]

    def layer(x: mx.array) -> mx.array:
        state = delta_net.new_state()
        state.restore(window, matrices)
        outputs = delta_net(x, state, layout)
        state.commit(path)
        return mx.concatenate([array.astype(mx.float32).flatten() for array in (outputs, *state.export())])

    # The rows have a component in common, as real ones do. Independent keys would hardly act on each other.
    input_size = channels + value_heads * (value_dim + 2)
    x = 0.5 * normal(rows, input_size) + normal(1, input_size, seed=1)
    return one_after_another([layer] * limits.layers, x.astype(backend.dtype))


WORKLOADS: dict[str, Callable[..., Workload]] = {"delta_net": _delta_net}


def survey(dispatcher: Dispatcher) -> list[KernelCase]:
    """Return the cases that `mlx-spec doctor` autotunes: some shapes of Qwen3.5-9B and its drafter."""
    sizes = {"key_heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128, "taps": 4}
    return [
        dispatcher.case("delta_net", rows=1, chain=True, **sizes),
        dispatcher.case("delta_net", rows=16, chain=False, **sizes),
    ]
