"""Builds the Metal sources through `mx.fast.metal_kernel`, and launches them."""

import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import mlx.core as mx

from mlx_spec.errors import first_line

Compiler = Callable[..., Any]  # as `mx.fast.metal_kernel`
Triple = tuple[int, int, int]

CONSTANT_BELOW = 8  # MLX passes a smaller input in another address space, and so compiles anew


class KernelFailed(Exception):
    """A kernel did not compile, or could not be launched."""


def read_source(name: str) -> str:
    return files("mlx_spec.metal").joinpath(name).read_text(encoding="utf-8")


def kernel_arguments(name: str, text: str) -> dict[str, Any]:
    """The arguments of `mx.fast.metal_kernel` for the text of a source file."""
    helpers, inputs, outputs, body = re.split(r"^// kernel\((.*)\) -> \((.*)\)\n", text, flags=re.MULTILINE)
    shared = ["common.metal", *re.findall(r"^// uses (\S+)$", helpers, flags=re.MULTILINE)]
    return {
        "name": f"mlx_spec_{name}",
        "input_names": inputs.split(", "),
        "output_names": outputs.split(", "),
        "header": "\n".join([*map(read_source, shared), helpers]),
        "source": body,
    }


class Library:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._kernels: dict[str, Callable[..., Any]] = {}
        self._proven: set[tuple[object, ...]] = set()

    def launch(
        self,
        name: str,
        inputs: list[Any],
        template: list[tuple[str, Any]],
        threads: Triple,
        threadgroup: Triple,
        outputs: Sequence[tuple[Sequence[int], mx.Dtype]],
    ) -> list[mx.array]:
        """Each new specialisation is evaluated at once, since that is when MLX compiles it and may fail."""
        if name not in self._kernels:
            self._kernels[name] = self._compiler(**kernel_arguments(name, read_source(f"{name}.metal")))
        shapes, dtypes = zip(*outputs, strict=True)
        options = {"template": template, "grid": threads, "threadgroup": threadgroup}
        kinds = [(x.dtype, x.size < CONSTANT_BELOW) for x in inputs if isinstance(x, mx.array)]
        specialisation = (name, threadgroup, *template, *kinds)
        if specialisation in self._proven:
            return self._kernels[name](inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, **options)
        mx.eval(inputs)
        try:
            results = self._kernels[name](inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, **options)
            mx.eval(results)
        except (RuntimeError, ValueError) as error:
            detail = next((line for line in str(error).splitlines() if "error:" in line), first_line(error))
            raise KernelFailed(f"{name}.metal: {detail.strip()[:200]}") from error
        self._proven.add(specialisation)
        return results
