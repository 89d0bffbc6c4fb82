"""The `metal` back end. Each kernel stands behind a gate, with its twin."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import mlx.core as mx

from mlx_spec.kernels.attention import Attention, AttentionSpec
from mlx_spec.kernels.backend import TF32, Backend
from mlx_spec.kernels.delta import DeltaNet, DeltaSpec
from mlx_spec.kernels.frontier import Frontier, rescore
from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Matrix, stack
from mlx_spec.kernels.metal.attention import MetalAttention, can_attend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.delta import MetalDeltaNet, can_step
from mlx_spec.kernels.metal.dispatcher import Dispatcher, Verdicts, coarse_rows, power_of_two
from mlx_spec.kernels.metal.frontier import MetalFrontier
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.linear import MetalLinear, can_multiply
from mlx_spec.kernels.metal.rotation import MetalRotatedLinear
from mlx_spec.kernels.metal.stalls import StallDetector
from mlx_spec.kernels.sampling import SamplingParams, gumbel, log_softmax, sample, top_k

logger = logging.getLogger(__name__)

LARGEST_K = 512


class MetalBackend(Backend):
    name = "metal"
    compiles_kernels = True

    def __init__(
        self, library: MetalLibrary, verdicts: Verdicts, chip: Chip, dtype: mx.Dtype, precise: bool = False
    ) -> None:
        super().__init__(dtype, precise)
        self._library = library
        self._verdicts = verdicts
        self._chip = chip
        self._stalls = StallDetector()
        # Without the accelerators, 16 rows are bound by arithmetic and no longer by memory.
        self.tree_size = 16 if chip.has_tensor_operations else 8

    @property
    def _gate(self) -> Dispatcher:
        return Dispatcher(self._library, self._verdicts, self.dtype)

    @property
    def matmul_source(self) -> str | None:
        """The Metal source of our matmul for this chip and type of float, or None if only MLX's own will do."""
        if not self._chip.has_neural_accelerators:
            return "matmul_simd"
        if not self._chip.has_tensor_operations:
            return None  # see stalls.py for what SIMD-group matrices may do there
        # Tensor operations round float32 to TF32, which has ten bits of mantissa.
        allows_tf32 = not self.precise and mx.config.get(TF32, 1)
        return "matmul_tensor" if self.dtype != mx.float32 or allows_tf32 else None

    def for_check(self) -> Backend:
        # A kernel's own check is its admission, which is for the model's type of float and not for this one.
        return Backend(precise=True)

    def submit(self, x: mx.array) -> None:
        if not self._library.is_warming_up:
            mx.async_eval(x)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        self._library.is_warming_up = True
        try:
            yield
        finally:
            self._library.is_warming_up = False

    @contextmanager
    def running_round(self, rows: Callable[[], int]) -> Iterator[None]:
        library = self._library
        launches = library.launches
        preparations = library.compilations + library.trials
        started = perf_counter()
        with super().running_round(rows):
            yield
        seconds = perf_counter() - started
        if library.compilations + library.trials > preparations:
            return
        if self._stalls.add(rows(), seconds) and library.launches > launches:
            library.is_stalled = True
            logger.warning(
                f"A round stalled for {seconds:.0f} seconds, so MLX's own operations replace our kernels until this "
                "process ends. If it happens again, use --backend mlx, or see `mlx-spec doctor --disable`."
            )

    def embedding_table(self, matrix: Matrix) -> EmbeddingTable:
        source = self.matmul_source
        if source is None or not can_multiply(matrix):
            return super().embedding_table(matrix)
        return MetalLinear(self._gate, source, matrix)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        source = self.matmul_source
        if source is None or gate.format != up.format or not can_multiply(gate) or gate.input_signs is not None:
            return super().gated_linear(gate, up)
        return MetalLinear(self._gate, source, stack([gate, up]), gated=True)

    def with_rotations(self, inner: Linear, matrix: Matrix, gated: bool) -> Linear:
        return MetalRotatedLinear(self._gate, self, inner, matrix, gated)

    def attention(self, spec: AttentionSpec) -> Attention:
        return MetalAttention(self._gate, spec) if can_attend(spec) else super().attention(spec)

    def delta_net(self, spec: DeltaSpec) -> DeltaNet:
        return MetalDeltaNet(self._gate, spec) if can_step(spec) else super().delta_net(spec)

    def frontier(self, root: int, pool_ids: mx.array, children: int, capacity: int) -> Frontier:
        return MetalFrontier(self._gate, root, pool_ids, children, capacity)

    def sample(self, logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
        rows, size = logits.shape

        def ours() -> mx.array:
            settings = mx.array(
                [sampling.temperature, sampling.top_p, min(sampling.top_k, size), sampling.min_p], mx.float32
            )
            inputs, template = [logits, keys, settings], [("T", logits.dtype)]
            return self._library.launch("sample", inputs, template, (256, rows, 1), (256, 1, 1), [((rows,), mx.int32)])[
                0
            ]

        case = self._gate.case("sample", rows=coarse_rows(rows), size=size)
        return self._gate.attempt(case, ours, lambda: sample(logits, sampling, keys))

    def gumbel(self, tokens: mx.array, keys: mx.array) -> mx.array:
        def ours() -> mx.array:
            threads, output = (tokens.shape[1], tokens.shape[0], 1), (tokens.shape, mx.float32)
            return self._library.launch("gumbel", [tokens, keys], [], threads, (32, 1, 1), [output])[0]

        case = self._gate.case("gumbel", pool=power_of_two(tokens.shape[1]))
        return self._gate.attempt(case, ours, lambda: gumbel(tokens, keys))

    def top_k(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        def ours() -> tuple[mx.array, mx.array]:
            outputs = [((logits.shape[0], k), dtype) for dtype in (mx.int32, mx.float32)]
            ids, logprobs = self._library.launch(
                "top_k", [logits, k], [], (256, logits.shape[0], 1), (256, 1, 1), outputs
            )
            return ids, logprobs

        if k > LARGEST_K:
            return top_k(logits, k)
        rows, size = logits.shape
        case = self._gate.case("top_k", rows=coarse_rows(rows), size=power_of_two(size), k=power_of_two(k))
        return self._gate.attempt(case, ours, lambda: top_k(logits, k))

    def rescore(self, queries: mx.array, vectors: mx.array, logits: mx.array, depths: mx.array) -> mx.array:
        nodes, (_, pool, size) = queries.shape[0], vectors.shape

        def ours() -> mx.array:
            inputs, output = [queries, vectors, logits, depths], ((nodes, pool), mx.float32)
            return log_softmax(self._library.launch("rescore", inputs, [], (32, pool, nodes), (32, 8, 1), [output])[0])

        if size % 8:
            return rescore(queries, vectors, logits, depths)
        case = self._gate.case("rescore", rows=coarse_rows(nodes), pool=pool, size=size)
        return self._gate.attempt(case, ours, lambda: rescore(queries, vectors, logits, depths))
