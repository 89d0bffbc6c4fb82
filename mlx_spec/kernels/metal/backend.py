"""The `metal` backend. Each of its operations falls back to the reference implementation in `Backend`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.attention import Attention, AttentionSpec
from mlx_spec.kernels.backend import GPU_PREFILL_BUDGET, Backend
from mlx_spec.kernels.delta import DeltaNet, DeltaSpec
from mlx_spec.kernels.experts import Experts
from mlx_spec.kernels.frontier import Frontier, Guessing
from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.attention import MetalAttention, supports_attention
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.delta import MetalDeltaNet, supports_delta_net
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelSelector, coarse_row_bucket, next_power_of_two
from mlx_spec.kernels.metal.embedding import embed
from mlx_spec.kernels.metal.frontier import MetalFrontier
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.linear import make_gated_linear, make_linear
from mlx_spec.kernels.metal.rescoring import make_rescorer
from mlx_spec.kernels.metal.rotation import MetalRotatedLinear
from mlx_spec.kernels.metal.sampling import MAX_TOP_K, launch_gumbel, launch_sample, launch_top_k, top_k_variants
from mlx_spec.kernels.metal.stalls import StallDetector
from mlx_spec.kernels.rescoring import Rescorer
from mlx_spec.kernels.sampling import SamplingParams, gumbel, sample, top_k

logger = logging.getLogger(__name__)


class MetalBackend(Backend):
    """Runs a Metal kernel wherever `selector` chooses one, and MLX's built-in operations elsewhere."""

    name = "metal"
    compiles_kernels = True
    overlaps_python = True
    prefers_wide_steps = True
    prefill_budget = GPU_PREFILL_BUDGET

    def __init__(
        self,
        library: MetalLibrary,
        selector: KernelSelector,
        chip: Chip,
        dtype: mx.Dtype,
        precise: bool = False,
        exact: bool = False,
    ) -> None:
        super().__init__(dtype, precise, exact)
        self._library = library
        self._selector = selector
        self._chip = chip
        self._stalls = StallDetector()
        # Without the neural accelerators, a pass of 16 rows is bound by arithmetic and no longer by memory.
        self.first_draft_budget = 16 if chip.has_tensor_operations else 8

    @property
    def dispatcher(self) -> Dispatcher:
        # It is not kept, because a backend gets copied and given another dtype.
        return Dispatcher(self._library, self._selector, self._chip, self.dtype, self.precise, self.exact)

    def for_check(self) -> Backend:
        # The check runs in float32. Autotuning already tests each kernel, in the dtype that the model really uses.
        return Backend(precise=True)

    @contextmanager
    def running_round(self, rows: Callable[[], int]) -> Iterator[None]:
        """Time a round, and stop using all kernels if it launched one and stalled."""
        library = self._library
        launches_before = library.launches
        preparations_before = library.compilations + library.autotune_runs
        started = perf_counter()
        with super().running_round(rows):
            yield
        seconds = perf_counter() - started
        if library.compilations + library.autotune_runs > preparations_before:
            return  # a round that compiles or autotunes is expected to be slow
        has_stalled = self._stalls.add(rows(), seconds)
        if has_stalled and library.launches > launches_before and not self.exact:
            library.is_stalled = True
            logger.warning(
                f"A round stalled for {seconds:.0f} seconds, so MLX's built-in operations replace our kernels until "
                "this process ends. If it happens again, use --backend mlx, or switch one kernel off with "
                "`mlx-spec doctor --disable NAME`."
            )

    def embedding_table(self, matrix: Matrix) -> EmbeddingTable:
        layer = make_linear(self.dispatcher, matrix)
        return super().embedding_table(matrix) if layer is None else layer

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        layer = make_gated_linear(self.dispatcher, gate, up)
        return super().gated_linear(gate, up) if layer is None else layer

    def rotated_linear(self, matrix: Matrix, gated: bool, inner: Linear | None = None) -> Linear:
        return MetalRotatedLinear(self.dispatcher, matrix, gated, inner)

    def experts(self, gate: Matrix, up: Matrix, down: Matrix) -> Experts:
        if self.exact:  # MLX chooses the experts' matmul by the number of rows.
            raise MlxSpecError("The exact mode has no kernel for a mixture of experts. Load the model without `exact`.")
        return super().experts(gate, up, down)

    def attention(self, spec: AttentionSpec) -> Attention:
        if not self.exact and not supports_attention(spec):
            return super().attention(spec)
        return MetalAttention(self.dispatcher, spec)

    def delta_net(self, spec: DeltaSpec) -> DeltaNet:
        if not supports_delta_net(spec) and not self.exact:
            return super().delta_net(spec)
        return MetalDeltaNet(self.dispatcher, spec)

    def frontier(
        self, root: int, pool_ids: mx.array, children: int, capacity: int, guessing: Guessing | None = None
    ) -> Frontier:
        return MetalFrontier(self.dispatcher, root, pool_ids, children, capacity, guessing)

    def rescorer(self, table: EmbeddingTable, pool_ids: mx.array, logits: mx.array) -> Rescorer:
        return make_rescorer(self.dispatcher, table, pool_ids, logits)

    def embed(self, table: EmbeddingTable, ids: mx.array) -> mx.array:
        return embed(self.dispatcher, table, ids)

    def sample(self, logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
        rows, size = logits.shape
        dispatcher = self.dispatcher
        if self.exact:  # The kernel gives each row a threadgroup of its own, so one case stands for any number of rows.
            case = dispatcher.case("sample", rows=1, size=size, exact=True)
            return dispatcher.run_exact((case,), lambda _: launch_sample(self._library, logits, sampling, keys))
        return dispatcher.run(
            dispatcher.case("sample", rows=coarse_row_bucket(rows), size=size),
            kernel=lambda: launch_sample(self._library, logits, sampling, keys),
            reference=lambda: sample(logits, sampling, keys),
        )

    def gumbel(self, tokens: mx.array, keys: mx.array) -> mx.array:
        dispatcher = self.dispatcher
        return dispatcher.run(
            dispatcher.case("gumbel", pool=next_power_of_two(tokens.shape[1])),
            kernel=lambda: launch_gumbel(self._library, tokens, keys),
            reference=lambda: gumbel(tokens, keys),
        )

    def top_k(self, logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
        if k > MAX_TOP_K:
            return top_k(logits, k)
        rows, size = logits.shape
        dispatcher = self.dispatcher
        shape = {"rows": coarse_row_bucket(rows), "size": next_power_of_two(size), "k": next_power_of_two(k)}
        return dispatcher.run_fastest(
            [dispatcher.case("top_k", variant=variant, **shape) for variant in top_k_variants(size)],
            kernel=lambda case: launch_top_k(self._library, logits, k, case.variant),
            reference=lambda: top_k(logits, k),
        )
