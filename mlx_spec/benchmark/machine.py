"""The machine that a benchmark ran on."""

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_spec.kernels.bandwidth import read_bandwidth
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.select import has_metal
from mlx_spec.model import Model
from mlx_spec.zoo.machine import GB, memory_bytes


def _processor() -> str:
    if has_metal():
        return Chip.detect().name
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.machine()


def describe_machine(model: Model, load: float) -> dict[str, Any]:
    """`load` is from before the model was loaded. The ceiling is for reading all of the weights for each token."""
    bandwidth, weights = read_bandwidth(), sum(path.stat().st_size for path in model.folder.glob("model*.safetensors"))
    return {
        "processor": _processor(),
        "system": platform.system(),
        "cores": os.cpu_count(),
        "memory_gb": round(memory_bytes() / GB, 1),
        "load_at_start": round(load, 2),
        "bandwidth_gb_per_second": round(bandwidth / GB, 1),
        "plain_ceiling_tokens_per_second": round(bandwidth / weights, 1),
    }
