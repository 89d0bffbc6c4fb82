"""A stand-in for `mx.fast.metal_kernel` that runs a kernel's real source on the CPU, and checks every access."""

import ctypes
import math
import mmap
from collections import Counter

import mlx.core as mx
import numpy as np

from tests.msl.compiler import compile_kernel, parameters, runtime

GUARD = 1 << 20  # untouched bytes on both sides of a buffer, so that an overrun never lands in another
CELL_SIZE = 16
MAX_BUFFERS = 31
MAX_THREADS = 256  # beyond this, older chips may refuse a kernel that uses many registers

_metal_kernel = mx.fast.metal_kernel


class Fault(AssertionError):
    """On a GPU this would pass in silence, so it is not an error that the product may catch."""


class _Buffer(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        *((n, ctypes.c_size_t) for n in ("begin", "size", "cells", "readers", "distinct")),
    ]


class _Launch(ctypes.Structure):
    _fields_ = [
        ("entry", ctypes.c_void_p),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("count", ctypes.c_int),
        ("most_groups", ctypes.c_int),
        ("grid", ctypes.c_uint * 3),
        ("group", ctypes.c_uint * 3),
        ("bounds", ctypes.c_size_t * 4),
        ("fault", ctypes.c_char * 256),
    ]


def generated_source(kernel, inputs, options):
    """Without Metal, MLX builds a kernel's source only while it is exporting a function."""
    records, arrays = [], [mx.array(x) for x in inputs]
    placeholders = [mx.zeros(a.shape, a.dtype) for a in arrays]
    mx.export_function(records.append, lambda *traced: kernel(inputs=list(traced), **options), *placeholders)
    (record,) = (r for r in records if r.get("name") == "CustomKernel")
    return record["arguments"][1], arrays


def _guarded(size):
    return np.frombuffer(mmap.mmap(-1, size + 2 * GUARD), np.uint8)[GUARD : GUARD + size]


class Emulator:
    def __init__(self, most_groups=2**31 - 1):
        """With `most_groups`, only so many threadgroups of a launch run, and the bytes are scaled up from them."""
        self.most_groups = most_groups
        self.launches = Counter()  # by kernel
        self.bytes_read = Counter()  # by kernel and input: distinct bytes, summed over the threadgroups

    def __call__(self, name, input_names, output_names, source, **others):
        kernel = _metal_kernel(name, input_names, output_names, source, **others)

        def launch(inputs, **options):
            text, arrays = generated_source(kernel, inputs, options)
            outputs = dict(
                zip(output_names, zip(options["output_shapes"], options["output_dtypes"], strict=True), strict=True)
            )
            given = dict(zip(input_names, arrays, strict=True))
            return self._run(
                name.removeprefix("mlx_spec_"), text, given, outputs, options["grid"], options["threadgroup"]
            )

        return launch

    def _run(self, kernel, text, inputs, outputs, grid, group):
        library = compile_kernel(text)
        names = [name for _, name, attribute in parameters(text) if attribute == "buffer"]
        if len(names) > MAX_BUFFERS or math.prod(group) > MAX_THREADS or min(grid) < 1:
            raise Fault(
                f"{kernel}: {len(names)} buffers, threadgroups of {group} and a grid of {grid} exceed the limits"
            )
        memory, shadows, buffers = {}, [], (_Buffer * len(names))()
        for name, buffer in zip(names, buffers, strict=True):
            if name in outputs:
                memory[name] = _guarded(math.prod(outputs[name][0]) * outputs[name][1].size)
            else:
                array = inputs[name] if name in inputs else mx.array(inputs[name.removesuffix("_shape")].shape)
                memory[name] = _guarded(array.nbytes)
                memory[name][:] = np.asarray(mx.contiguous(array).flatten().view(mx.uint8))
            shadows.append(np.zeros(memory[name].size * (CELL_SIZE if name in outputs else 2), np.uint8))
            buffer.name, buffer.begin, buffer.size = name.encode(), memory[name].ctypes.data, memory[name].size
            setattr(buffer, "cells" if name in outputs else "readers", shadows[-1].ctypes.data)

        entry, bounds = ctypes.cast(library.entry, ctypes.c_void_p), (ctypes.c_size_t * 4).in_dll(library, "bounds")
        launch = _Launch(entry, buffers, len(names), self.most_groups, tuple(grid), tuple(group), bounds)
        runtime().emulator_run(ctypes.byref(launch))
        if launch.fault:
            raise Fault(f"{kernel}: {launch.fault.decode()}")
        groups = math.prod(-(-threads // size) for threads, size in zip(grid, group, strict=True))
        self.launches[kernel] += 1
        for name, buffer in zip(names, buffers, strict=True):
            self.bytes_read[kernel, name] += buffer.distinct * groups // min(groups, self.most_groups)
        return [mx.array(memory[name]).view(dtype).reshape(shape) for name, (shape, dtype) in outputs.items()]
