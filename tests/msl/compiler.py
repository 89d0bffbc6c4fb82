"""Compiles the source that MLX generates for a kernel: once to refuse what Metal would, and once to run it."""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = [
    *("-x", "c++", "-std=c++20", "-nostdinc", "-fPIC", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing"),
    *("-mf16c", "-ffp-contract=off", "-fexcess-precision=16", "-Xclang", "-cl-single-precision-constant"),
    *("-flax-vector-conversions=none", "-Werror=vla", "-Wno-unknown-attributes", "-fno-color-diagnostics"),
]
ASAN_OPTIONS = ["instrumentation-with-call-threshold=0", "stack=0", "globals=0", "opt=0", "kernel-mem-intrinsic-prefix"]
# The sanitizers call a hook in runtime.cpp at each memory access.
HOOKS = [
    "-fsanitize=kernel-address,array-bounds,alignment,shift-exponent",
    *(flag for option in ASAN_OPTIONS for flag in ("-mllvm", f"-asan-{option}")),
]
# Metal's thread attributes, in terms of the array that runtime.cpp passes to each thread.
ATTRIBUTES = {
    "thread_position_in_grid": "uint3{a[0], a[1], a[2]}",
    "thread_position_in_threadgroup": "uint3{a[3], a[4], a[5]}",
    "threadgroup_position_in_grid": "uint3{a[6], a[7], a[8]}",
    "thread_index_in_threadgroup": "a[9]",
    "thread_index_in_simdgroup": "a[10]",
    "simdgroup_index_in_threadgroup": "a[11]",
}
SPACES = ("device", "constant", "threadgroup")
TYPE = r"(?:T|W|OPERAND|float\d?|half\d?|bfloat|u?int\d?|u?short\d?|u?char\d?|bool|vec<[^>]*>)"

# What clang accepts and Metal refuses, as patterns in the text and in the syntax tree.
TEXT_FAULTS = {
    "a pointer or reference with no address space": rf"(?:^|[(;,{{<])\s*(?:const\s+)?{TYPE}\s*[*&]",
    "double": r"\bdouble\b",
}
TREE_FAULTS = {
    "an implicit conversion to bfloat": r"ImplicitCastExpr.*'__bf16' <FloatingCast>$",
    "a cast that changes address space": r"<AddressSpaceConversion>",
    "a vector cast that C++ takes as a bit cast": r"CastExpr.*ext_vector_type\(\d+\)\)\)'.*<BitCast>",
    "a lambda": r"LambdaExpr",
}


class CompileError(RuntimeError):
    """Imitates the error of MLX on a Mac, which is a RuntimeError that starts with the same words."""

    def __init__(self, messages):
        super().__init__(f"[metal::Device] Unable to build metal library from source\n{messages}")


@cache
def _build_folder():
    return tempfile.TemporaryDirectory(prefix="msl-")


def _zig(*arguments, source=None):
    zig = Path(find_spec("ziglang").origin).with_name("zig")
    result = subprocess.run([zig, *map(str, arguments)], input=source, capture_output=True, text=True)
    if result.returncode:
        raise CompileError(result.stderr)
    return result.stdout


def clang(source, *flags):
    """Run the compiler on `source`, and return what it prints."""
    return _zig("clang", *FLAGS, "-I", HERE / "include", *flags, "-", source=source)


def build(source, *flags, mode=ctypes.RTLD_LOCAL):
    """Compile `source` into a shared library, and load that."""
    path = Path(_build_folder().name) / hashlib.sha1(source.encode()).hexdigest()
    clang(source, *flags, "-c", "-o", f"{path}.o")
    _zig("ld.lld", "-shared", "-Bsymbolic", f"{path}.o", "-o", f"{path}.so")
    return ctypes.CDLL(f"{path}.so", mode)


@cache
def runtime():
    """Build and load runtime.cpp. Its symbols are global, so that the compiled kernels find their hooks."""
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    return build((HERE / "runtime.cpp").read_text(), "-O2", mode=ctypes.RTLD_GLOBAL)


def parameters(source):
    """Return `(declared type, name, attribute)` for each parameter of the kernel."""
    signature = re.search(r"\[\[kernel\]\] void \w+\((.*?)\) \{\n", source, re.DOTALL)[1]
    return re.findall(r"\s*(.+?) (\w+) \[\[(\w+)", signature)


def _call_arguments(source):
    """Return the C++ expression that the entry point passes for each parameter of the kernel."""
    arguments = []
    for index, (declared_type, _, attribute) in enumerate(parameters(source)):
        if attribute != "buffer":
            arguments.append(ATTRIBUTES[attribute])
        elif declared_type.endswith("&"):
            arguments.append(f"*({declared_type[:-1]}*)buffers[{index}].begin")
        else:
            arguments.append(f"({declared_type})buffers[{index}].begin")
    return arguments


def _as_cpp(source, space_definitions, threadgroup_attribute):
    """Return the kernel as C++, with a function `entry` that calls it and so instantiates its template.

    `space_definitions` has what each of `SPACES` expands to. Each threadgroup variable becomes a static one, with
    `threadgroup_attribute`.
    """
    instance = re.search(r"^template \[\[host_name.*decltype\((.*)\) \1;$", source, re.MULTILINE)
    if instance:
        name = instance[1]
        kernel = source[: instance.start()]
    else:
        name = re.search(r"\[\[kernel\]\] void (\w+)", source)[1]
        kernel = source
    static_variable = rf"\1static {threadgroup_attribute} threadgroup "
    kernel = re.sub(r"^(\s*)threadgroup (?=\w+ \w+[\[;])", static_variable, kernel, flags=re.MULTILINE)
    defines = "".join(f"#define {space} {value}\n" for space, value in zip(SPACES, space_definitions, strict=True))
    return f"""{defines}#define thread
#include "metal_stand_in.h"
{kernel.replace("[[kernel]]", "__attribute__((noinline))")}
struct Buffer {{ size_t name, begin, rest[4]; }};
extern "C" UNCHECKED void entry(Buffer* buffers, const uint* a) {{ {name}({", ".join(_call_arguments(source))}); }}
"""


def _refuse_as_metal_would(source):
    """Raise a CompileError if the source has something that C++ allows and Metal does not."""
    text = re.sub(r"//.*", "", source)
    faults = [name for name, pattern in TEXT_FAULTS.items() if re.search(pattern, text, re.MULTILINE)]
    distinct_spaces = [f"__attribute__((address_space({n})))" for n in (1, 2, 3)]
    cpp = _as_cpp(source, distinct_spaces, threadgroup_attribute="")
    tree = clang(cpp, "-fsyntax-only", "-Xclang", "-ast-dump")
    tree = tree[tree.index("UsingDirectiveDecl") :]  # skip metal_stand_in.h, which ends with a using directive
    faults += [name for name, pattern in TREE_FAULTS.items() if re.search(pattern, tree, re.MULTILINE)]
    if faults:
        raise CompileError(f"error: Metal refuses {faults[0]}")


def as_runnable_cpp(source):
    """Return the kernel as the C++ of a library that the runtime can run.

    It exports `entry`, which runs one thread, and `bounds`, which holds the start and the end of its threadgroup memory
    and of its whole image.
    """
    extras = """
extern "C" __attribute__((weak)) char __start_shared[], __stop_shared[];
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];
extern "C" { void* bounds[] = {__start_shared, __stop_shared, __ehdr_start, _end}; }
// A half is returned in the same register as a bfloat, whose handling could call this very function.
extern "C" UNCHECKED half __truncsfbf2(float x) {
  uint bits = as_type<uint>(x);
  return as_type<half>(ushort(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
"""
    return _as_cpp(source, ["", "", ""], threadgroup_attribute='__attribute__((section("shared"), used))') + extras


@cache
def compile_kernel(source):
    """Return the kernel as a shared library that reports each memory access to the runtime."""
    runtime()
    _refuse_as_metal_would(source)
    # Unrolling changes no result, and would make the hooks take seconds to compile.
    return build(as_runnable_cpp(source.replace('_Pragma("clang loop unroll(full)")', "")), "-O1", *HOOKS)
