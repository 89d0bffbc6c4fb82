"""Lossless speculative decoding on MLX. The API is mlx-lm's: see docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.cpu.library import preload_blas

if TYPE_CHECKING:
    from mlx_spec.chat.conversation import Chat
    from mlx_spec.generating import draft, generate, stream_generate
    from mlx_spec.loading import load

__all__ = ["Chat", "MlxSpecError", "draft", "generate", "load", "stream_generate"]

# Imported on first use: mlx-lm takes seconds, which `mlx-spec --help` should not.
_MODULES = {
    "Chat": "chat.conversation",
    "draft": "generating",
    "generate": "generating",
    "load": "loading",
    "stream_generate": "generating",
}

preload_blas()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
