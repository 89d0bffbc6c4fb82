"""The builds of the C++ kernels. setup.py reads this file too, so it must not import the package."""

from typing import NamedTuple

# Contraction is off because the compiler would fuse a multiply and an add in some loops and not in others. A row's
# result would then depend, in its last bits, on which loop computed it.
COMMON_FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"]
AVX512_FLAGS = ["-DISA_AVX512", "-mavx512f", "-mavx512bw", "-mavx512vl", "-mfma"]


class Build(NamedTuple):
    """The kernels for one instruction set."""

    machine: str | None  # what `platform.machine()` returns where it is compiled, or None for everywhere
    flags: list[str]


# The slowest come first. `can_run` in kernels.cpp knows these names.
BUILDS = {
    "portable": Build(None, []),
    # On Arm, GCC would move a loop's loads to its top before it assigns registers, and then run out of them.
    "neon": Build("aarch64", ["-DISA_NEON", "-march=armv8.2-a+dotprod", "-fno-schedule-insns"]),
    "avx2": Build("x86_64", ["-DISA_AVX2", "-mavx2", "-mfma", "-mf16c"]),
    "avx512bw": Build("x86_64", [*AVX512_FLAGS, "-DWITHOUT_VNNI"]),
    "avx512": Build("x86_64", [*AVX512_FLAGS, "-mavx512vnni"]),
}
