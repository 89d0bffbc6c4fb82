"""How much memory this machine has, and what fits in it."""

import os
from pathlib import Path

from mlx_spec.errors import MlxSpecError

GB = 1e9
COMFORTABLE_SHARE = 0.7  # about what macOS lets the GPU keep resident


def memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return physical


def fits_comfortably(size: float) -> bool:
    return size <= COMFORTABLE_SHARE * memory_bytes()


def check_fits(name: str, size: float) -> None:
    if size > memory_bytes():
        raise MlxSpecError(
            f"{name} needs {size / GB:.1f} GB of memory, and this machine has {memory_bytes() / GB:.1f} GB. "
            "Choose a smaller model: see `mlx-spec models`."
        )
