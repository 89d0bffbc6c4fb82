"""Chooses between each kernel and its reference implementation, by running both on this Mac."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.compare import FAILED, FASTER, SLOWER, AutotuneResult, Timer, compare, time_workload
from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.library import KernelFailed, MetalLibrary, sources_digest
from mlx_spec.kernels.metal.records import read_results, read_switched_off, results_path, write_results
from mlx_spec.kernels.metal.workloads import WORKLOADS
from mlx_spec.kernels.metal.workloads.base import DEFAULT_LIMITS, WorkloadLimits
from mlx_spec.progress import spinner

logger = logging.getLogger(__name__)

RETRY_SECONDS = 60  # after an error that may go away, such as a lack of memory


class _UnsavedFailure(NamedTuple):
    """A failure that is kept in memory only, because it says too little about later processes."""

    result: AutotuneResult
    retry_at: float  # by `time.monotonic`


@dataclass(frozen=True)
class _SingleKernelSelector:
    """Selects only the kernel that is being autotuned, and lets its errors through to the autotuner."""

    tuned: KernelCase

    def fastest(self, variants: Sequence[KernelCase]) -> KernelCase | None:
        for case in variants:
            if case.kernel == self.tuned.kernel and case.variant == self.tuned.variant:
                return case
        return None

    def first_correct(self, variants: Sequence[KernelCase]) -> KernelCase | None:
        return self.fastest(variants)

    def record_failure(self, case: KernelCase, error: KernelFailed) -> None:
        raise error


class Autotuner:
    """Selects a kernel for a case only if it compiles, matches its reference implementation and is faster.

    A case is autotuned when it is first asked for. The result is saved, and holds until the chip, macOS, MLX,
    mlx-spec or the kernels' sources change.

    Args:
        library: Compiles and launches the kernels.
        chip: The GPU on which they run.
        limits: Bounds on the size of the workloads.
        timer: Measures one run of a workload.
    """

    def __init__(
        self, library: MetalLibrary, chip: Chip, limits: WorkloadLimits = DEFAULT_LIMITS, timer: Timer = time_workload
    ) -> None:
        self.library = library
        self.chip = chip
        self._limits = limits
        self.timer = timer
        versions = {"mlx": version("mlx"), "mlx_spec": version("mlx-spec"), "sources": sources_digest()}
        self._environment = {**asdict(chip), **versions}
        self._path = results_path(self._environment)
        self._switched_off = read_switched_off()
        self._results = read_results(self._path)
        self._failures: dict[KernelCase, _UnsavedFailure] = {}
        self._warned_kernels: set[str] = set()

    def backend(self, dtype: mx.Dtype, precise: bool = False, exact: bool = False) -> MetalBackend:
        """Return a backend whose kernels this autotuner selects."""
        backend = MetalBackend(self.library, self, self.chip, dtype, precise, exact)
        backend.setup = repr((self._environment, sorted(self._switched_off)))
        return backend

    def fastest(self, variants: Sequence[KernelCase]) -> KernelCase | None:
        """Return the variant with the greatest gain over the reference implementation. New cases are autotuned."""
        if self.library.is_stalled:
            return None
        best = None
        best_ratio = math.inf
        for case in self._switched_on(variants):
            result = self.result(case)
            if result.outcome == FASTER and result.time_ratio < best_ratio:
                best = case
                best_ratio = result.time_ratio
        return best

    def first_correct(self, variants: Sequence[KernelCase]) -> KernelCase | None:
        """Return the first variant that is correct. The exact mode has no fallback, so it goes on after a stall."""
        for case in self._switched_on(variants):
            if not self.result(case).is_faulty:
                return case
        return None

    def _switched_on(self, variants: Sequence[KernelCase]) -> Sequence[KernelCase]:
        if not self._switched_off:
            return variants
        return [case for case in variants if case.kernel not in self._switched_off]

    def result(self, case: KernelCase) -> AutotuneResult:
        """Return the result for a case, and autotune it first if there is none."""
        failure = self._failures.get(case)
        if failure is not None:
            if time.monotonic() < failure.retry_at:
                return failure.result
            del self._failures[case]
        if (result := self._results.get(case)) is not None:
            return result

        self.library.autotune_runs += 1
        try:
            result = self._autotune(case)
        except KernelFailed as error:
            if not error.is_permanent:
                self.record_failure(case, error)
                return self._failures[case].result
            result = AutotuneResult(FAILED, str(error))
        self._add_result(case, result)
        return result

    def record_failure(self, case: KernelCase, error: KernelFailed) -> None:
        """Stop using a kernel at this case: for a while, or for the rest of the process if the error is permanent."""
        retry_at = math.inf if error.is_permanent else time.monotonic() + RETRY_SECONDS
        self._failures[case] = _UnsavedFailure(AutotuneResult(FAILED, str(error)), retry_at)
        self._warn_once(case.kernel, str(error))

    def forget(self) -> None:
        """Delete all results, the saved ones too, so that each case is autotuned again."""
        self._results.clear()
        self._failures.clear()
        self._save()

    def results(self) -> dict[KernelCase, AutotuneResult]:
        """Return the results of all cases so far, including the failures that only this process knows of."""
        failures = {case: failure.result for case, failure in self._failures.items()}
        return {**self._results, **failures}

    def _autotune(self, case: KernelCase) -> AutotuneResult:
        try:
            with spinner(f"Autotuning the {case.kernel} kernel (once for this Mac)"):
                return self._compare_workloads(case)
        except RuntimeError as error:
            # The error did not come from a kernel's first launch. For example, there was no memory for the inputs.
            raise KernelFailed("autotuning", error) from error
        finally:
            mx.clear_cache()

    def _compare_workloads(self, case: KernelCase) -> AutotuneResult:
        """Build the case's workload with the kernel and without it, and compare the two. Both are freed on return."""
        build_workload = WORKLOADS[case.kernel]
        shape = case.workload_shape
        selector = _SingleKernelSelector(case)
        kernel_backend = MetalBackend(self.library, selector, self.chip, case.dtype, exact=case.is_exact)
        kernel = build_workload(kernel_backend, self._limits, **shape)
        reference = build_workload(Backend(case.dtype), self._limits, **shape)
        return compare(kernel, reference, case.dtype, self.timer)

    def _add_result(self, case: KernelCase, result: AutotuneResult) -> None:
        self._results[case] = result
        if result.is_faulty:
            self._warn_once(case.kernel, result.detail)
        elif result.outcome == SLOWER:
            logger.info(f"Our {case.kernel} kernel does not beat MLX's built-in operations at {dict(case.shape)}.")
        self._save()

    def _save(self) -> None:
        # If the cache folder is read-only, the only cost is that each process autotunes again.
        with suppress(MlxSpecError):
            write_results(self._path, self._environment, self._results)

    def _warn_once(self, kernel: str, detail: str) -> None:
        if kernel not in self._warned_kernels:
            self._warned_kernels.add(kernel)
            logger.warning(
                f"MLX's built-in operations replace our {kernel} kernel ({detail}). Run `mlx-spec doctor` for a report."
            )
