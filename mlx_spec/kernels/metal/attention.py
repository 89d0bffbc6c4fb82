"""Chooses the Metal kernels for each call of an attention layer.

- A tree or a block takes three kernels: one prepares the heads, one attends to splits of the keys, and one merges
  those. MLX's built-in attention takes the place of the last two wherever it has won a race.
- Plain decoding and a long prefill take the first kernel, and then MLX's built-in attention.
- On a quantized cache, plain decoding takes the three kernels too.
- An expansion step of Weaver takes a single kernel.
- The exact mode has one way for all calls. Sparse attention takes that way too, since it reads only the selected keys.
"""

import math

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.attention import AttentionSpec, ReferenceAttention, ReferenceCache, pending_rows
from mlx_spec.kernels.kv_cache import LayerKVCache, RowQuantization
from mlx_spec.kernels.layout import MAX_NODES, TreeLayout
from mlx_spec.kernels.metal.attention_exact import ExactAttention
from mlx_spec.kernels.metal.attention_kernels import AttentionKernels
from mlx_spec.kernels.metal.dispatcher import (
    TYPICAL_PREFILL_ROWS,
    TYPICAL_TREE_ROWS,
    Dispatcher,
    KernelCase,
    Variants,
    coarse_row_bucket,
)
from mlx_spec.kernels.metal.library import MAX_THREADGROUP, SIMD_WIDTH
from mlx_spec.kernels.reference_cache import QuantizedReferenceKVCache, ReferenceKVCache

# The numbers of the variants. All but `SHORT_CONTEXT` begin with attention_prepare.metal.
SIMD_MATRICES = 0
TENSOR_OPERATIONS = 1
BUILT_IN = 2
SHORT_CONTEXT = 3
SELECTED_KEYS = 4
SPLIT_SOURCES = {SIMD_MATRICES: "attention_split", TENSOR_OPERATIONS: "attention_tensor"}

# The numbers of rows at which the variants for a tree are raced. A tree counts as the next of them.
RACED_ROWS = (2, 4, 8, 16, MAX_NODES)
# Each context length at which they are raced, and the longest context to which that result applies.
RACED_CONTEXTS = {64: 256, 1024: 3072, 8192: math.inf}
# The other calls are raced at one context each, because what they save does not depend on it.
PREPARE_CONTEXT = 64
WEAVER_CONTEXT = 16
QUANTIZED_CONTEXT = 8192  # Only long contexts are worth quantizing.
SPARSE_CONTEXT = 8192
# The exact mode has one case, of this shape. No timing decides whether it runs.
EXACT_CONTEXT = 1024
EXACT_ROWS = 16
WIDEST_HEAD = 2 * MAX_THREADGROUP


def supports_attention(spec: AttentionSpec) -> bool:
    """Return whether the kernels can run heads of this size."""
    return spec.head_dim == WIDEST_HEAD or (spec.head_dim % SIMD_WIDTH == 0 and spec.head_dim <= MAX_THREADGROUP)


def tree_variants(dispatcher: Dispatcher) -> list[int]:
    """Return the variants that may attend from a tree, on this chip and in this dtype. The default is first."""
    if dispatcher.allows_tensor_operations:
        return [TENSOR_OPERATIONS, BUILT_IN]
    if dispatcher.chip.has_neural_accelerators:
        return [BUILT_IN]  # SIMD-group matrices may hang this chip: see stalls.py
    return [SIMD_MATRICES, BUILT_IN]


class MetalAttention(ReferenceAttention):
    """Attention that launches the Metal kernels where they are chosen, and always in the exact mode.

    It uses the reference implementation's KV cache.

    Raises:
        MlxSpecError: If the kernels do not support the layer. Only the exact mode has to build such a layer.
    """

    def __init__(self, dispatcher: Dispatcher, spec: AttentionSpec) -> None:
        if not supports_attention(spec):
            raise MlxSpecError(
                f"The exact mode needs attention heads of 32, 64, 96 ... {MAX_THREADGROUP} or {WIDEST_HEAD} channels, "
                f"and this model's have {spec.head_dim}. Load it without `exact`."
            )
        super().__init__(spec, dispatcher.dtype)
        self._dispatcher = dispatcher
        self._kernels = AttentionKernels(dispatcher, spec)
        self._exact = ExactAttention(dispatcher.library, self._kernels, spec)
        self._exact_cases = (self._case(rows=EXACT_ROWS, context=EXACT_CONTEXT, exact=True, sparse=spec.sparse),)

        # By a tree's number of rows, the variants for each of `RACED_CONTEXTS`. They are added at their first use.
        self._tree_cases: dict[int, list[Variants]] = {}
        self._tree_variants = tree_variants(dispatcher)
        self._quantized_cases: dict[tuple[RowQuantization, int], Variants] = {}  # by format and rows
        # These are by the coarse bucket of the rows.
        self._built_in_cases: dict[int, Variants] = {}
        self._append_cases: dict[int, Variants] = {}
        self._weaver_cases: dict[int, Variants] = {}
        self._sparse_cases: dict[int, Variants] = {}
        for rows in (1, TYPICAL_TREE_ROWS, TYPICAL_PREFILL_ROWS):
            shape = {"variant": BUILT_IN, "rows": rows, "context": PREPARE_CONTEXT}
            self._built_in_cases[rows] = (self._case(**shape),)
            self._append_cases[rows] = (self._case(**shape, append=True),)
            if spec.sparse and not dispatcher.exact:  # The selector has the kernel ready before a context needs it.
                shape = {"variant": SELECTED_KEYS, "rows": rows, "context": SPARSE_CONTEXT}
                self._sparse_cases[rows] = (self._case(**shape, sparse=True),)
                dispatcher.selector.choose(self._sparse_cases[rows])
        for rows in (1, TYPICAL_TREE_ROWS):
            shape = {"variant": SHORT_CONTEXT, "rows": rows, "context": WEAVER_CONTEXT}
            self._weaver_cases[rows] = (self._case(**shape, weaver=True),)

    def _case(self, **shape: int) -> KernelCase:
        spec = self._spec
        layer = {
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "rope_dims": self._kernels.rope_dims,
            "interleaved": spec.rope is not None and spec.rope.interleaved,
            "window": spec.window if self._dispatcher.exact else self._kernels.masked_window,
            "normed": spec.norms is not None,
            "gated": spec.gated,
            "normed_values": spec.normed_values,
            "sinks": spec.sink_logits is not None,
        }
        # A layer that shares a cache has the cases of that cache's owner. With another variant, it might have to write
        # to the buffer that the owner is still reading, and MLX would then copy all of it.
        return self._dispatcher.case("attention", **(layer | shape))

    def append(self, kv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> None:
        assert isinstance(cache, ReferenceKVCache)
        rows = kv.shape[0]

        def kernel(_: KernelCase) -> None:
            cache.set_pending(self._kernels.prepare_keys_and_values(kv, layout))
            cache.commit(range(rows))

        cases = self._append_cases[coarse_row_bucket(rows)]
        self._dispatcher.run(cases, kernel, lambda: ReferenceAttention.append(self, kv, cache, layout))

    def _attend(self, qkv: mx.array, cache: LayerKVCache, layout: TreeLayout) -> mx.array:
        assert isinstance(cache, ReferenceCache)

        def kernel(case: KernelCase) -> mx.array:
            if not case.is_exact and case.variant != SELECTED_KEYS:
                return self._launch(case.variant, qkv, cache, layout)
            assert isinstance(cache, ReferenceKVCache)
            return self._exact.attend(qkv, cache, layout)

        def reference() -> mx.array:
            return ReferenceAttention._attend(self, qkv, cache, layout)

        variants = self._exact_cases if self._dispatcher.exact else self._variants(qkv.shape[0], cache, layout)
        return self._dispatcher.run(variants, kernel, reference)

    def _variants(self, rows: int, cache: LayerKVCache, layout: TreeLayout) -> Variants:
        pending = pending_rows(layout)
        has_window = cache.window.size > 0
        # Only Weaver puts rows at positions that its context already has. That context is one block, and never grows.
        is_weaver_step = layout.first_index < cache.length and not has_window and rows <= MAX_NODES
        # To apply a window, the split kernels need the depth of each pending row, and a layout has only its own rows'.
        lacks_depths = has_window and pending > rows
        # The kernels are compiled for the layer's own window, which has no attention sinks.
        needs_mask = lacks_depths or cache.window.sinks > 0 or layout.selected is not None
        if layout.selected is not None and layout.parents and cache.quantization is None:
            return self._sparse_cases[coarse_row_bucket(rows)]
        if pending == 0:
            return self._built_in_cases[coarse_row_bucket(rows)]
        if is_weaver_step:
            return self._weaver_cases[coarse_row_bucket(rows)]
        if cache.quantization is not None and rows <= MAX_NODES and not needs_mask:
            return self._quantized_variants(cache.quantization, rows) or self._built_in_cases[coarse_row_bucket(rows)]
        if pending == 1 or rows > MAX_NODES or needs_mask:
            return self._built_in_cases[coarse_row_bucket(rows)]
        if rows not in self._tree_cases:
            self._add_tree_cases(rows)
        return self._tree_cases[rows][_context_index(cache.length)]

    def _quantized_variants(self, quantization: RowQuantization, rows: int) -> Variants:
        if (quantization, rows) not in self._quantized_cases:
            bucket = next(size for size in (1, *RACED_ROWS) if rows <= size)
            # The workload has no norms and no RoPE. Their rounding would change some codes, and look like a fault.
            shape = {"rows": bucket, "context": QUANTIZED_CONTEXT}
            shape |= {"rope_dims": 0, "interleaved": False, "normed": False, "normed_values": False}
            variants = [variant for variant in self._tree_variants if variant in SPLIT_SOURCES]
            cases = [self._case(variant=variant, **shape, **quantization._asdict()) for variant in variants]
            self._quantized_cases[quantization, rows] = tuple(cases)
        return self._quantized_cases[quantization, rows]

    def _add_tree_cases(self, rows: int) -> None:
        """Tell the selector of every context length, so that it has the kernels ready as a reply grows."""
        bucket = next(size for size in RACED_ROWS if rows <= size)
        self._tree_cases[rows] = []
        for context in RACED_CONTEXTS:
            cases = tuple(self._case(variant=variant, rows=bucket, context=context) for variant in self._tree_variants)
            self._tree_cases[rows].append(cases)
            self._dispatcher.selector.choose(cases)

    def _launch(self, variant: int, qkv: mx.array, cache: ReferenceCache, layout: TreeLayout) -> mx.array:
        kernels = self._kernels
        if variant == SHORT_CONTEXT:
            assert isinstance(cache, ReferenceKVCache)
            output, all_pending = kernels.attend_to_short_context(qkv, cache, layout)
            cache.set_pending(all_pending)
            return output

        all_heads, new_rows = kernels.prepare(qkv, layout)
        earlier = pending_rows(layout) - qkv.shape[0]
        if variant == BUILT_IN or isinstance(cache, QuantizedReferenceKVCache):
            if new_rows is None:
                cache.write_pending()
            else:
                cache.write_joined(new_rows, earlier)  # If a launch fails, the fallback writes them again.
        if variant == BUILT_IN:
            return self._attend_to_buffer(all_heads[:, : self._spec.heads], qkv, cache, layout)

        source = SPLIT_SOURCES[variant]
        if isinstance(cache, QuantizedReferenceKVCache):
            return kernels.merge(kernels.attend_to_quantized_splits(source, all_heads, cache, layout), qkv)

        pending = cache.pending if new_rows is None else cache.pending_with(new_rows, earlier)
        assert pending is not None
        output = kernels.merge(kernels.attend_to_splits(source, all_heads, cache, pending, layout), qkv)
        if new_rows is not None:
            cache.set_pending(pending)
        return output


def _context_index(length: int) -> int:
    """Return the index of the one of `RACED_CONTEXTS` that stands for a context of this length."""
    return sum(length > longest for longest in RACED_CONTEXTS.values())
