"""Lossless speculative decoding on MLX. The API is mlx-lm's: see docs/python.md."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Python prefers the sources in its working folder to an installed copy. In a clone, those lack the cards, the Metal
# sources and the compiled kernels, so the installed copy is searched as well.
__path__ = pkgutil.extend_path(__path__, __name__)

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.cpu.library import preload_blas

if TYPE_CHECKING:
    from mlx_lm.convert import convert

    from mlx_spec.chat.conversation import Chat
    from mlx_spec.generation.api import astream_generate, draft, generate, stream_generate
    from mlx_spec.generation.batch import batch_generate
    from mlx_spec.loading.load import load

__all__ = [
    "Chat",
    "MlxSpecError",
    "astream_generate",
    "batch_generate",
    "convert",
    "draft",
    "generate",
    "load",
    "stream_generate",
]

# Imported on first use: mlx-lm takes seconds, which `mlx-spec --help` should not.
_MODULES = {
    "Chat": "mlx_spec.chat.conversation",
    "batch_generate": "mlx_spec.generation.batch",
    "convert": "mlx_lm.convert",
    "load": "mlx_spec.loading.load",
    **dict.fromkeys(("astream_generate", "draft", "generate", "stream_generate"), "mlx_spec.generation.api"),
}

preload_blas()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
