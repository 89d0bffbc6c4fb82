"""The `cpu` back end. Activations are float32 between kernels, and int8 inside 4-bit matmuls."""

from collections.abc import Iterable
from typing import Self

import mlx.core as mx

from mlx_spec.kernels.attention import Attention, AttentionSpec
from mlx_spec.kernels.backend import Backend, Part
from mlx_spec.kernels.cpu.attention import CpuAttention, can_attend
from mlx_spec.kernels.cpu.delta import CpuDeltaNet, can_step
from mlx_spec.kernels.cpu.experts import CpuExperts, can_mix
from mlx_spec.kernels.cpu.frontier import CpuFrontier
from mlx_spec.kernels.cpu.gradients import CpuTrainingOps
from mlx_spec.kernels.cpu.library import CpuLibrary
from mlx_spec.kernels.cpu.linear import PackedLinear, can_gate, can_pack, interleave
from mlx_spec.kernels.delta import DeltaNet, DeltaSpec
from mlx_spec.kernels.experts import Experts
from mlx_spec.kernels.frontier import Frontier
from mlx_spec.kernels.gradients import TrainingOps
from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.sampling import SamplingParams


def _has_kernel(part: Part) -> bool:
    if isinstance(part, Matrix):
        return can_pack(part)
    if isinstance(part, AttentionSpec):
        return can_attend(part)
    return can_step(part) if isinstance(part, DeltaSpec) else can_mix(*part)


class CpuBackend(Backend):
    name = "cpu"
    tree_size = 4

    def __init__(self, library: CpuLibrary, precise: bool = False) -> None:
        super().__init__(mx.float32, precise)
        self.library = library

    def for_target(self, parts: Iterable[Part]) -> Self:
        # A twin's rounding depends on the number of rows, and int8 would blow that up into another token.
        return self if all(map(_has_kernel, parts)) else self.with_precision()

    def for_wrapped_target(self) -> Self:
        return self.with_precision()

    def embedding_table(self, matrix: Matrix) -> EmbeddingTable:
        return PackedLinear(self.library, matrix, self.precise) if can_pack(matrix) else super().embedding_table(matrix)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        if not can_gate(gate, up):
            return super().gated_linear(gate, up)
        return PackedLinear(self.library, interleave(gate, up), self.precise, gated=True)

    def experts(self, gate: Matrix, up: Matrix, down: Matrix) -> Experts:
        if not can_mix(gate, up, down):
            return super().experts(gate, up, down)
        return CpuExperts(self.library, gate, up, down, self.precise)

    def delta_net(self, spec: DeltaSpec) -> DeltaNet:
        return CpuDeltaNet(self.library, spec) if can_step(spec) else super().delta_net(spec)

    def attention(self, spec: AttentionSpec) -> Attention:
        return CpuAttention(self.library, spec) if can_attend(spec) else super().attention(spec)

    def frontier(self, root: int, pool_ids: mx.array, children: int, capacity: int) -> Frontier:
        return CpuFrontier(self.library, root, pool_ids, children, capacity)

    def training_ops(self) -> TrainingOps:
        return CpuTrainingOps(self.library)

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        arrays = [x, norm.weight] if norm.bias is None else [x, norm.weight, norm.bias]
        numbers = (x.size // x.shape[-1], x.shape[-1], norm.eps, norm.bias is not None)
        return self.library["norm"](arrays, [(x.shape, mx.float32)], numbers, 0)[0]

    def rotate(self, x: mx.array, signs: mx.array, signs_first: bool) -> mx.array:
        return self.library["rotate"]([x, signs], [(x.shape, mx.float32)], (*x.shape, signs_first), 0)[0]

    def swiglu(self, gate: mx.array, up: mx.array) -> mx.array:
        return self.library["swiglu"]([gate, up], [(gate.shape, mx.float32)], (gate.size,), 0)[0]

    def argmax(self, logits: mx.array) -> mx.array:
        output = (logits.shape[:1], mx.int32)
        return self.library["argmax"]([logits.astype(mx.float32)], [output], logits.shape, 0)[0]

    def sample(self, logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
        top_k = min(sampling.top_k, logits.shape[1])
        numbers = (*logits.shape, sampling.temperature, sampling.top_p, sampling.min_p, top_k)
        output = (logits.shape[:1], mx.int32)
        return self.library["sample"]([logits.astype(mx.float32), keys], [output], numbers, 0)[0]

    def gumbel(self, tokens: mx.array, keys: mx.array) -> mx.array:
        return self.library["gumbel"]([tokens, keys], [(tokens.shape, mx.float32)], tokens.shape, 0)[0]

    def top_k(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        outputs = [((logits.shape[0], k), dtype) for dtype in (mx.int32, mx.float32)]
        ids, logprobs = self.library["top_k"]([logits.astype(mx.float32)], outputs, (*logits.shape, k), 0)
        return ids, logprobs

    def rescore(self, queries: mx.array, vectors: mx.array, logits: mx.array, depths: mx.array) -> mx.array:
        nodes, (_, pool, size) = queries.shape[0], vectors.shape
        arrays = [queries, vectors, logits, depths]
        return self.library["rescore"](arrays, [((nodes, pool), mx.float32)], (nodes, pool, size), 0)[0]
