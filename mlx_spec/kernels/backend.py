"""The `mlx` back end, made of the twins. The other back ends override what they run faster."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Self

import mlx.core as mx

from mlx_spec.kernels.attention import Attention, AttentionSpec, ReferenceAttention
from mlx_spec.kernels.delta import DeltaNet, DeltaSpec, ReferenceDeltaNet
from mlx_spec.kernels.experts import Experts, ReferenceExperts
from mlx_spec.kernels.frontier import Frontier, ReferenceFrontier, rescore
from mlx_spec.kernels.gradients import TrainingOps
from mlx_spec.kernels.linear import EmbeddingTable, JoinedLinear, Linear, ReferenceLinear, rms_norm, swiglu
from mlx_spec.kernels.matrix import Matrix, Norm, stack
from mlx_spec.kernels.rotation import RotatedLinear, rotate
from mlx_spec.kernels.sampling import SamplingParams, argmax, gumbel, sample, top_k

Part = Matrix | AttentionSpec | DeltaSpec | tuple[Matrix, Matrix, Matrix]  # the last is a set of experts
TF32 = "MLX_ENABLE_TF32"  # MLX's setting that lets a GPU multiply float32 with ten bits of mantissa


class Backend:
    name = "mlx"
    setup = ""  # describes the device and the kernels, if they can differ between two runs of one release
    compiles_kernels = False  # at their first launch, so that a model needs a warm-up
    tree_size = 8  # what `tree_size="auto"` stands for

    def __init__(self, dtype: mx.Dtype = mx.float32, precise: bool = False) -> None:
        self.dtype = mx.float32 if precise else dtype  # of the activations
        self.precise = precise

    def with_precision(self) -> Self:
        other = copy.copy(self)
        other.dtype, other.precise = mx.float32, True
        return other

    def for_target(self, parts: Iterable[Part]) -> Self:
        """The back end for a target made of these parts."""
        return self

    def for_wrapped_target(self) -> Self:
        """The back end for a target whose other operations are MLX's own."""
        return self

    def for_drafter(self) -> Self:
        """The back end for a drafter, whose inputs are residual streams that can overflow float16."""
        other = copy.copy(self)
        other.dtype = mx.bfloat16 if self.dtype == mx.float16 else self.dtype
        return other

    def for_check(self) -> "Backend":
        """The back end on which our layers are compared with mlx-lm's."""
        return self.with_precision()

    def submit(self, x: mx.array) -> None:
        """Start on `x` while the rest of the graph is built, if the device can work beside Python."""

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Within this block, `submit` starts no work."""
        yield

    @contextmanager
    def running_round(self, rows: Callable[[], int]) -> Iterator[None]:
        """Enclose the evaluation of one round. Once it is over, `rows` gives the size of its pass."""
        with mx.config.scoped_update(**{TF32: 0}) if self.precise else nullcontext():
            yield

    def norm(self, weight: mx.array, eps: float, bias: mx.array | None = None) -> Norm:
        norm = Norm(weight.astype(self.dtype), eps, None if bias is None else bias.astype(self.dtype))
        mx.eval(norm)
        return norm

    def embedding_table(self, matrix: Matrix) -> EmbeddingTable:
        return ReferenceLinear(matrix, self.dtype)

    def linear(self, *matrices: Matrix) -> Linear:
        """One layer with the outputs of all `matrices`, fused as far as their formats allow."""
        fused = (stack(list(run)) for _, run in groupby(matrices, key=lambda m: m.format))
        parts = [self.embedding_table(m) if m.input_signs is None else self._rotated(m, gated=False) for m in fused]
        return parts[0] if len(parts) == 1 else JoinedLinear(parts, None)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        if gate.input_signs is not None and gate.format == up.format:
            return self._rotated(stack([gate, up]), gated=True)
        return JoinedLinear([self.linear(gate, up)], self.swiglu)

    def _rotated(self, matrix: Matrix, gated: bool) -> Linear:
        return self.with_rotations(self._between_rotations(matrix), matrix, gated)

    def with_rotations(self, inner: Linear, matrix: Matrix, gated: bool) -> Linear:
        """Put `inner`, which multiplies by the matrix as it is stored, between the matrix's two rotations."""
        return RotatedLinear(self, inner, matrix, gated)

    def _between_rotations(self, matrix: Matrix) -> Linear:
        wide = copy.copy(self)
        wide.dtype = mx.float32  # 16 bits would round the groups' biases
        return wide.embedding_table(replace(matrix, bias=None, input_signs=None, output_signs=None))

    def experts(self, gate: Matrix, up: Matrix, down: Matrix) -> Experts:
        return ReferenceExperts(gate, up, down, self.dtype)

    def delta_net(self, spec: DeltaSpec) -> DeltaNet:
        return ReferenceDeltaNet(spec, self.dtype)

    def attention(self, spec: AttentionSpec) -> Attention:
        return ReferenceAttention(spec, self.dtype)

    def frontier(self, root: int, pool_ids: mx.array, children: int, capacity: int) -> Frontier:
        """`pool_ids [depths, pool]` holds the possible children of a node at each depth."""
        return ReferenceFrontier(root, pool_ids, children, capacity)

    def training_ops(self) -> TrainingOps:
        return TrainingOps()

    def rms_norm(self, x: mx.array, norm: Norm) -> mx.array:
        return rms_norm(x, norm)

    def rotate(self, x: mx.array, signs: mx.array, signs_first: bool) -> mx.array:
        return rotate(x, signs, signs_first)

    def swiglu(self, gate: mx.array, up: mx.array) -> mx.array:
        return swiglu(gate, up)

    def argmax(self, logits: mx.array) -> mx.array:
        return argmax(logits)

    def sample(self, logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
        return sample(logits, sampling, keys)

    def gumbel(self, tokens: mx.array, keys: mx.array) -> mx.array:
        return gumbel(tokens, keys)

    def top_k(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        return top_k(logits, k)

    def rescore(self, queries: mx.array, vectors: mx.array, logits: mx.array, depths: mx.array) -> mx.array:
        return rescore(queries, vectors, logits, depths)
