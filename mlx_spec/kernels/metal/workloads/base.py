"""What all workloads share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.matrix import WORD_BITS, Matrix

# It is given a number of repeats, builds the graph anew, and returns the lazy output of each call in it.
Workload = Callable[[int], list[mx.array]]
LayerFunction = Callable[[mx.array], mx.array]

# A workload's tree is the first nodes of this one. Three nodes already have a branch.
TREE_PARENTS = [-1, 0, 0, 1, 3, 4, 5, 4, 3, 8, 1, 10, 11, 2, 13, 0, *range(6, 54)]
ACCEPTED_PATH = (0, 1, 10, 11)  # through that tree
NORM_EPS = 1e-6


@dataclass(frozen=True)
class WorkloadLimits:
    """Bounds on the time and the memory that a workload takes."""

    layers: int = 4  # calls in a row
    weight_bytes: int = 2**27  # A race rotates through so many bytes of a model's weights, which no chip's cache holds.
    context: int = 8192
    vocabulary: int = 2**18


RACE_LIMITS = WorkloadLimits()
CHECK_LIMITS = WorkloadLimits(layers=1)  # A check's other sizes are in its case.


def normal(*shape: int, seed: int = 0) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed))


def after(earlier: mx.array, x: mx.array) -> mx.array:
    """Return a copy of `x` that waits for `earlier`. `mx.depends` would not keep a GPU from overlapping their work."""
    return mx.where(True, x, earlier.flatten()[:1].astype(x.dtype))


def one_after_another(layers: Sequence[LayerFunction], x: mx.array) -> Workload:
    """Return a workload that calls every layer on `x`, each only after the layer before it has finished."""
    mx.eval(x)

    def run(repeats: int) -> list[mx.array]:
        outputs: list[mx.array] = []
        for layer in list(layers) * repeats:
            outputs.append(layer(after(outputs[-1], x) if outputs else x))
        return outputs

    return run


def random_matrix(outputs: int, inputs: int, bits: int, group_size: int, seed: int = 0) -> Matrix:
    """Return a random matrix, centered on zero and scaled so that its outputs are about 1. With 0 bits it is dense."""
    if bits == 0:
        return Matrix(normal(outputs, inputs, seed=seed) / inputs**0.5)
    # MLX makes its random integers from floats, which takes several times the memory.
    words = np.random.default_rng(seed).integers(2**WORD_BITS, size=(outputs, inputs * bits // WORD_BITS), dtype="u4")
    scales = (1 + 0.1 * normal(outputs, inputs // group_size, seed=seed)) * 3.2 / 2**bits / inputs**0.5
    centers = (2**bits - 1) / 2 + 0.5 * normal(*scales.shape, seed=seed + 1)
    return Matrix(mx.array(words), None, scales, -scales * centers, bits, group_size)
