"""Finds a model's vision tower, which mlx-lm drops when it loads the model, and reads its tensors."""

import re
from pathlib import Path

import mlx.core as mx

from mlx_spec.checkpoints.tensors import Tensors, load_arrays
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import tensor_names
from mlx_spec.kernels.matrix import WORD_BITS, Matrix

TOWER_FILE = "vision.safetensors"  # the file in which our quantized copy of a model keeps the tower
# The layouts differ in the prefix of the tower itself. Gemma and SmolVLM keep their last projection beside it.
TOWER_PREFIX = re.compile(
    r"(model\.)?(language_model\.)?((visual|vision_tower|vision_model)\.|(?=(embed_vision|connector)\.))"
)
NVFP4_GROUP_SIZE = 16


def is_tower_tensor(name: str) -> bool:
    """Return whether a model's tensor belongs to its vision tower, in the original layout or in mlx-vlm's."""
    return TOWER_PREFIX.match(name) is not None


def tower_files(folder: Path) -> list[Path]:
    """Return a model's files that hold its tower."""
    files = [*folder.glob(TOWER_FILE), *sorted(folder.glob("model*.safetensors"))]
    return [file for file in files if any(map(is_tower_tensor, tensor_names(file)))]


def tower_arrays(folder: Path) -> dict[str, mx.array]:
    """Return the tensors of a model's tower, lazily and under the names that they are stored with."""
    return {name: array for name, array in load_arrays(tower_files(folder)).items() if is_tower_tensor(name)}


class TowerTensors(Tensors):
    """The tensors of the tower in `folder`, by their names without the prefix."""

    def __init__(self, folder: Path) -> None:
        arrays = {TOWER_PREFIX.sub("", name, count=1): array for name, array in tower_arrays(folder).items()}
        super().__init__(arrays, folder, bits=None)

    def matrix(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> Matrix:
        """Remove and return a linear layer, dequantized. A tower has so many rows that dense weights are faster."""
        if f"{name}.scales" not in self or f"{name}.biases" in self:
            matrix = super().matrix(name, outputs, inputs, has_bias)
            return matrix if matrix.scales is None else Matrix(matrix.dense(), matrix.bias)
        groups = self.shape(f"{name}.scales")[-1]
        words = self.shape(f"{name}.weight")[-1]
        bits = words * WORD_BITS // inputs
        mode = "nvfp4" if inputs == groups * NVFP4_GROUP_SIZE else f"mxfp{bits}"
        codes = self.take(f"{name}.weight", outputs, words)
        weight = mx.dequantize(codes, self.take(f"{name}.scales", outputs, groups), mode=mode)
        return Matrix(weight, self.take(f"{name}.bias", outputs) if has_bias else None)

    def convolution(self, name: str, outputs: int, channels: int, *window: int) -> Matrix:
        """Remove a convolution over whole patches, and return it as a linear layer whose inputs are channel first."""
        if self.shape(f"{name}.weight")[1:] == (*window, channels):  # This is MLX's order.
            weight = mx.moveaxis(self.take(f"{name}.weight", outputs, *window, channels), -1, 1)
        else:
            weight = self.take(f"{name}.weight", outputs, channels, *window)
        return Matrix(weight.reshape(outputs, -1), self.take(f"{name}.bias", outputs))

    def error(self, problem: str) -> MlxSpecError:
        return MlxSpecError(f"The vision tower in {self.source} {problem}. Fetch or convert the model again.")
