"""Runs a kernel if it has been admitted, and its twin if not or once it has failed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import mlx.core as mx

from mlx_spec.kernels.metal.library import KernelFailed, Library

Result = TypeVar("Result")


class Verdicts(Protocol):
    def admits(self, name: str, dtype: mx.Dtype) -> bool: ...

    def record_failure(self, name: str, dtype: mx.Dtype, error: KernelFailed) -> None: ...


@dataclass(frozen=True)
class Gate:
    library: Library
    verdicts: Verdicts
    dtype: mx.Dtype

    def attempt(self, name: str, ours: Callable[[], Result], twin: Callable[[], Result]) -> Result:
        """`ours` must change no state before its last launch."""
        if self.verdicts.admits(name, self.dtype):
            try:
                return ours()
            except KernelFailed as error:
                self.verdicts.record_failure(name, self.dtype, error)
        return twin()
