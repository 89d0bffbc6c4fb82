"""Runs the launches of custom kernels in the emulator, for the bytes that they read and the integers that they give."""

import math
import re
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from bench.counting.builtin_costs import Cost, distinct_bytes
from bench.counting.graph import Launch, Node, launch_of, layout
from tests.msl.compiler import parameters
from tests.msl.emulator import Emulator

# A launch with more input than this is a matmul or a prefill, whose threadgroups are alike. Only a few of them run.
MAX_BYTES_TO_RUN_IN_FULL = 8_000_000
SAMPLED_THREADGROUPS = 4
ALL_THREADGROUPS = 2**31 - 1
MAX_INDICES = 100_000  # A larger array of integers holds packed weights.
WEIGHTS_PER_WORD = 8


class KernelRun(NamedTuple):
    outputs: list[mx.array]
    bytes_read: list[int]  # for each input: the distinct bytes that each threadgroup read, summed


def is_float(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.floating)


def is_packed_weights(array: mx.array) -> bool:
    return not is_float(array) and array.size > MAX_INDICES


def short_name(launch: Launch) -> str:
    """Return the name of a kernel without the types and the template arguments that MLX adds."""
    name = launch.name.removeprefix("custom_kernel_").removeprefix("mlx_spec_")
    return re.split(r"__|_(?:b?float|u?int|bool)(?:\d+_t)?[sc]?_", name)[0]


class KernelRunner:
    """Runs a launch, unless one with the same source, shapes and indices has run before."""

    def __init__(self) -> None:
        self._runs: dict[tuple[object, ...], KernelRun] = {}

    def run(self, node: Node) -> KernelRun:
        launch = launch_of(node)
        shapes = [array.shape for array in (*node.inputs, *node.outputs)]
        indices = [np.array(x).tobytes() for x in node.inputs if not is_float(x) and not is_packed_weights(x)]
        key = (launch.name, launch.grid, *shapes, *indices)
        if key not in self._runs:
            self._runs[key] = _emulate(node, launch)
        return self._runs[key]

    def cost(self, node: Node) -> Cost:
        launch = launch_of(node)
        read = self.run(node).bytes_read
        read_once = [min(size, distinct_bytes(x)) for size, x in zip(read, node.inputs, strict=True)]
        copied = [x for x in node.inputs if launch.copies_inputs and not layout(x).is_row_contiguous]
        dispatches = 1 + launch.fills_outputs * len(node.outputs)
        written = sum(y.nbytes for y in node.outputs)
        return Cost(dispatches, copied, read, read_once, written, _matmul_flops(node, read_once))


def _matmul_flops(node: Node, read_once: list[int]) -> int:
    """Return the arithmetic of a kernel that multiplies the rows of its output by a whole matrix of 4-bit weights."""
    for x, bytes_read in zip(node.inputs, read_once, strict=True):
        if is_packed_weights(x) and x.dtype == mx.uint32:
            reads_all = bytes_read > x.nbytes / 2  # Otherwise it gathers some weights, and each serves one row.
            rows = node.outputs[0].shape[0] if reads_all else 1
            return 2 * rows * WEIGHTS_PER_WORD * bytes_read // x.itemsize
    return 0


def _emulate(node: Node, launch: Launch) -> KernelRun:
    buffers = [name for _, name, attribute in parameters(launch.source) if attribute == "buffer"]
    names = [name for name in buffers if not name.endswith(("_shape", "_strides", "_ndim"))]
    input_names = names[: len(node.inputs)]
    inputs = dict(zip(input_names, node.inputs, strict=True))
    outputs = {name: (y.shape, y.dtype) for name, y in zip(names[len(inputs) :], node.outputs, strict=True)}

    is_large = math.fsum(x.nbytes for x in node.inputs) > MAX_BYTES_TO_RUN_IN_FULL
    is_sampled = is_large and all(map(is_float, node.outputs))
    emulator = Emulator(SAMPLED_THREADGROUPS if is_sampled else ALL_THREADGROUPS)
    name = short_name(launch)
    results = emulator._run(name, launch.source, inputs, outputs, launch.grid, launch.threadgroup)
    return KernelRun(results, [emulator.bytes_read[name, input_name] for input_name in input_names])
