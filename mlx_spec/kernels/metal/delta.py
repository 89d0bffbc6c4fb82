"""Launches Gated DeltaNet on a tree. mlx-lm's own kernel takes the long chains of a prefill."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.kernels.delta import L2_EPS, DeltaSpec, ReferenceDeltaNet, ReferenceDeltaState
from mlx_spec.kernels.layout import MAX_NODES, TreeLayout
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, bucket


def can_step(spec: DeltaSpec) -> bool:
    return all(dim % 32 == 0 and dim <= 256 for dim in (spec.key_dim, spec.value_dim)) and spec.taps > 1


class MetalDeltaNet(ReferenceDeltaNet):
    def __init__(self, gate: Dispatcher, spec: DeltaSpec) -> None:
        super().__init__(spec, gate.dtype)
        self._gate = gate
        sizes = ("key_heads", "value_heads", "key_dim", "value_dim", "taps")
        self._template = [("T", gate.dtype), *((name.upper(), getattr(spec, name)) for name in sizes)]
        self._shape = {name: getattr(spec, name) for name in sizes}

    def __call__(self, x: mx.array, state: ReferenceDeltaState, layout: TreeLayout) -> mx.array:
        twin = super().__call__
        if x.shape[0] > MAX_NODES:
            return twin(x, state, layout)
        # For a chain the twin is mlx-lm's own kernel, which is far harder to beat than the twin for a tree.
        case = self._gate.case("delta_net", rows=bucket(x.shape[0]), chain=layout.is_chain, **self._shape)
        return self._gate.attempt(case, lambda: self._launch(case, x, state, layout), lambda: twin(x, state, layout))

    def _launch(self, case: KernelCase, x: mx.array, state: ReferenceDeltaState, layout: TreeLayout) -> mx.array:
        spec, launch, rows = self._spec, self._gate.library.launch, x.shape[0]
        (steps,) = launch(
            "delta_steps",
            [x, state.window, spec.conv, spec.a_log, spec.dt_bias, layout.windows(spec.taps), L2_EPS],
            self._template,
            (32, 2 * spec.key_heads + spec.value_heads, rows),
            (32, 1, 1),
            [((rows, spec.channels + 2 * spec.value_heads), mx.float32)],
        )
        (outputs,) = launch(
            "delta_tree",
            [x, steps, state.matrices, layout.mask, spec.norm.weight, spec.norm.eps],
            self._template,
            (spec.value_dim, spec.value_heads, 1),
            (spec.value_dim, 1, 1),
            [((rows, spec.value_heads * spec.value_dim), self._dtype)],
        )
        state.after = lambda path: self._gate.attempt(
            case, lambda: self._commit(x, steps, state, path), lambda: self._twin_commit(x, state, layout, path)
        )
        return outputs

    def _commit(
        self, x: mx.array, steps: mx.array, state: ReferenceDeltaState, path: Sequence[int]
    ) -> tuple[mx.array, mx.array]:
        matrices, window = self._gate.library.launch(
            "delta_commit",
            [x, steps, state.matrices, state.window, mx.array(list(path))],
            self._template,
            (32, self._spec.value_heads * self._spec.value_dim, 1),
            (32, 8, 1),
            [(state.matrices.shape, mx.float32), (state.window.shape, self._dtype)],
        )
        return window, matrices

    def _twin_commit(
        self, x: mx.array, state: ReferenceDeltaState, layout: TreeLayout, path: Sequence[int]
    ) -> tuple[mx.array, mx.array]:
        super().__call__(x, state, layout)
        state.commit(path)
        return state.export()
