"""`mx.compile` for the reference implementations, on a GPU only."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import mlx.core as mx

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def should_compile() -> bool:
    """Return whether MLX runs on a GPU. On a CPU, it would start a C++ compiler for each fused kernel."""
    return mx.default_device().type == mx.gpu


def compiled(shapeless: bool = False) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator that compiles a pure function of arrays, wherever `should_compile` says so.

    MLX then builds the function's graph without Python, and fuses its elementwise operations into one dispatch. It
    traces the function again for each new set of shapes and of constant arguments, and keeps every trace. So neither
    may depend on the length of the context.

    Args:
        shapeless: Whether one trace serves all shapes. The function must then not use the sizes of its inputs.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        compiled_function = mx.compile(function, shapeless=shapeless)

        @wraps(function)
        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            chosen = compiled_function if should_compile() else function
            return chosen(*arguments, **keywords)

        return call

    return decorate
