"""Strict reading of a checkpoint: a mistake raises no error later, and only makes drafting slow."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import check_safetensors
from mlx_spec.kernels.matrix import Matrix

FORMAT_VERSION = 1  # of the drafters and Weavers that we write
_REQUIRED: Any = object()


def check_format_version(version: object, source: Path) -> None:
    if version is not None and str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise MlxSpecError(f"{source} was written by a later mlx-spec (format {version}). Upgrade mlx-spec.")


class Fields:
    """Settings from a config, looked for in several of its sections in turn."""

    def __init__(self, source: Path, *sections: object) -> None:
        self.source = source
        self._sections = [section for section in sections if isinstance(section, dict)]

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        value = next((section[name] for section in self._sections if section.get(name) is not None), default)
        if value is _REQUIRED:
            raise self.refusal(f"has no {name}")
        if value is not default and not isinstance(value, (int, float) if kind is float else kind):
            raise self.refusal(f"has a {name} of the wrong kind, {value!r}")
        return value

    def size(self, name: str, default: Any = _REQUIRED) -> int:
        value = self.get(name, int, default)
        if value is not default and value < 1:
            raise self.refusal(f"has {name} = {value}")
        return value

    def require(self, name: str, supported: object) -> None:
        """Refuse any other value, if the setting is there. None stands for anything that is switched off."""
        if (value := self.get(name, object, supported) or None) != supported:
            shown = "" if isinstance(value, dict) else f" to {value!r}"
            raise MlxSpecError(
                f"{self.source} sets {name}{shown}, which mlx-spec does not support. Use another drafter."
            )

    def section(self, name: str) -> "Fields":
        return Fields(self.source, self.get(name, dict))

    def refusal(self, problem: str) -> MlxSpecError:
        return MlxSpecError(f"{self.source} {problem}. Fetch it again, or use another drafter.")


class Tensors:
    """Each tensor is taken once, with the shape that it must have, and none may be left over."""

    def __init__(self, arrays: dict[str, mx.array], source: Path, bits: int | None) -> None:
        """Dense matrices are quantised to `bits`, if that is given."""
        self._arrays, self.source, self._bits = dict(arrays), source, bits

    @classmethod
    def read(cls, files: list[Path], bits: int | None) -> "Tensors":
        arrays: dict[str, mx.array] = {}
        for file in files:
            check_safetensors(file)
            arrays.update(mx.load(str(file), format="safetensors"))  # type: ignore[arg-type]
        return cls(arrays, files[0], bits)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._arrays:
            raise self.refusal(f"has no tensor {name}")
        return tuple(self._arrays[name].shape)

    def take(self, name: str, *shape: int) -> mx.array:
        if self.shape(name) != shape:
            raise self.refusal(f"has {name} of shape {list(self.shape(name))}, where {list(shape)} is needed")
        return self._arrays.pop(name)

    def matrix(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
        """A linear layer, dense or in MLX's affine quantisation."""
        offset = self.take(f"{name}.bias", outputs) if bias else None
        if f"{name}.scales" not in self:
            return self.rounded(Matrix(self.take(f"{name}.weight", outputs, inputs), offset))
        groups, words = self.shape(f"{name}.scales")[-1], self.shape(f"{name}.weight")[-1]
        bits, group_size = words * 32 // inputs, inputs // max(groups, 1)
        if bits not in (2, 3, 4, 5, 6, 8) or group_size not in (32, 64, 128):
            raise self.refusal(f"has a quantised {name} that does not fit {inputs} inputs")
        scales, biases = (self.take(f"{name}.{part}", outputs, inputs // group_size) for part in ("scales", "biases"))
        return Matrix(
            self.take(f"{name}.weight", outputs, inputs * bits // 32), offset, scales, biases, bits, group_size
        )

    def rounded(self, matrix: Matrix) -> Matrix:
        return matrix if self._bits is None else matrix.quantized(self._bits)

    def discard(self, prefix: str) -> None:
        self._arrays = {name: array for name, array in self._arrays.items() if not name.startswith(prefix)}

    def finish(self) -> None:
        if self._arrays:
            raise self.refusal(f"has tensors that its layout does not use, such as {min(self._arrays)}")

    def refusal(self, problem: str) -> MlxSpecError:
        return MlxSpecError(f"{self.source} {problem}. Use a drafter and a Weaver that were made for this model.")
