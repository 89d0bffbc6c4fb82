"""Gives each primitive of a GPU's graph a value, without doing the heavy arithmetic.

Integers, small arrays and their broadcasts are computed, since indices, tokens and comparisons decide what happens
next. Every other array gets random numbers.
"""

import mlx.core as mx
import numpy as np

from bench.counting.builtin_costs import MATMULS
from bench.counting.graph import Node, set_outputs
from bench.counting.kernel_runs import KernelRunner, is_float

GPU_ONLY = {"RMSNorm", "RoPE", "PartialRoPE", "ScaledDotProductAttention", "GatedDeltaUpdate", "Dequantize"}
MAX_COMPUTED_FLOATS = 4095
RANDOM_PERIOD = 1_000_003
# Scores this far apart give a drafter a clear favorite among 512 candidates, so that its trees are deep as on code.
LOWEST_RANDOM_VALUE = -2000


class Executor:
    """Evaluates one primitive at a time."""

    def __init__(self) -> None:
        self.kernels = KernelRunner()
        self._random_values: dict[mx.Dtype, mx.array] = {}
        self._random_arrays: dict[tuple[mx.Dtype, tuple[int, ...]], mx.array] = {}

    def evaluate(self, node: Node) -> None:
        """Evaluate the outputs of `node`, whose inputs must have been evaluated."""
        gives_floats = all(map(is_float, node.outputs))
        is_small = all(array.size <= MAX_COMPUTED_FLOATS for array in (*node.inputs, *node.outputs))
        is_computable = node.name != "CustomKernel" and node.name not in GPU_ONLY | MATMULS
        if node.name == "Depends":  # It has the stream of what it waits for, which may be the GPU's.
            set_outputs(node, node.inputs[: len(node.outputs)])
        elif node.name == "Broadcast" or (is_computable and (is_small or not gives_floats)):
            mx.eval(node.outputs)
        elif gives_floats:
            set_outputs(node, [self._random_like(output) for output in node.outputs])
        else:
            set_outputs(node, self.kernels.run(node).outputs)

    def _random_like(self, array: mx.array) -> mx.array:
        """Return random numbers in the shape and the type of `array`. All results of one type share their memory."""
        key = (array.dtype, array.shape)
        if key not in self._random_arrays:
            self._random_arrays[key] = self._flat_random(array.dtype, array.size).reshape(array.shape)
        return self._random_arrays[key]

    def _flat_random(self, dtype: mx.Dtype, size: int) -> mx.array:
        values = self._random_values.get(dtype)
        if values is None or values.size < size:
            period = np.random.default_rng(0).uniform(LOWEST_RANDOM_VALUE, 0, RANDOM_PERIOD)
            values = mx.tile(mx.array(period, dtype), size // RANDOM_PERIOD + 1)
            self._random_values[dtype] = values
        return values[:size]
