"""The operations of a vision tower, against NumPy in float64."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_spec.kernels import tower
from mlx_spec.kernels.cpu import tower as cpu_tower
from mlx_spec.kernels.matrix import Matrix
from tests.support.arrays import normal


def wide(x):
    return np.array(x, dtype=np.float64)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 2), (53, 70, 38), (25, 32, 4304), (3, 5, 7)])
def test_a_linear_layer(backend, rows, outputs, inputs):
    matrix = Matrix(normal(outputs, inputs) / inputs**0.5, normal(outputs))
    x = normal(rows, inputs)
    residual = normal(rows, outputs)
    layer = backend.tower_ops().linear(matrix)
    expected = wide(x) @ wide(matrix.weight).T + wide(matrix.bias)
    np.testing.assert_allclose(layer(x), expected, atol=5e-3)
    np.testing.assert_allclose(layer(x, residual=residual), expected + wide(residual), atol=5e-3)


def test_no_sum_overflows_for_parallel_rows_or_for_one_large_value(backend):
    x = mx.stack([mx.ones(4096), -mx.ones(4096), 1e6 * (mx.arange(4096) == 1), mx.zeros(4096)])
    np.testing.assert_allclose(backend.tower_ops().linear(Matrix(x))(x), wide(x) @ wide(x).T, rtol=2e-3)


def test_layer_norm_and_gelu(backend):
    ops = backend.tower_ops()
    x = 3 * normal(5, 37) + 2
    weight, bias = normal(2, 37)
    centered = wide(x) - wide(x).mean(axis=1, keepdims=True)
    expected = centered / centered.std(axis=1, keepdims=True) * wide(weight) + wide(bias)
    np.testing.assert_allclose(ops.layer_norm(weight, bias, 1e-9)(x), expected, atol=1e-5)
    gelu = wide(x) * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide(x) + 0.044715 * wide(x) ** 3))) / 2
    np.testing.assert_allclose(ops.gelu(x), gelu, atol=1e-5)
    np.testing.assert_allclose(ops.gelu(x, -x), gelu * -wide(x), atol=1e-4)


@pytest.mark.parametrize(("dim", "kv_heads"), [(64, 2), (72, 1)])
def test_attention_in_chunks(backend, dim, kv_heads, monkeypatch):
    monkeypatch.setattr(tower, "MAX_SCORES", 2 * 45 * 20)
    monkeypatch.setattr(cpu_tower, "APPENDED_ROWS", 20)
    queries, keys, values = mx.split(normal(45, 2 + 2 * kv_heads, dim), [2, 2 + kv_heads], axis=1)
    weights = np.exp(0.1 * np.einsum("qhd,khd->hqk", wide(queries), wide(keys)))
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), wide(values))
    mixed = backend.tower_ops().attend(queries, keys, values, 0.1)
    np.testing.assert_allclose(mixed, expected.reshape(45, -1), atol=2e-3)
