"""Builds the CPU backend's C++ kernels on Linux.

Every extension is optional. Without a compiler the install still succeeds, and the reference implementations run.
"""

import copy
import importlib.util
import platform
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("mlx_spec/kernels/cpu")
# Contraction is off because the compiler would fuse a multiply and an add in some loops and not in others. A row's
# result would then depend, in its last bits, on which loop computed it.
FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"]
X86_FLAGS = {
    "avx2": ["-DISA_AVX2", "-mavx2", "-mfma"],
    "avx512bw": ["-DISA_AVX512", "-DWITHOUT_VNNI", "-mavx512f", "-mavx512bw", "-mavx512vl", "-mfma"],
    "avx512": ["-DISA_AVX512", "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512vnni", "-mfma"],
}


class ParallelBuild(build_ext):
    """Builds the extensions in parallel. Several share a source file, so each gets its own folder for object files."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, extension: Extension) -> None:
        builder = copy.copy(self)
        builder.build_temp = str(Path(self.build_temp) / extension.name)
        build_ext.build_extension(builder, extension)


def extension(name: str, sources: list[Path], flags: list[str], **options: list[str]) -> Extension:
    return Extension(
        f"mlx_spec.kernels.cpu.{name}",
        [str(source) for source in sources],
        depends=[str(header) for header in sorted(SOURCES.glob("*.h"))],
        extra_compile_args=FLAGS + flags,
        language="c++",
        optional=True,
        **options,
    )


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"Building mlx-spec on Linux needs {name}: see [build-system] in pyproject.toml.")
    return Path(next(iter(spec.submodule_search_locations)))


def cpu_extensions() -> list[Extension]:
    mlx = package_folder("mlx")
    nanobind = package_folder("nanobind")
    binding = extension(
        "_binding",
        [SOURCES / "binding.cpp"],
        ["-O2", "-DNB_DOMAIN=mlx"],
        include_dirs=[
            str(folder)
            for folder in (mlx / "include", nanobind / "include", nanobind / "src", nanobind / "ext/robin_map/include")
        ],
        library_dirs=[str(mlx / "lib")],
        libraries=["mlx"],
    )
    variants = {"portable": [], **(X86_FLAGS if platform.machine() == "x86_64" else {})}
    kernels = [extension(f"_{isa}", [SOURCES / "kernels.cpp"], flags) for isa, flags in variants.items()]
    return [binding, extension("_blas", [SOURCES / "blas.cpp"], []), *kernels]


setup(
    # pyproject.toml maps the folders `metal/` and `models/` into the package.
    packages=[*find_packages(include=["mlx_spec", "mlx_spec.*"]), "mlx_spec.metal", "mlx_spec.models"],
    ext_modules=cpu_extensions() if sys.platform == "linux" else [],
    cmdclass={"build_ext": ParallelBuild},
)
