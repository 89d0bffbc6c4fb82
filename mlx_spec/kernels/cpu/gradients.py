"""Launchers for gradients.h."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import mlx.core as mx

from mlx_spec.kernels.cpu.library import CpuLibrary
from mlx_spec.kernels.gradients import Job, Result, TrainingOps

WORKERS = 2


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(WORKERS)


def _differentiable(forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    function = mx.custom_function(forward)
    function.vjp(backward)
    return function


class CpuTrainingOps(TrainingOps):
    def __init__(self, library: CpuLibrary) -> None:
        self._library = library

    def _launch(self, name: str, numbers: Sequence[float], inputs: Sequence[mx.array], *like: mx.array) -> Any:
        outputs = self._library[name](list(inputs), [(array.shape, mx.float32) for array in like], numbers, 0)
        return outputs[0] if len(like) == 1 else tuple(outputs)

    def softmax(self, x: mx.array, bias: mx.array) -> mx.array:
        size = x.shape[-1]
        numbers = (x.size // size, size, bias.size // size)
        return _differentiable(
            lambda x: self._launch("softmax", numbers, [x, bias], x),
            lambda _, dy, y: self._launch("softmax_gradient", numbers, [y, dy], y),
        )(x)

    def swiglu(self, gate: mx.array, up: mx.array) -> mx.array:
        return _differentiable(
            lambda *inputs: self._launch("swiglu", [gate.size], inputs, gate),
            lambda inputs, dy, _: self._launch("swiglu_gradient", [gate.size], [*inputs, dy], *inputs),
        )(gate, up)

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        numbers = (x.size // weight.size, weight.size, eps, False)
        return _differentiable(
            lambda *inputs: self._launch("norm", numbers, inputs, x),
            lambda inputs, dy, _: self._launch("norm_gradient", numbers, [*inputs, dy], *inputs),
        )(x, weight)

    def cross_entropy(self, logits: mx.array, labels: mx.array, weights: mx.array) -> mx.array:
        inputs = [mx.stop_gradient(logits), labels, weights]
        losses, gradient = self._launch("cross_entropy", (*logits.shape, labels.shape[1]), inputs, labels[:, 0], logits)
        return _differentiable(
            lambda _: losses, lambda _, dy, __: self._launch("scale_rows", gradient.shape, [gradient, dy], gradient)
        )(logits)

    def evaluate_each(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        # Outside its matmuls a CPU stream uses one core, and each thread has a stream of its own.
        evaluate = super().evaluate_each
        return list(_workers().map(lambda job: evaluate(function, [job])[0], jobs))
