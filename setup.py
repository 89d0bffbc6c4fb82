"""Builds the CPU backend's C++ kernels on Linux.

Every extension is optional. Without a compiler the install still succeeds, and the reference implementations run.
"""

import sys

# pip runs this file before it looks at `requires-python`, and the rest of it fails on an old Python with a traceback.
if sys.version_info < (3, 11):  # noqa: UP036
    version = sys.version.split()[0]
    sys.exit(f"mlx-spec needs Python 3.11 or later, and this is {version}. The README's first command fetches one.")

import copy
import importlib.util
import platform
import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("mlx_spec/kernels/cpu")
SETTINGS = runpy.run_path(str(SOURCES / "builds.py"))  # The package cannot be imported before it is built.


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
        extra_compile_args=SETTINGS["COMMON_FLAGS"] + flags,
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
    kernels = []
    for name, build in SETTINGS["BUILDS"].items():
        if build.machine in (None, platform.machine()):
            kernels.append(extension(f"_{name}", [SOURCES / "kernels.cpp"], build.flags))
    return [binding, extension("_blas", [SOURCES / "blas.cpp"], []), *kernels]


setup(
    # pyproject.toml maps the folders `metal/` and `models/` into the package.
    packages=[*find_packages(include=["mlx_spec", "mlx_spec.*"]), "mlx_spec.metal", "mlx_spec.models"],
    ext_modules=cpu_extensions() if sys.platform == "linux" else [],
    cmdclass={"build_ext": ParallelBuild},
)
