"""Seeded random arrays and matrices."""

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.matrix import Matrix


def normal(*shape, seed=0):
    """Return standard normal values in float32. Arrays of different shapes get different values."""
    return mx.array(np.random.default_rng([seed, *shape]).standard_normal(shape), mx.float32)


def matrix(outputs, inputs, bits=4, group=64, dtype=mx.bfloat16, seed=0, experts=()):
    """Return a matrix, quantized unless `bits` is 0. With `experts=(n,)` it is a stack of `n`, and has no bias."""
    weight = (normal(*experts, outputs, inputs, seed=seed) / inputs**0.5).astype(dtype)
    bias = None if experts else normal(outputs, seed=seed).astype(dtype)
    if not bits:
        return Matrix(weight, bias)
    weight, scales, biases = mx.quantize(weight, group, bits)
    return Matrix(weight, bias, scales, biases, bits, group)
