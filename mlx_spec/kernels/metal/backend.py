"""The `metal` back end. Each kernel stands behind a gate, with its twin."""

from collections.abc import Iterable
from typing import Self

import mlx.core as mx

from mlx_spec.kernels.attention import Attention, AttentionSpec
from mlx_spec.kernels.backend import Backend, Part
from mlx_spec.kernels.delta import DeltaNet, DeltaSpec
from mlx_spec.kernels.frontier import Frontier, rescore
from mlx_spec.kernels.linear import Linear, Table
from mlx_spec.kernels.matrix import Matrix, stack
from mlx_spec.kernels.metal.attention import MetalAttention, can_attend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.delta import MetalDeltaNet, can_step
from mlx_spec.kernels.metal.frontier import MetalFrontier
from mlx_spec.kernels.metal.gate import Gate, Verdicts
from mlx_spec.kernels.metal.library import Library
from mlx_spec.kernels.metal.linear import MATMULS, MetalLinear, can_multiply
from mlx_spec.kernels.metal.rotation import MetalRotatedLinear
from mlx_spec.kernels.sampling import Sampling, gumbel, log_softmax, sample, top_k

LARGEST_K = 512


class MetalBackend(Backend):
    name = "metal"

    def __init__(
        self, library: Library, verdicts: Verdicts, chip: Chip, dtype: mx.Dtype, precise: bool = False
    ) -> None:
        super().__init__(dtype, precise)
        self._library, self._verdicts = library, verdicts
        self._matmul = "matmul_tensor" if chip.has_tensor_operations else "matmul_simd"
        # Without the accelerators, 16 rows are bound by arithmetic and no longer by memory.
        self.tree_size = 16 if chip.has_tensor_operations else 8

    @property
    def _gate(self) -> Gate:
        return Gate(self._library, self._verdicts, self.dtype)

    def _decide(self, names: Iterable[str]) -> None:
        """Have the trials run now, while loading, and not in the middle of a reply."""
        for name in names:
            self._verdicts.admits(name, self.dtype)

    def for_target(self, parts: Iterable[Part]) -> Self:
        self._decide(["sample"])
        return self

    def for_wrapper(self) -> Self:
        return self.for_target(())

    def for_drafter(self) -> Self:
        other = super().for_drafter()
        other._decide(["top_k", "gumbel", "rescore", "frontier"])
        return other

    def for_check(self) -> Backend:
        # A kernel's own check is its admission, which is for the model's type of float and not for this one.
        return Backend(precise=True)

    def submit(self, x: mx.array) -> None:
        mx.async_eval(x)

    def table(self, matrix: Matrix) -> Table:
        if not can_multiply(matrix):
            return super().table(matrix)
        self._decide(MATMULS.values())
        return MetalLinear(self._gate, self._matmul, matrix)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        if gate.format != up.format or not can_multiply(gate) or gate.input_signs is not None:
            return super().gated_linear(gate, up)
        return MetalLinear(self._gate, self._matmul, stack([gate, up]), gated=True)

    def _rotated(self, matrix: Matrix, gated: bool) -> Linear:
        self._decide(["rotate"])
        return MetalRotatedLinear(self._gate, self, self._between_rotations(matrix), matrix, gated)

    def attention(self, spec: AttentionSpec) -> Attention:
        if not can_attend(spec):
            return super().attention(spec)
        self._decide(["attention"])
        return MetalAttention(self._gate, spec)

    def delta_net(self, spec: DeltaSpec) -> DeltaNet:
        if not can_step(spec):
            return super().delta_net(spec)
        self._decide(["delta_net"])
        return MetalDeltaNet(self._gate, spec)

    def frontier(self, root: int, pool_ids: mx.array, children: int, capacity: int) -> Frontier:
        return MetalFrontier(self._gate, root, pool_ids, children, capacity)

    def sample(self, logits: mx.array, sampling: Sampling, keys: mx.array) -> mx.array:
        def ours() -> mx.array:
            rows, size = logits.shape
            settings = mx.array(
                [sampling.temperature, sampling.top_p, min(sampling.top_k, size), sampling.min_p], mx.float32
            )
            inputs, template = [logits, keys, settings], [("T", logits.dtype)]
            return self._library.launch("sample", inputs, template, (256, rows, 1), (256, 1, 1), [((rows,), mx.int32)])[
                0
            ]

        return self._gate.attempt("sample", ours, lambda: sample(logits, sampling, keys))

    def gumbel(self, tokens: mx.array, keys: mx.array) -> mx.array:
        def ours() -> mx.array:
            threads, output = (tokens.shape[1], tokens.shape[0], 1), (tokens.shape, mx.float32)
            return self._library.launch("gumbel", [tokens, keys], [], threads, (32, 1, 1), [output])[0]

        return self._gate.attempt("gumbel", ours, lambda: gumbel(tokens, keys))

    def top_k(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        def ours() -> tuple[mx.array, mx.array]:
            outputs = [((logits.shape[0], k), dtype) for dtype in (mx.int32, mx.float32)]
            ids, logprobs = self._library.launch(
                "top_k", [logits, k], [], (256, logits.shape[0], 1), (256, 1, 1), outputs
            )
            return ids, logprobs

        if k > LARGEST_K:
            return top_k(logits, k)
        return self._gate.attempt("top_k", ours, lambda: top_k(logits, k))

    def rescore(self, queries: mx.array, vectors: mx.array, logits: mx.array, depths: mx.array) -> mx.array:
        nodes, (_, pool, size) = queries.shape[0], vectors.shape

        def ours() -> mx.array:
            inputs, output = [queries, vectors, logits, depths], ((nodes, pool), mx.float32)
            return log_softmax(self._library.launch("rescore", inputs, [], (32, pool, nodes), (32, 8, 1), [output])[0])

        if size % 8:
            return rescore(queries, vectors, logits, depths)
        return self._gate.attempt("rescore", ours, lambda: rescore(queries, vectors, logits, depths))
