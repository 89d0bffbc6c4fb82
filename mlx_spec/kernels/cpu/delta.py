"""The state that delta.h writes in place, and its launchers."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.kernels.cpu.library import CpuLibrary
from mlx_spec.kernels.delta import L2_EPS, DeltaSpec, window_after
from mlx_spec.kernels.layout import TreeLayout

STRIP = 32


def can_step(spec: DeltaSpec) -> bool:
    return spec.value_dim % STRIP == 0


def _shape(spec: DeltaSpec) -> tuple[int, ...]:
    return spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim


class CpuDeltaState:
    can_rewind = False

    def __init__(self, library: CpuLibrary, spec: DeltaSpec) -> None:
        self._commit, self._spec = library["delta_commit"], spec
        self.window = mx.zeros((spec.taps - 1, spec.channels))
        self.strips = mx.zeros((spec.value_heads, spec.value_dim // STRIP, spec.key_dim, STRIP))
        self.pending: tuple[mx.array, mx.array] | None = None  # the last pass's inputs and steps

    def commit(self, path: Sequence[int]) -> None:
        if path and self.pending is not None:
            inputs, steps = self.pending
            (self.strips,) = self._commit([steps, self.strips], [], (*_shape(self._spec), len(path), *path), 1)
            self.window = window_after(self.window, inputs, path)
        self.pending = None

    def fork(self) -> "CpuDeltaState":
        other = copy.copy(self)
        other.strips = self.strips * 1
        mx.eval(other.strips, other.window)
        return other

    def export(self) -> tuple[mx.array, mx.array]:
        # The product makes a copy, where a reshape alone could alias the strips.
        matrices = self.strips.swapaxes(2, 3).flatten(1, 2) * 1
        mx.eval(matrices)
        return self.window, matrices

    def restore(self, window: mx.array, matrices: mx.array) -> None:
        self.window = window.astype(mx.float32)
        self.strips = mx.unflatten(matrices.astype(mx.float32), 1, (-1, STRIP)).swapaxes(2, 3) * 1


class CpuDeltaNet:
    def __init__(self, library: CpuLibrary, spec: DeltaSpec) -> None:
        self._library, self._spec = library, spec

    def new_state(self) -> CpuDeltaState:
        return CpuDeltaState(self._library, self._spec)

    def __call__(self, x: mx.array, state: CpuDeltaState, layout: TreeLayout) -> mx.array:
        spec, rows = self._spec, x.shape[0]
        (steps,) = self._library["delta_steps"](
            [x, state.window, spec.conv, spec.a_log, spec.dt_bias, layout.windows(spec.taps)],
            [((rows, spec.channels + 2 * spec.value_heads), mx.float32)],
            (*_shape(spec), rows, spec.taps, L2_EPS),
            0,
        )
        # The strips come back as if written, which orders the commit after this read.
        outputs, state.strips = self._library["delta_tree"](
            [x, steps, spec.norm.weight, state.strips],
            [((rows, spec.value_heads * spec.value_dim), mx.float32)],
            (*_shape(spec), rows, spec.norm.eps, *layout.parents),
            1,
        )
        state.pending = x, steps
        return outputs
