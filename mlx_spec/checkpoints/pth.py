"""Reads a `torch.save` zip without PyTorch. Its pickle can name nothing but tensors and plain containers."""

import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import damaged

STORAGE_TYPES = {"FloatStorage": mx.float32, "HalfStorage": mx.float16, "BFloat16Storage": mx.bfloat16}
# All that a zip or a pickle of arbitrary bytes can raise.
MALFORMED = (
    *(zipfile.BadZipFile, zlib.error, struct.error, pickle.UnpicklingError, EOFError, OSError, RuntimeError),
    *(LookupError, ValueError, TypeError, AttributeError, OverflowError, MemoryError),
)


class _Storage(NamedTuple):
    words: np.ndarray
    dtype: mx.Dtype


class _TensorBuilder:
    __slots__ = ()  # a pickle may set attributes on whatever it is handed

    def __call__(self, storage: _Storage, offset: int, shape: Any, strides: Any, *_: object) -> mx.array:
        words = storage.words
        # This constructor, unlike as_strided, refuses a view that reaches outside the storage.
        steps = [stride * words.itemsize for stride in strides]
        view = np.ndarray(shape, words.dtype, words, offset * words.itemsize, steps)
        if view.size > words.size:
            raise ValueError("a tensor is larger than its storage")
        return mx.array(view.copy()).view(storage.dtype)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, archive: zipfile.ZipFile, root: str, path: Path) -> None:
        super().__init__(file)
        self._archive, self._root, self._path = archive, root, path

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _TensorBuilder()
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in STORAGE_TYPES:
            return name
        raise MlxSpecError(f"{self._path} asks to run {module}.{name}, which is refused. Use a file of plain tensors.")

    def persistent_load(self, identifier: Any) -> _Storage:
        _, kind, key, _, count = identifier
        dtype = STORAGE_TYPES[kind]
        return _Storage(np.frombuffer(self._archive.read(f"{self._root}/data/{key}"), f"<u{dtype.size}", count), dtype)


def read_pth(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                return _Unpickler(file, archive, name.removesuffix("/data.pkl"), path).load()
    except MALFORMED as error:
        raise damaged(path, first_line(error)) from error
