"""Identifies the Apple GPU and the features that it offers."""

import platform
import re
from dataclasses import dataclass

import mlx.core as mx

# A generation is the number in the architecture's name.
M1_GENERATION = 13
M3_GENERATION = 15
M5_GENERATION = 17
# The most GPU cores of each size of chip, by the last word of its name. MLX does not report the number.
CORES = {"Pro": 20, "Max": 40, "Ultra": 80}
BASE_CORES = 10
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
    def cores(self) -> int:
        return CORES.get(self.name.rpartition(" ")[2], BASE_CORES)

    @property
    def emulates_bfloat16(self) -> bool:
        """Whether the GPU is that of an M1 or an M2, on which float16 is faster than bfloat16."""
        return M1_GENERATION <= self._generation < M3_GENERATION

    @property
    def has_bfloat16_matrices(self) -> bool:
        """Whether SIMD-group matrices take bfloat16. Another engine's kernel gave wrong results with it on an M1."""
        return self._generation >= M3_GENERATION

    @property
    def has_neural_accelerators(self) -> bool:
        """Whether the GPU has matrix units in its cores, as the M5 and later chips do."""
        return self._generation >= M5_GENERATION

    @property
    def has_tensor_operations(self) -> bool:
        """Whether a kernel can reach the neural accelerators, which it does through Metal 4's tensor operations."""
        return self.has_neural_accelerators and self._macos_version >= FIRST_MACOS_WITH_TENSOR_OPERATIONS

    @property
    def has_packed_tensors(self) -> bool:
        """Whether the tensor operations also take 4-bit integers, two in a byte."""
        return self.has_neural_accelerators and self._macos_version >= FIRST_MACOS_WITH_PACKED_TENSORS

    @property
    def first_tree_size(self) -> int:
        """The size from which `tree_size="auto"` starts. Without the accelerators, arithmetic limits a larger pass."""
        return 16 if self.has_tensor_operations else 8

    @property
    def _generation(self) -> int:
        """The GPU's generation, or 0 for one that has none, such as a virtual machine's."""
        found = re.match(r"applegpu_g(\d+)", self.architecture)
        return 0 if found is None else int(found[1])

    @property
    def _macos_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.macos)))
