"""Weights as they come from a checkpoint, before a back end packs them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx


class Norm(NamedTuple):
    """`rms(x) * weight + bias`."""

    weight: mx.array
    eps: float
    bias: mx.array | None = None


@dataclass(frozen=True)
class Matrix:
    """A linear layer `[outputs, inputs]`, dense or in one of MLX's quantised formats."""

    weight: mx.array
    bias: mx.array | None = None  # added to the output
    scales: mx.array | None = None  # None if dense
    biases: mx.array | None = None  # each group's offset, in affine mode
    bits: int = 0
    group_size: int = 0
    mode: str = "affine"
    input_signs: mx.array | None = None  # both are set if the matrix lies between rotations: see rotation.py
    output_signs: mx.array | None = None

    @classmethod
    def of(cls, module: Any) -> "Matrix":
        """The weights of one of MLX's linear or embedding modules."""
        if "scales" not in module:
            return cls(module["weight"], module.get("bias"))
        arrays = {name: module.get(name) for name in ("weight", "bias", "scales", "biases")}
        return cls(**arrays, bits=module.bits, group_size=module.group_size, mode=module.mode)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.weight.shape[-2:]
        return outputs, columns if self.scales is None else columns * 32 // self.bits

    @property
    def format(self) -> tuple[object, ...]:
        """Matrices of one format can be stacked."""
        floats = self.weight if self.scales is None else self.scales
        return self.bits, self.group_size, self.mode, floats.dtype, self.bias is None, id(self.input_signs)

    @property
    def arrays(self) -> dict[str, mx.array]:
        """Everything that has an entry per output, by MLX's name for it."""
        named = {name: getattr(self, name) for name in ("weight", "bias", "scales", "biases", "output_signs")}
        return {name: array for name, array in named.items() if array is not None}

    def with_arrays(self, arrays: dict[str, Any]) -> "Matrix":
        return replace(self, **arrays)

    def astype(self, dtype: mx.Dtype) -> "Matrix":
        floats = {name: array for name, array in self.arrays.items() if mx.issubdtype(array.dtype, mx.floating)}
        return self.with_arrays({name: array.astype(dtype) for name, array in floats.items()})

    def take(self, outputs: slice | mx.array) -> "Matrix":
        return self.with_arrays({name: array[outputs] for name, array in self.arrays.items()})

    def dense(self, dtype: mx.Dtype = mx.float32) -> mx.array:
        if self.scales is None:
            return self.weight.astype(dtype)
        scales, biases = self.scales, self.biases
        if biases is not None:
            scales, biases = scales.astype(dtype), biases.astype(dtype)
        return mx.dequantize(self.weight, scales, biases, self.group_size, self.bits, self.mode).astype(dtype)

    def quantized(self, bits: int) -> "Matrix":
        """Rounded to `bits`. One that is already quantised, or too narrow for a group, stays as it is."""
        group_size = next((size for size in (64, 32) if self.shape[1] % size == 0), None)
        if self.scales is not None or group_size is None:
            return self
        weight, scales, biases = mx.quantize(self.weight, group_size, bits)
        return replace(self, weight=weight, scales=scales, biases=biases, bits=bits, group_size=group_size)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix with the outputs of all, which must share a format."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    return first.with_arrays({name: mx.concatenate([m.arrays[name] for m in matrices]) for name in first.arrays})
