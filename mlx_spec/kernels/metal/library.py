"""Builds the Metal sources through `mx.fast.metal_kernel`, and launches them."""

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import mlx.core as mx

from mlx_spec.errors import first_line

Compiler = Callable[..., Any]  # as `mx.fast.metal_kernel`
GridSize = tuple[int, int, int]

CONSTANT_BELOW = 8  # MLX passes a smaller input in another address space, and so compiles anew
# MLX's messages for a kernel that this GPU or this compiler will refuse every time.
LASTING_ERROR = re.compile(
    r"Unable to build metal library.*error:|Unable to load (function|kernel)|Thread group size", re.DOTALL
)
# The compiler is a system service, which reports its own crashes with those same messages.
COMPILER_CRASH = re.compile(r"XPC_ERROR|internal error|interrupted connection")


class KernelFailed(Exception):
    """A kernel did not compile, or could not be launched."""

    def __init__(self, source: str, error: Exception) -> None:
        text = str(error)
        detail = next((line for line in text.splitlines() if "error:" in line), first_line(error))
        super().__init__(f"{source}: {detail.strip()[:200]}")
        # Anything else, such as a lack of memory, may pass.
        self.is_lasting = bool(LASTING_ERROR.search(text)) and not COMPILER_CRASH.search(text)


def read_source(name: str) -> str:
    return files("mlx_spec.metal").joinpath(name).read_text(encoding="utf-8")


def sources_digest() -> str:
    """Return a hash of the Metal sources, and of the Python code that launches and races them."""
    digest = hashlib.sha256()
    for package, suffix in (("mlx_spec.metal", ".metal"), ("mlx_spec.kernels.metal", ".py")):
        for file in sorted(files(package).iterdir(), key=lambda file: file.name):
            if file.name.endswith(suffix):
                digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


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


class MetalLibrary:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._kernels: dict[str, Callable[..., Any]] = {}
        self._proven: dict[tuple[object, ...], int] = {}  # the largest threadgroup that each specialisation has run
        self._refused: dict[tuple[object, ...], Exception] = {}  # so that a hopeless source is compiled only once
        self.launches = 0
        self.compilations = 0
        self.trials = 0
        self.is_stalled = False  # if so, no kernel is launched again in this process
        self.is_warming_up = False  # if so, nothing is evaluated but a specialisation's first launch

    def launch(
        self,
        name: str,
        inputs: list[Any],
        template: list[tuple[str, Any]],
        threads: GridSize,
        threadgroup: GridSize,
        outputs: Sequence[tuple[Sequence[int], mx.Dtype]],
    ) -> list[mx.array]:
        """Each new specialisation is evaluated at once, since that is when MLX compiles it and may fail."""
        if name not in self._kernels:
            self._kernels[name] = self._compiler(**kernel_arguments(name, read_source(f"{name}.metal")))
        shapes, dtypes = zip(*outputs, strict=True)
        options = {"template": template, "grid": threads, "threadgroup": threadgroup}
        kinds = [(x.dtype, x.size < CONSTANT_BELOW) for x in inputs if isinstance(x, mx.array)]
        specialisation = (name, *template, *kinds)
        group_size = math.prod(threadgroup)
        self.launches += 1
        if group_size <= self._proven.get(specialisation, 0):
            return self._kernels[name](inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, **options)
        if (refusal := self._refused.get((specialisation, group_size))) is not None:
            raise KernelFailed(f"{name}.metal", refusal)
        self.compilations += 1
        mx.eval(inputs)
        try:
            results = self._kernels[name](inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, **options)
            mx.eval(results)
        except (RuntimeError, ValueError) as error:
            failure = KernelFailed(f"{name}.metal", error)
            if failure.is_lasting:
                # The error itself is not kept, because its traceback holds arrays.
                self._refused[specialisation, group_size] = RuntimeError(str(error))
            raise failure from error
        self._proven[specialisation] = group_size
        return results
