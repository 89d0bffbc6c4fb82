"""Launches the tree attention in attention.h."""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, rotate_grid
from mlx_spec.kernels.cpu.kv_cache import CpuKVCache
from mlx_spec.kernels.cpu.library import CpuKernel, CpuLibrary
from mlx_spec.kernels.kv_cache import LayerKVCache, RowQuantization, SlidingWindow
from mlx_spec.kernels.layout import TreeLayout

CHANNELS_AT_A_TIME = 16


def can_attend(spec: AttentionSpec) -> bool:
    """Return whether the kernel supports this layer."""
    return spec.head_dim % CHANNELS_AT_A_TIME == 0


class CpuAttention:
    """An `Attention` that handles all the sequences of a pass in one launch.

    The arrays and the numbers are listed in the order in which `AttentionJob` in attention.h reads them.
    """

    def __init__(self, library: CpuLibrary, spec: AttentionSpec, precise: bool) -> None:
        self._library = library
        self._precise = precise
        self._cache_dtype = mx.float16 if spec.fits_float16 and not precise else mx.float32
        self._spec = spec
        self._kernel = library["attention"]

        self._constants = []
        norm_eps = 0.0
        if spec.norms is not None:
            query_norm, key_norm = spec.norms
            self._constants += [query_norm.weight, key_norm.weight]
            norm_eps = query_norm.eps
        rope_dims = 0
        rope_is_interleaved = False
        rope_scale = 1.0
        if spec.rope is not None:
            self._constants.append(spec.rope.periods)
            rope_dims = 2 * spec.rope.periods.size
            rope_is_interleaved = spec.rope.interleaved
            rope_scale = spec.rope.scale
        if spec.sink_logits is not None:
            self._constants.append(spec.sink_logits)
        mx.eval(self._constants)

        self._numbers = (
            spec.kv_heads,
            spec.head_dim,
            spec.gated,
            spec.anchored,
            spec.scale,
            norm_eps,
            rope_dims,
            rope_is_interleaved,
            rope_scale,
            spec.normed_values,
            spec.shares_cache,
            spec.norms is not None,
            spec.sink_logits is not None,
        )

    def make_cache(self, quantization: RowQuantization | None = None) -> CpuKVCache:
        spec = self._spec
        window = SlidingWindow(spec.window)
        return CpuKVCache(self._library, spec.kv_heads, spec.head_dim, self._cache_dtype, window, quantization)

    def __call__(self, qkv: mx.array, caches: Sequence[LayerKVCache], layouts: Sequence[TreeLayout]) -> mx.array:
        shape = (qkv.shape[0], self._spec.heads * self._spec.head_dim)
        attention = self
        if layouts[0].is_grid:
            qkv, spec = rotate_grid(qkv, self._spec, layouts[0])
            attention = CpuAttention(self._library, spec, self._precise)
        return attention.launch(self._kernel, [qkv], [], caches, layouts, shape)[0]

    def append(self, kv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> None:
        self.launch(self._kernel, [kv], [], [cache], [layout], output_shape=None)
        cache.commit(range(kv.shape[0]))

    def launch(
        self,
        kernel: CpuKernel,
        first_arrays: list[mx.array],
        first_numbers: list[float],
        caches: Sequence[LayerKVCache],
        layouts: Sequence[TreeLayout],
        output_shape: tuple[int, ...] | None,
    ) -> list[mx.array]:
        """Launch a kernel whose last arguments are an `AttentionJob`. The job's input ends `first_arrays`.

        The first result is the output. Without an `output_shape` there are no queries, and only the caches are written.
        """
        own_caches = cast("Sequence[CpuKVCache]", caches)
        arrays = first_arrays + self._constants
        buffers = []
        numbers = [*first_numbers, self._spec.heads if output_shape else 0, *self._numbers, len(caches)]
        for cache, layout in zip(own_caches, layouts, strict=True):
            rows, pending = layout.mask.shape
            arrays += (layout.depths, layout.mask)
            buffers.append(cache.reserve(pending))
            numbers += (rows, cache.length, pending, layout.start, *cache.window, cache.bits, cache.group_size)
            numbers += (layout.sees_ahead, 0 if layout.selected is None else layout.selected.shape[1])
            if layout.selected is not None:
                arrays.append(layout.selected)
        outputs = [(output_shape, mx.float32)] if output_shape else []
        results = kernel(arrays + buffers, outputs, numbers, len(buffers))
        for cache, written in zip(own_caches, results[len(outputs) :], strict=True):
            cache.buffers = written
        return results
