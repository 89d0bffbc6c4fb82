"""Runs a kernel at the shapes where autotuning chose it, and its reference implementation everywhere else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import mlx.core as mx

from mlx_spec.kernels.metal.library import KernelFailed, MetalLibrary

Result = TypeVar("Result")

# MLX changes its own algorithms at these numbers of rows, so a timing at one says little about the next.
ROW_BUCKETS = (1, 2, 3, 4, 8, 16, 32, 64)
TYPICAL_TREE_ROWS = 8
TYPICAL_PREFILL_ROWS = 256


class KernelCase(NamedTuple):
    """A kernel with one dtype and one shape. Each case is autotuned on its own."""

    kernel: str
    dtype: mx.Dtype
    # The keyword arguments of the kernel's workload, sorted. Their names are also keys of the stored results.
    shape: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, kernel: str, dtype: mx.Dtype, **shape: int) -> "KernelCase":
        """Return the case for a shape that is given as keywords, in any order."""
        return cls(kernel, dtype, tuple(sorted(shape.items())))

    @property
    def dtype_name(self) -> str:
        """The dtype's name without its module, such as "bfloat16"."""
        return str(self.dtype).rpartition(".")[2]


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
    """Decides for each case whether the kernel or its reference implementation runs. `Autotuner` is the usual one."""

    def should_use(self, case: KernelCase) -> bool:
        """Return whether to launch the kernel."""

    def record_failure(self, case: KernelCase, error: KernelFailed) -> None:
        """Take note that the kernel was chosen but could not be launched."""


@dataclass(frozen=True)
class Dispatcher:
    """What a layer needs in order to run kernels on activations of one dtype."""

    library: MetalLibrary
    selector: KernelSelector
    dtype: mx.Dtype

    def case(self, kernel: str, **shape: int) -> KernelCase:
        """Return the case of a kernel at this shape, in the dispatcher's dtype."""
        return KernelCase.of(kernel, self.dtype, **shape)

    def run(self, case: KernelCase, kernel: Callable[[], Result], reference: Callable[[], Result]) -> Result:
        """Return `kernel()` if the selector chooses it and it can be launched, and `reference()` otherwise.

        `kernel` must change no state before its last launch, because `reference` starts over if a launch fails.
        """
        if self.selector.should_use(case):
            try:
                return kernel()
            except KernelFailed as error:
                self.selector.record_failure(case, error)
        return reference()
