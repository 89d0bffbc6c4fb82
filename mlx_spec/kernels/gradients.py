"""The differentiable steps of training that a back end may run faster, as plain-MLX twins."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import mlx.core as mx

from mlx_spec.kernels.linear import swiglu
from mlx_spec.kernels.sampling import log_softmax

Job = TypeVar("Job")
Result = TypeVar("Result")


class TrainingOps:
    def softmax(self, x: mx.array, bias: mx.array) -> mx.array:
        """Of `x + bias`, where the rows of the constant `bias` repeat to cover those of `x`."""
        return mx.softmax(x.reshape(-1, *bias.shape) + bias, axis=-1).reshape(x.shape)

    def swiglu(self, gate: mx.array, up: mx.array) -> mx.array:
        return swiglu(gate, up)

    def rms_norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def cross_entropy(self, logits: mx.array, labels: mx.array, weights: mx.array) -> mx.array:
        """Of each row, which has a few `labels` with `weights`."""
        return -(mx.take_along_axis(log_softmax(logits), labels, axis=-1) * weights).sum(axis=-1)

    def evaluate_each(self, function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        """`function` may read only arrays that are already evaluated, as it may run on another thread."""
        results = [function(job) for job in jobs]
        mx.eval(results)
        return results
