"""The `cpu` backend, which runs our C++ kernels."""

from collections.abc import Callable, Iterable
from typing import Self

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.activation import Activation
from mlx_spec.kernels.attention import Attention, AttentionSpec
from mlx_spec.kernels.backend import Backend, ModelPart
from mlx_spec.kernels.cpu.attention import CpuAttention, can_attend
from mlx_spec.kernels.cpu.delta import CpuDeltaNet, can_run_delta_net
from mlx_spec.kernels.cpu.experts import CpuExperts, can_pack_experts
from mlx_spec.kernels.cpu.frontier import CpuFrontier, CpuRescorer
from mlx_spec.kernels.cpu.gradients import CpuTrainingOps
from mlx_spec.kernels.cpu.library import READS_INPUTS_ONLY, CpuLibrary
from mlx_spec.kernels.cpu.linear import CpuRotatedLinear, PackedLinear, can_pack, can_pack_gated, interleave
from mlx_spec.kernels.cpu.tower import CpuTowerOps
from mlx_spec.kernels.cpu.transformer import CpuTransformerLayer, can_fuse
from mlx_spec.kernels.delta import DeltaNet, DeltaSpec
from mlx_spec.kernels.experts import Experts, ExpertsSpec
from mlx_spec.kernels.frontier import Frontier, Guessing
from mlx_spec.kernels.gradients import TrainingOps
from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Matrix, Norm, stack
from mlx_spec.kernels.rescoring import Rescorer
from mlx_spec.kernels.rotation import between_rotations
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.kernels.tower import TowerOps
from mlx_spec.kernels.transformer import FusedLayer, TransformerLayer


def _has_kernel(part: ModelPart) -> bool:
    if isinstance(part, Matrix):
        return can_pack(part)
    if isinstance(part, AttentionSpec):
        return can_attend(part)
    if isinstance(part, DeltaSpec):
        return can_run_delta_net(part)
    return can_pack_experts(part)


class CpuBackend(Backend):
    """A backend that uses a C++ kernel wherever one fits, and the reference implementation elsewhere.

    Activations are float32 between kernels. Unless `precise` is set, they are quantized to int8 inside a matmul with
    quantized weights, and the KV cache is float16. `Backend` documents the methods.
    """

    name = "cpu"
    narrows_kv_cache = True
    first_draft_budget = 4

    def __init__(self, library: CpuLibrary, precise: bool = False, exact: bool = False) -> None:
        super().__init__(mx.float32, precise, exact)
        self.library = library

    def for_target(self, parts: Iterable[ModelPart]) -> Self:
        # The rounding errors of MLX's built-in operations depend on the number of rows in a pass. Quantizing their
        # results to int8 would magnify such a difference enough to change a token.
        if all(_has_kernel(part) for part in parts):
            return self
        if self.exact:
            raise MlxSpecError("The exact mode needs a CPU kernel for each layer of the model. Leave out `exact`.")
        return self.as_precise()

    def for_wrapped_target(self) -> Self:
        # A wrapped model always runs some of MLX's built-in operations: see `for_target`.
        return self.as_precise()

    def submit(self, x: mx.array | list[mx.array]) -> None:
        # Python uses only one core, so the others can start on a pass while it builds the rest. Queuing the next round
        # early gains nothing more, so `overlaps_python` is false.
        mx.async_eval(x)

    def embedding_table(self, matrix: Matrix) -> EmbeddingTable:
        if not can_pack(matrix):
            return super().embedding_table(matrix)
        return PackedLinear(self.library, matrix, self.precise)

    def first_outputs(self, table: EmbeddingTable, count: int) -> EmbeddingTable:
        if not isinstance(table, PackedLinear):
            return super().first_outputs(table, count)
        return table.first_outputs(count)

    def some_outputs(self, table: EmbeddingTable, ids: mx.array) -> Callable[[mx.array], mx.array]:
        return self.embedding_table(Matrix(table.rows(ids).astype(self.dtype)))

    def gated_linear(self, gate: Matrix, up: Matrix, activation: Activation = Activation.SWIGLU) -> Linear:
        if not can_pack_gated(gate, up):
            return super().gated_linear(gate, up, activation)
        return PackedLinear(self.library, interleave(stack([gate, up])), self.precise, activation)

    def rotated_linear(self, matrix: Matrix, gated: bool, inner: Linear | None = None) -> Linear:
        if inner is None:
            inner = self.embedding_table(between_rotations(matrix))
        return CpuRotatedLinear(self.library, self, matrix, gated, inner)

    def experts(self, spec: ExpertsSpec) -> Experts:
        if not can_pack_experts(spec):
            return super().experts(spec)
        return CpuExperts(self.library, spec, self.precise)

    def delta_net(self, spec: DeltaSpec) -> DeltaNet:
        if not can_run_delta_net(spec):
            return super().delta_net(spec)
        return CpuDeltaNet(self.library, spec)

    def attention(self, spec: AttentionSpec) -> Attention:
        if not can_attend(spec):
            return super().attention(spec)
        return CpuAttention(self.library, spec, self.precise)

    def fused(self, layer: TransformerLayer) -> FusedLayer:
        return CpuTransformerLayer(self.library, layer) if can_fuse(layer) else layer

    def frontier(
        self, root: int, pool_ids: mx.array, children: int, capacity: int, guessing: Guessing | None = None
    ) -> Frontier:
        if guessing is not None:  # Every node costs a CPU time, so only a benchmark of the GPU's search guesses here.
            return super().frontier(root, pool_ids, children, capacity, guessing)
        return CpuFrontier(self.library, root, pool_ids, children, capacity)

    def rescorer(self, table: EmbeddingTable, pool_ids: mx.array, logits: mx.array) -> Rescorer:
        return CpuRescorer(self.library, table, pool_ids, logits)

    def training_ops(self) -> TrainingOps:
        return CpuTrainingOps(self.library)

    def tower_ops(self) -> TowerOps:
        return CpuTowerOps(self.library, self.precise)

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        inputs = [x, norm.weight] if norm.bias is None else [x, norm.weight, norm.bias]
        size = x.shape[-1]
        numbers = (x.size // size, size, norm.eps, norm.bias is not None)
        return self.library["norm"](inputs, [(x.shape, mx.float32)], numbers, READS_INPUTS_ONLY)[0]

    def activate(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        outputs = [(gate.shape, mx.float32)]
        return self.library["activate"]([gate, up], outputs, (gate.size, activation), READS_INPUTS_ONLY)[0]

    def soft_cap(self, logits: mx.array, cap: float) -> mx.array:
        outputs = [(logits.shape, mx.float32)]
        return self.library["soft_cap"]([logits], outputs, (logits.size, cap), READS_INPUTS_ONLY)[0]

    def index_scores(self, queries: mx.array, keys: mx.array) -> mx.array:
        outputs = [((queries.shape[0], keys.shape[0]), mx.float32)]
        numbers = (*queries.shape, keys.shape[0])
        return self.library["index_scores"]([queries, keys], outputs, numbers, READS_INPUTS_ONLY)[0]

    def argmax(self, logits: mx.array) -> mx.array:
        inputs = [logits.astype(mx.float32)]
        outputs = [(logits.shape[:1], mx.int32)]
        return self.library["argmax"](inputs, outputs, logits.shape, READS_INPUTS_ONLY)[0]

    def sample(self, logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
        rows, size = logits.shape
        inputs = [logits.astype(mx.float32), keys]
        numbers = (rows, size, sampling.temperature, sampling.top_p, sampling.min_p, min(sampling.top_k, size))
        return self.library["sample"](inputs, [((rows,), mx.int32)], numbers, READS_INPUTS_ONLY)[0]

    def gumbel(self, tokens: mx.array, keys: mx.array) -> mx.array:
        outputs = [(tokens.shape, mx.float32)]
        return self.library["gumbel"]([tokens, keys], outputs, tokens.shape, READS_INPUTS_ONLY)[0]

    def top_k(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        rows, size = logits.shape
        outputs = [((rows, k), mx.int32), ((rows, k), mx.float32)]
        ids, logprobs = self.library["top_k"]([logits.astype(mx.float32)], outputs, (rows, size, k), READS_INPUTS_ONLY)
        return ids, logprobs
