"""Launches the kernels of a vision tower in tower.h, and uses the attention kernel without a mask."""

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.cpu.attention import CHANNELS_AT_A_TIME, CpuAttention
from mlx_spec.kernels.cpu.library import READS_INPUTS_ONLY, CpuLibrary
from mlx_spec.kernels.cpu.linear import TILE
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.tower import Layer, TowerLinear, TowerOps

APPENDED_ROWS = 512  # Keys and values enter the cache in chunks, because a layout's mask is square.


class CpuTowerOps(TowerOps):
    """`TowerOps` on the CPU kernels. A matmul is in int16 where that is faster, unless `precise`, and else in BLAS."""

    def __init__(self, library: CpuLibrary, precise: bool) -> None:
        super().__init__(mx.float32)
        self._library = library
        self._precise = precise

    def linear(self, matrix: Matrix) -> TowerLinear:
        if self._precise or "linear_int16" not in self._library or matrix.shape[1] % 2:
            return super().linear(matrix)
        return Int16Linear(self._library, matrix)

    def layer_norm(self, weight: mx.array, bias: mx.array, eps: float) -> Layer:
        constants = [weight.astype(mx.float32), bias.astype(mx.float32)]
        mx.eval(constants)
        kernel = self._library["layer_norm"]
        return lambda x: kernel([x, *constants], [(x.shape, mx.float32)], (*x.shape, eps), READS_INPUTS_ONLY)[0]

    def rms_norm(self, weight: mx.array, eps: float) -> Layer:
        weight = weight.astype(mx.float32)
        mx.eval(weight)

        def norm(x: mx.array) -> mx.array:
            numbers = (x.size // weight.size, weight.size, eps, False)
            return self._library["norm"]([x, weight], [(x.shape, mx.float32)], numbers, READS_INPUTS_ONLY)[0]

        return norm

    def gelu(self, x: mx.array, up: mx.array | None = None) -> mx.array:
        inputs = [x] if up is None else [x, up]
        return self._library["gelu"](inputs, [(x.shape, mx.float32)], (*x.shape, up is not None), READS_INPUTS_ONLY)[0]

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float) -> mx.array:
        rows, heads, dim = queries.shape
        keys_and_values = mx.concatenate([keys, values], axis=1)
        if padding := -dim % CHANNELS_AT_A_TIME:
            queries, keys_and_values = (mx.pad(x, [(0, 0), (0, 0), (0, padding)]) for x in (queries, keys_and_values))
        shape = (heads, keys.shape[1], dim + padding, scale)
        writer = CpuAttention(self._library, AttentionSpec(*shape), self._precise)
        cache = writer.make_cache()
        cache.reserve(rows)
        for start in range(0, rows, APPENDED_ROWS):
            chunk = keys_and_values[start : start + APPENDED_ROWS].flatten(1)
            writer.append(chunk, cache, TreeLayout.block(start, len(chunk)))
        reader = CpuAttention(self._library, AttentionSpec(*shape, shares_cache=True), self._precise)
        mixed = reader(queries.flatten(1), [cache], [TreeLayout.at_newest(rows, rows)])
        return mixed.reshape(rows, heads, -1)[:, :, :dim].flatten(1)


class Int16Linear:
    """A dense layer whose weights and activations are rounded to int16, which keeps more digits than bfloat16 does."""

    def __init__(self, library: CpuLibrary, matrix: Matrix) -> None:
        self._kernel = library["linear_int16"]
        self._outputs, self._inputs = matrix.shape
        matrix = matrix.astype(mx.float32)
        if self._outputs % TILE:
            matrix = matrix.with_outputs(self._outputs + -self._outputs % TILE)
        outputs, inputs = matrix.shape
        results = [((outputs * inputs // 2,), mx.uint32), ((outputs,), mx.float32)]
        self._constants = library["pack_int16"]([matrix.weight], results, matrix.shape, READS_INPUTS_ONLY)
        self._constants.append(mx.zeros(outputs) if matrix.bias is None else matrix.bias)
        mx.eval(self._constants)

    def __call__(self, x: mx.array, *, residual: mx.array | None = None) -> mx.array:
        shape = (len(x), self._outputs)
        arrays = [x] if residual is None else [x, residual]
        for array, needed in zip(arrays, [(len(x), self._inputs), shape], strict=False):
            if array.shape != needed or array.dtype != mx.float32:
                raise TypeError(f"Pass this layer a float32 array of shape {needed}, not {array.dtype} {array.shape}.")
        numbers = (*shape, self._inputs, residual is not None)
        return self._kernel([*self._constants, *arrays], [(shape, mx.float32)], numbers, READS_INPUTS_ONLY)[0]
