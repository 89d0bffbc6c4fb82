"""Runs a kernel if it has been admitted for the shape at hand, and its twin otherwise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import mlx.core as mx

from mlx_spec.kernels.metal.library import KernelFailed, MetalLibrary

Result = TypeVar("Result")

# MLX changes its own methods at these numbers of rows, so a race at one says little about the next.
ROW_BUCKETS = (1, 2, 3, 4, 8, 16, 32, 64)


class KernelCase(NamedTuple):
    """A kernel with one type of float and one shape. Each case has its own trial and its own verdict."""

    kernel: str
    dtype: mx.Dtype
    shape: tuple[tuple[str, int], ...]  # the keywords of the kernel's trial

    @classmethod
    def of(cls, kernel: str, dtype: mx.Dtype, **shape: int) -> "KernelCase":
        return cls(kernel, dtype, tuple(sorted(shape.items())))


def bucket(size: int, buckets: Sequence[int] = ROW_BUCKETS) -> int:
    """Return the smallest bucket that holds `size`, or else the largest."""
    return next((limit for limit in buckets if size <= limit), buckets[-1])


def coarse_rows(rows: int) -> int:
    """Return the rows at which a small kernel is raced: those of a plain step, of a tree or of a prefill chunk."""
    if rows == 1:
        return 1
    return 8 if rows <= ROW_BUCKETS[-1] else 256


def power_of_two(size: int) -> int:
    """Round a size that changes from round to round up to a power of two."""
    return 1 << (size - 1).bit_length()


class Verdicts(Protocol):
    def admits(self, case: KernelCase) -> bool: ...

    def record_failure(self, case: KernelCase, error: KernelFailed) -> None: ...


@dataclass(frozen=True)
class Dispatcher:
    library: MetalLibrary
    verdicts: Verdicts
    dtype: mx.Dtype

    def case(self, kernel: str, **shape: int) -> KernelCase:
        return KernelCase.of(kernel, self.dtype, **shape)

    def attempt(self, case: KernelCase, ours: Callable[[], Result], twin: Callable[[], Result]) -> Result:
        """`ours` must change no state before its last launch."""
        if self.verdicts.admits(case):
            try:
                return ours()
            except KernelFailed as error:
                self.verdicts.record_failure(case, error)
        return twin()
