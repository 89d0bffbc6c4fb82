"""Identifies the Apple GPU and the features that it offers."""

import platform
import re
from dataclasses import dataclass

import mlx.core as mx

M5_GENERATION = 17  # the number in the architecture's name
FIRST_MACOS_WITH_TENSOR_OPERATIONS = (26, 2)
FIRST_MACOS_WITH_PACKED_TENSORS = (26, 4)


@dataclass(frozen=True)
class Chip:
    """An Apple GPU and the version of macOS that drives it. The field names are keys of the stored autotune results."""

    name: str
    architecture: str  # applegpu_g13g is a base M1, and applegpu_g17g a base M5
    macos: str

    @classmethod
    def detect(cls) -> "Chip":
        """Return the chip of this machine."""
        info = mx.device_info()
        return cls(str(info.get("device_name")), str(info.get("architecture")), platform.mac_ver()[0])

    @property
    def has_neural_accelerators(self) -> bool:
        """Whether the GPU has matrix units in its cores, as the M5 and later chips do."""
        generation = re.match(r"applegpu_g(\d+)", self.architecture)
        return generation is not None and int(generation[1]) >= M5_GENERATION

    @property
    def has_tensor_operations(self) -> bool:
        """Whether a kernel can reach the neural accelerators, which it does through Metal 4's tensor operations."""
        return self.has_neural_accelerators and self._macos_version >= FIRST_MACOS_WITH_TENSOR_OPERATIONS

    @property
    def has_packed_tensors(self) -> bool:
        """Whether the tensor operations also take 4-bit integers, two in a byte."""
        return self.has_neural_accelerators and self._macos_version >= FIRST_MACOS_WITH_PACKED_TENSORS

    @property
    def _macos_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.macos)))
