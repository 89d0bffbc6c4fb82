"""Runs the NEON build of the CPU kernels in qemu, on a machine that is not Arm."""

import math
import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_spec.kernels import cpu
from mlx_spec.kernels.cpu.builds import BUILDS, COMMON_FLAGS

COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = "qemu-aarch64"
IS_INSTALLED = bool(shutil.which(COMPILER) and shutil.which(EMULATOR))


def cross_compile(folder):
    """Write the NEON build into `folder` as setup.py would compile it, with the program that loads it."""
    kernels = [*COMMON_FLAGS, *BUILDS["neon"].flags, "-shared", "-fPIC", Path(*cpu.__path__) / "kernels.cpp"]
    subprocess.run([COMPILER, *kernels, "-o", folder / "neon.so"], check=True)
    subprocess.run([COMPILER, Path(__file__).with_name("qemu_runner.cpp"), "-o", folder / "runner"], check=True)


def runner_command(folder, processor):
    return [EMULATOR, "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", folder / "runner", folder / "neon.so"]


class QemuLibrary:
    """A `CpuLibrary` that sends each launch to the emulator, and waits for its result."""

    def __init__(self, process):
        self._process = process

    def __getitem__(self, name):
        return partial(self._launch, name)

    def _launch(self, name, inputs, outputs, numbers, written_inputs):
        layouts = [(array.shape, array.dtype) for array in inputs] + list(outputs)
        buffers = [bytes(memoryview(mx.contiguous(array))) if array.size else b"" for array in inputs]
        buffers += [bytes(math.prod(shape) * dtype.size) for shape, dtype in outputs]
        for field in (name.encode(), np.array(numbers, np.float64).tobytes(), b"%d" % len(buffers), *buffers):
            self._process.stdin.write(struct.pack("<Q", len(field)) + field)
        self._process.stdin.flush()
        arrays = []
        for buffer, (shape, dtype) in zip(buffers, layouts, strict=True):
            result = np.frombuffer(self._process.stdout.read(len(buffer)), np.uint8)
            arrays.append(mx.array(result).view(dtype).reshape(shape))
        return arrays[len(inputs) :] + arrays[len(inputs) - written_inputs : len(inputs)]
