"""Launches the kernels for Gated DeltaNet on a tree. mlx-lm's own kernel takes the long chains of a prefill."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.kernels.delta import L2_EPS, DeltaSpec, DeltaState, ReferenceDeltaNet, ReferenceDeltaState
from mlx_spec.kernels.layout import MAX_NODES, TreeLayout
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, row_bucket
from mlx_spec.kernels.metal.library import MAX_THREADGROUP, SIMD_WIDTH, Template


def supports_delta_net(spec: DeltaSpec) -> bool:
    """Return whether the kernels can run a layer with these head sizes and this convolution width."""
    heads_fit = all(dim % SIMD_WIDTH == 0 and dim <= MAX_THREADGROUP for dim in (spec.key_dim, spec.value_dim))
    return heads_fit and spec.conv_width > 1


class MetalDeltaNet(ReferenceDeltaNet):
    """Gated DeltaNet that launches the Metal kernels where they are faster. It uses the reference's state."""

    def __init__(self, dispatcher: Dispatcher, spec: DeltaSpec) -> None:
        super().__init__(spec, dispatcher.dtype)
        self._dispatcher = dispatcher
        self._library = dispatcher.library
        self._shape = {
            "key_heads": spec.key_heads,
            "value_heads": spec.value_heads,
            "key_dim": spec.key_dim,
            "value_dim": spec.value_dim,
            "taps": spec.conv_width,  # under its name in the stored results and the Metal sources
        }
        sizes = [(name.upper(), size) for name, size in self._shape.items()]
        self._template: Template = [("T", dispatcher.dtype), *sizes]

    def __call__(self, x: mx.array, state: DeltaState, layout: TreeLayout) -> mx.array:
        assert isinstance(state, ReferenceDeltaState)
        reference = super().__call__
        rows = x.shape[0]
        if rows > MAX_NODES:
            return reference(x, state, layout)
        # Chains are a case of their own. Their reference is mlx-lm's kernel, which is far harder to beat.
        case = self._dispatcher.case("delta_net", rows=row_bucket(rows), chain=layout.is_chain, **self._shape)
        return self._dispatcher.run(
            case, kernel=lambda: self._launch(case, x, state, layout), reference=lambda: reference(x, state, layout)
        )

    def _launch(self, case: KernelCase, x: mx.array, state: ReferenceDeltaState, layout: TreeLayout) -> mx.array:
        """Return the outputs of all nodes, and leave in `state` the function that commits a path through them."""
        spec = self._spec
        rows = x.shape[0]
        (steps,) = self._library.launch(
            "delta_steps",
            inputs=[x, state.window, spec.conv, spec.a_log, spec.dt_bias, layout.conv_indices(spec.conv_width), L2_EPS],
            template=self._template,
            grid=(SIMD_WIDTH, 2 * spec.key_heads + spec.value_heads, rows),
            threadgroup=(SIMD_WIDTH, 1, 1),
            outputs=[((rows, spec.channels + 2 * spec.value_heads), mx.float32)],
        )
        (outputs,) = self._library.launch(
            "delta_tree",
            inputs=[x, steps, state.matrices, layout.mask, spec.norm.weight, spec.norm.eps],
            template=self._template,
            grid=(spec.value_dim, spec.value_heads, 1),
            threadgroup=(spec.value_dim, 1, 1),
            outputs=[((rows, spec.value_heads * spec.value_dim), self._dtype)],
        )
        before = state.fork()
        before.after = None
        state.after = lambda path: self._dispatcher.run(
            case,
            kernel=lambda: self._launch_commit(x, steps, before, path),
            reference=lambda: self._commit_with_reference(x, before.fork(), layout, path),
        )
        return outputs

    def _launch_commit(
        self, x: mx.array, steps: mx.array, state: ReferenceDeltaState, path: Sequence[int]
    ) -> tuple[mx.array, mx.array]:
        """Return the convolution's window and the state matrices at the end of `path`."""
        matrices, window = self._library.launch(
            "delta_commit",
            inputs=[x, steps, state.matrices, state.window, mx.array(list(path))],
            template=self._template,
            grid=(SIMD_WIDTH, self._spec.value_heads * self._spec.value_dim, 1),
            threadgroup=(SIMD_WIDTH, MAX_THREADGROUP // SIMD_WIDTH, 1),
            outputs=[(state.matrices.shape, mx.float32), (state.window.shape, self._dtype)],
        )
        return window, matrices

    def _commit_with_reference(
        self, x: mx.array, state: ReferenceDeltaState, layout: TreeLayout, path: Sequence[int]
    ) -> tuple[mx.array, mx.array]:
        """Redo the pass with the reference implementation and commit that, if the commit kernel cannot be used."""
        super().__call__(x, state, layout)
        state.commit(path)
        return state.export()
