"""What all workloads share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_spec.kernels.matrix import Matrix, pack_zero_points

Workload = Callable[[], list[mx.array]]  # builds the lazy outputs anew at each call
LayerFunction = Callable[[mx.array], mx.array]

# A workload's tree is the first nodes of this one. Three nodes already have a branch.
TREE_PARENTS = [-1, 0, 0, 1, 3, 4, 5, 4, 3, 8, 1, 10, 11, 2, 13, 0, *range(6, 54)]
ACCEPTED_PATH = (0, 1, 10, 11)  # through that tree
NORM_EPS = 1e-6


@dataclass(frozen=True)
class WorkloadLimits:
    """Bounds on the time and the memory that a workload takes."""

    layers: int = 4  # calls in a row
    # A larger matrix is cut to fewer outputs. Beyond this size a matmul's time simply grows in proportion.
    matrix_weights: int = 2**27
    context: int = 8192
    vocabulary: int = 2**18


DEFAULT_LIMITS = WorkloadLimits()


def normal(*shape: int, seed: int = 0) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed))


def one_after_another(layers: Sequence[LayerFunction], x: mx.array) -> Workload:
    """Return a workload that calls every layer on `x`, each only after the layer before it has finished."""
    mx.eval(x)

    def run() -> list[mx.array]:
        outputs = [layers[0](x)]
        for layer in layers[1:]:
            # Adding this zero changes no value, but makes the input depend on the previous output.
            zero = (0 * outputs[-1].flatten()[0]).astype(x.dtype)
            outputs.append(layer(x + zero))
        return outputs

    return run


def random_matrix(
    outputs: int, inputs: int, group_size: int, seed: int, bits: int = 4, zero_points: bool = False
) -> Matrix:
    """Return a random matrix, centered on zero and scaled so that its outputs are about 1. With 0 bits it is dense."""
    if bits == 0:
        return Matrix(normal(outputs, inputs, seed=seed) / inputs**0.5)
    key = mx.random.key(seed)
    words = mx.random.randint(0, 2**16, (outputs, inputs * bits // 16), mx.uint16, key=key).view(mx.uint32)
    scales = (1 + 0.1 * normal(outputs, inputs // group_size, seed=seed)) * 3.2 / 2**bits / inputs**0.5
    middle = 2 ** (bits - 1)
    centers = mx.random.randint(middle - 1, middle + 1, scales.shape, mx.uint8, key=key)
    packed = pack_zero_points(centers, bits) if zero_points else None
    return Matrix(words, None, scales, -scales * centers, bits, group_size, zero_points=packed)
