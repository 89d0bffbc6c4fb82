"""Launches the three kernels of tree attention. MLX's built-in attention takes plain decoding and long prefills."""

import math

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, ReferenceAttention
from mlx_spec.kernels.kv_cache import ReferenceKVCache
from mlx_spec.kernels.layout import MAX_NODES, TreeLayout
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, row_bucket
from mlx_spec.kernels.metal.library import MAX_THREADGROUP, SIMD_WIDTH, Template

# The cached keys are divided into splits, which run in parallel. Each split writes a partial result that has to be
# read again, so the splits should be neither short nor many.
MIN_SPLIT_LENGTH = 128
MAX_SPLITS = 32
KEY_TILE = 32  # keys that the kernel takes in one step; a split's length is a multiple of it
QUERIES_PER_SIMD_GROUP = 8
MAX_DIMS_PER_SIMD_GROUP = 128  # two SIMD-groups share a wider head: see attention_split.metal
# Each context length at which the kernel is autotuned, and the longest context to which that result applies.
AUTOTUNED_CONTEXTS = {64: 256, 1024: 3072, 8192: math.inf}


def supports_attention(spec: AttentionSpec) -> bool:
    """Return whether the kernels can run heads of this size."""
    return spec.head_dim % SIMD_WIDTH == 0 and spec.head_dim <= MAX_THREADGROUP


class MetalAttention(ReferenceAttention):
    """Attention that launches the Metal kernels where they are faster. It uses the reference's KV cache."""

    def __init__(self, dispatcher: Dispatcher, spec: AttentionSpec) -> None:
        super().__init__(spec, dispatcher.dtype)
        self._dispatcher = dispatcher
        self._library = dispatcher.library
        self._cases_by_rows: dict[int, list[KernelCase]] = {}  # one case for each of `AUTOTUNED_CONTEXTS`

        # A kernel needs all its inputs, so a model without norms or without RoPE passes placeholders.
        rope = spec.rope
        norm_weights = [norm.weight for norm in spec.norms] if spec.norms else [mx.ones(spec.head_dim)] * 2
        eps = spec.norms[0].eps if spec.norms else 0
        self._norm_weights = mx.stack(norm_weights).astype(mx.float32)
        self._rope_periods = rope.periods if rope else mx.ones(1)
        self._eps_and_rope_scale = mx.array([eps, rope.scale if rope else 1], mx.float32)
        self._rope_dims = 2 * rope.periods.size if rope else 0
        mx.eval(self._norm_weights, self._rope_periods, self._eps_and_rope_scale)

        is_wide = spec.head_dim > MAX_DIMS_PER_SIMD_GROUP and spec.head_dim % (2 * SIMD_WIDTH) == 0
        self._head_parts = 2 if is_wide else 1
        sizes: Template = [
            ("T", dispatcher.dtype),
            ("HEADS", spec.heads),
            ("KV_HEADS", spec.kv_heads),
            ("DIM", spec.head_dim),
        ]
        self._prepare_template = [
            *sizes,
            ("ROPE_DIMS", self._rope_dims),
            ("INTERLEAVED", rope is not None and rope.interleaved),
            ("NORMED", spec.norms is not None),
            ("GATED", spec.gated),
        ]
        # An anchored window is the same for all rows, so it needs no mask: the splits just start at its first key.
        self._split_template = [*sizes, ("WINDOW", 0 if spec.anchored else spec.window), ("PARTS", self._head_parts)]
        self._merge_template = [*sizes, ("GATED", spec.gated)]

    def _attend(self, qkv: mx.array, cache: ReferenceKVCache, layout: TreeLayout) -> mx.array:
        reference = super()._attend
        rows, pending = layout.mask.shape
        # To apply a window, the kernel needs the depth of each pending row, and a layout has only those of its own.
        lacks_depths = self._spec.window > 0 and pending > rows
        if rows > MAX_NODES or pending == 1 or lacks_depths:
            return reference(qkv, cache, layout)
        return self._dispatcher.run(
            self._case(rows, cache.length),
            kernel=lambda: self._launch(qkv, cache, layout),
            reference=lambda: reference(qkv, cache, layout),
        )

    def _case(self, rows: int, context_length: int) -> KernelCase:
        if rows not in self._cases_by_rows:
            self._autotune_all_contexts(rows)
        cases = zip(self._cases_by_rows[rows], AUTOTUNED_CONTEXTS.values(), strict=True)
        return next(case for case, longest in cases if context_length <= longest)

    def _autotune_all_contexts(self, rows: int) -> None:
        """Autotune every context length now, so that no autotuning interrupts a reply as its context grows."""
        spec = self._spec
        shape = {
            "rows": row_bucket(rows),
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "rope_dims": self._rope_dims,
            "window": spec.window,
            "normed": spec.norms is not None,
            "gated": spec.gated,
        }
        cases = [self._dispatcher.case("attention", context=context, **shape) for context in AUTOTUNED_CONTEXTS]
        self._cases_by_rows[rows] = cases
        for case in cases:
            self._dispatcher.selector.fastest((case,))

    def _launch(self, qkv: mx.array, cache: ReferenceKVCache, layout: TreeLayout) -> mx.array:
        rows, pending = layout.mask.shape
        first_key_head = self._spec.heads
        first_value_head = first_key_head + self._spec.kv_heads
        heads = self._prepare_heads(qkv, layout)
        new_kv = [heads[first_key_head:first_value_head], heads[first_value_head:]]
        pending_kv = cache.pending_with(new_kv, pending - rows)
        output = self._merge_splits(self._attend_to_splits(heads, cache, pending_kv, layout), qkv)
        cache.set_pending(pending_kv)
        return output

    def _prepare_heads(self, qkv: mx.array, layout: TreeLayout) -> mx.array:
        """Apply the norms and RoPE, and return the query, key and value heads as `[all heads, rows, head_dim]`."""
        rows = qkv.shape[0]
        all_heads = self._spec.heads + 2 * self._spec.kv_heads
        (heads,) = self._library.launch(
            "attention_prepare",
            inputs=[qkv, self._norm_weights, self._rope_periods, layout.depths, layout.start, self._eps_and_rope_scale],
            template=self._prepare_template,
            grid=(SIMD_WIDTH, all_heads, rows),
            threadgroup=(SIMD_WIDTH, 1, 1),
            outputs=[((all_heads, rows, self._spec.head_dim), self._dtype)],
        )
        return heads

    def _attend_to_splits(
        self, heads: mx.array, cache: ReferenceKVCache, pending_kv: list[mx.array], layout: TreeLayout
    ) -> list[mx.array]:
        """Return two arrays: each split's weighted sum of values, and the maximum and the total of its softmax."""
        spec = self._spec
        queries = spec.heads * heads.shape[1]
        first_visible = max(0, layout.start - spec.window + 1) if spec.window else 0
        visible_keys = cache.length - first_visible
        split_length = max(MIN_SPLIT_LENGTH, math.ceil(visible_keys / (KEY_TILE * MAX_SPLITS)) * KEY_TILE)
        cache_splits = math.ceil(visible_keys / split_length)
        splits = cache_splits + 1  # the pending rows are the last split

        threads = SIMD_WIDTH * self._head_parts * math.ceil(queries / (QUERIES_PER_SIMD_GROUP * spec.kv_heads))
        threadgroup = min(threads, MAX_THREADGROUP)
        padded_threads = math.ceil(threads / threadgroup) * threadgroup
        cached_kv = cache.buffers if cache.length else pending_kv  # an empty cache is not read, so any array will do
        sizes = mx.array([cache.length, layout.start, first_visible, split_length, cache_splits])
        return self._library.launch(
            "attention_split",
            inputs=[heads, *cached_kv, *pending_kv, layout.mask, layout.depths, sizes, spec.scale],
            template=self._split_template,
            grid=(padded_threads, spec.kv_heads, splits),
            threadgroup=(threadgroup, 1, 1),
            outputs=[((splits, queries, spec.head_dim), mx.float32), ((splits, queries, 2), mx.float32)],
        )

    def _merge_splits(self, partial_results: list[mx.array], qkv: mx.array) -> mx.array:
        """Combine the splits and apply the output gate, which is in `qkv`. Return `[rows, heads * head_dim]`."""
        spec = self._spec
        rows = qkv.shape[0]
        (output,) = self._library.launch(
            "attention_merge",
            inputs=[*partial_results, qkv],
            template=self._merge_template,
            grid=(spec.head_dim, spec.heads, rows),
            threadgroup=(spec.head_dim, 1, 1),
            outputs=[((rows, spec.heads * spec.head_dim), self._dtype)],
        )
        return output
