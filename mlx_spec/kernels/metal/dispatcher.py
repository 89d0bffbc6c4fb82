"""Runs a kernel at the shapes where autotuning chose it, and its reference implementation everywhere else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol, TypeVar

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.library import KernelFailed, MetalLibrary

Result = TypeVar("Result")

# MLX changes its own algorithms at these numbers of rows, so a timing at one says little about the next.
ROW_BUCKETS = (1, 2, 3, 4, 8, 16, 32, 64)
TYPICAL_TREE_ROWS = 8
TYPICAL_PREFILL_ROWS = 256


@dataclass(frozen=True, eq=False)
class KernelCase:
    """A kernel with one dtype and one shape. Each case is autotuned on its own.

    Two keys of the shape are not passed to the workload. `variant` numbers the implementations of one kernel, which
    are raced against each other. `exact` marks a case of the exact mode, whose workload runs on an exact backend.

    Cases are looked up at every launch. To make that quick they are compared by identity, so get them from `of`.
    """

    kernel: str
    dtype: mx.Dtype
    # The keyword arguments of the kernel's workload, sorted. Their names are also keys of the stored results.
    shape: tuple[tuple[str, int], ...]

    @staticmethod
    def of(kernel: str, dtype: mx.Dtype, **shape: int) -> "KernelCase":
        """Return the case for a shape that is given as keywords, in any order."""
        return _unique_case(kernel, dtype, tuple(sorted(shape.items())))

    @cached_property
    def variant(self) -> int:
        return dict(self.shape).get("variant", 0)

    @property
    def is_exact(self) -> bool:
        return bool(dict(self.shape).get("exact", False))

    @property
    def workload_shape(self) -> dict[str, int]:
        return {name: size for name, size in self.shape if name not in ("variant", "exact")}

    @property
    def dtype_name(self) -> str:
        """The dtype's name without its module, such as "bfloat16"."""
        return str(self.dtype).rpartition(".")[2]


_unique_case = cache(KernelCase)


def row_bucket(rows: int) -> int:
    """Return the smallest of `ROW_BUCKETS` that holds `rows`, or else the largest."""
    for bucket in ROW_BUCKETS:
        if rows <= bucket:
            return bucket
    return ROW_BUCKETS[-1]


def coarse_row_bucket(rows: int) -> int:
    """Return the rows at which a cheap kernel is autotuned: those of plain decoding, a tree or a prefill chunk."""
    if rows == 1:
        return 1
    if rows <= ROW_BUCKETS[-1]:
        return TYPICAL_TREE_ROWS
    return TYPICAL_PREFILL_ROWS


def next_power_of_two(size: int) -> int:
    """Round up to a power of two, so that a size that changes from round to round makes few cases."""
    return 1 << (size - 1).bit_length()


class KernelSelector(Protocol):
    """Decides for each case whether a kernel or its reference implementation runs. `Autotuner` is the usual one."""

    def fastest(self, variants: Sequence[KernelCase]) -> KernelCase | None:
        """Return the variant to launch, or None if the reference implementation should run."""

    def first_correct(self, variants: Sequence[KernelCase]) -> KernelCase | None:
        """Return the first variant that may be launched, however slow it is, or None if there is none."""

    def record_failure(self, case: KernelCase, error: KernelFailed) -> None:
        """Take note that the kernel was chosen but could not be launched."""


@dataclass(frozen=True)
class Dispatcher:
    """What a layer needs in order to run kernels on activations of one dtype. `Backend` explains the two flags."""

    library: MetalLibrary
    selector: KernelSelector
    chip: Chip
    dtype: mx.Dtype
    precise: bool = False
    exact: bool = False

    def case(self, kernel: str, **shape: int) -> KernelCase:
        """Return the case of a kernel at this shape, in the dispatcher's dtype."""
        return KernelCase.of(kernel, self.dtype, **shape)

    def run(self, case: KernelCase, kernel: Callable[[], Result], reference: Callable[[], Result]) -> Result:
        """Do what `run_fastest` does, for a kernel that has only one variant."""
        return self.run_fastest((case,), lambda _: kernel(), reference)

    def run_fastest(
        self, variants: Sequence[KernelCase], kernel: Callable[[KernelCase], Result], reference: Callable[[], Result]
    ) -> Result:
        """Call `kernel` with the fastest variant, or `reference` if none is faster than that or if a launch fails.

        `kernel` must change no state before its last launch, because `reference` starts over if a launch fails.
        """
        case = self.selector.fastest(variants)
        if case is not None:
            try:
                return kernel(case)
            except KernelFailed as error:
                self.selector.record_failure(case, error)
        return reference()

    def run_exact(self, variants: Sequence[KernelCase], kernel: Callable[[KernelCase], Result]) -> Result:
        """Call `kernel` with the first variant that is correct. No timing decides, and there is no fallback.

        Two variants round differently. So a layer must pass the same `variants` for every number of rows.

        Raises:
            MlxSpecError: If no variant can run.
        """
        case = self.selector.first_correct(variants)
        reason = "is switched off, or has failed"
        if case is not None:
            try:
                return kernel(case)
            except KernelFailed as error:
                reason = f"has failed ({error})"
        raise MlxSpecError(
            f"The exact mode needs our {variants[0].kernel} kernel, which {reason}. Run `mlx-spec doctor` for a "
            "report, or load the model without `exact`."
        )
