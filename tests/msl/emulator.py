"""A stand-in for `mx.fast.metal_kernel` that runs a kernel's real source on the CPU, and checks every access."""

import ctypes
import math
import mmap
from collections import Counter

import mlx.core as mx
import numpy as np

from tests.msl.compiler import compile_kernel, parameters, runtime

GUARD = 1 << 20  # untouched bytes on both sides of a buffer, so that an overrun never lands in another
CELL_SIZE = 16  # of a `Cell` in runtime.cpp
MAX_BUFFERS = 31  # Metal's limit
MAX_THREADS = 256  # beyond this, older chips may refuse a kernel that uses many registers

_metal_kernel = mx.fast.metal_kernel


class Fault(AssertionError):
    """A bug in a kernel. A GPU would not report it, so this is not a type of error that mlx-spec catches."""


# These two structures mirror those in runtime.cpp.
class _Buffer(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("begin", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("cells", ctypes.c_size_t),
        ("readers", ctypes.c_size_t),
        ("distinct", ctypes.c_size_t),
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
        ("operations", ctypes.c_size_t),
        ("tensor_products", ctypes.c_size_t),
    ]


def generated_source(kernel, arrays, options):
    """Return the source that MLX generates for a launch. Without Metal, it does so only while exporting a function."""
    records = []
    placeholders = [mx.zeros(array.shape, array.dtype) for array in arrays]
    mx.export_function(records.append, lambda *traced: kernel(inputs=list(traced), **options), *placeholders)
    (record,) = (record for record in records if record.get("name") == "CustomKernel")
    return record["arguments"][1]


def _guarded(size):
    """Return `size` bytes of memory with a guard zone on both sides."""
    return np.frombuffer(mmap.mmap(-1, size + 2 * GUARD), np.uint8)[GUARD : GUARD + size]


def _allocate(name, inputs, outputs):
    """Return the memory of one of a kernel's buffers. That of an input is filled in."""
    if name in outputs:
        shape, dtype = outputs[name]
        return _guarded(math.prod(shape) * dtype.size)
    # MLX adds a buffer `x_shape` if the source uses the shape of an input `x`.
    array = inputs[name] if name in inputs else mx.array(inputs[name.removesuffix("_shape")].shape)
    memory = _guarded(array.nbytes)
    memory[:] = np.asarray(mx.contiguous(array).flatten().view(mx.uint8))
    return memory


class Emulator:
    """Is called like `mx.fast.metal_kernel`, and counts the launches and the bytes that they read.

    With `most_groups`, only that many threadgroups of a launch run, and the counts are extrapolated from them.
    `compile_counting` makes a build that reports its operations, in place of the one that reports its accesses.
    """

    def __init__(self, most_groups=2**31 - 1, compile_counting=None):
        self.most_groups = most_groups
        self.compile_counting = compile_counting
        self.operations = 0
        self.tensor_products = 0
        self.launches = Counter()  # by kernel
        self.bytes_read = Counter()  # by kernel and input: distinct bytes, summed over the threadgroups

    def __call__(self, name, input_names, output_names, source, **others):
        kernel = _metal_kernel(name, input_names, output_names, source, **others)

        def launch(inputs, **options):
            arrays = [mx.array(x) for x in inputs]
            output_types = zip(options["output_shapes"], options["output_dtypes"], strict=True)
            return self._run(
                name.removeprefix("mlx_spec_"),
                generated_source(kernel, arrays, options),
                dict(zip(input_names, arrays, strict=True)),
                dict(zip(output_names, output_types, strict=True)),
                options["grid"],
                options["threadgroup"],
            )

        return launch

    def _run(self, kernel, text, inputs, outputs, grid, group):
        """Run one launch. `inputs` maps names to arrays, and `outputs` maps names to a shape and a dtype."""
        library = (self.compile_counting or compile_kernel)(text)
        names = [name for _, name, attribute in parameters(text) if attribute == "buffer"]
        if len(names) > MAX_BUFFERS or math.prod(group) > MAX_THREADS or min(grid) < 1:
            raise Fault(
                f"{kernel}: {len(names)} buffers, threadgroups of {group} and a grid of {grid} exceed the limits"
            )
        memory = {name: _allocate(name, inputs, outputs) for name in names}
        shadows = {}  # where the runtime records the accesses to each byte; they must stay alive while it runs
        buffers = (_Buffer * len(names))()
        for name, buffer in zip(names, buffers, strict=True):
            buffer.name = name.encode()
            buffer.begin = memory[name].ctypes.data
            buffer.size = memory[name].size
            if self.compile_counting:
                continue
            if name in outputs:
                shadows[name] = np.zeros(buffer.size * CELL_SIZE, np.uint8)
                buffer.cells = shadows[name].ctypes.data
            else:
                shadows[name] = np.zeros(buffer.size, np.uint16)
                buffer.readers = shadows[name].ctypes.data

        entry = ctypes.cast(library.entry, ctypes.c_void_p)
        bounds = (ctypes.c_size_t * 4).in_dll(library, "bounds")
        launch = _Launch(entry, buffers, len(names), self.most_groups, tuple(grid), tuple(group), bounds)
        runtime().emulator_run(ctypes.byref(launch))
        if launch.fault:
            raise Fault(f"{kernel}: {launch.fault.decode()}")

        groups = math.prod(math.ceil(threads / size) for threads, size in zip(grid, group, strict=True))
        groups_run = min(groups, self.most_groups)
        self.launches[kernel] += 1
        self.operations += launch.operations * groups // groups_run
        self.tensor_products += launch.tensor_products * groups // groups_run
        for name, buffer in zip(names, buffers, strict=True):
            self.bytes_read[kernel, name] += buffer.distinct * groups // groups_run
        return [mx.array(memory[name]).view(dtype).reshape(shape) for name, (shape, dtype) in outputs.items()]
