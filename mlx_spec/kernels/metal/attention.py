"""Launches tree attention. Stock MLX takes a single row, and the long chains of a prefill."""

import math

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, ReferenceAttention, ReferenceKVCache
from mlx_spec.kernels.layout import MAX_NODES, TreeLayout
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, bucket

SHORTEST_SPLIT, MOST_SPLITS = 128, 32  # each split's partial result is traffic too
# The lengths of context at which the kernel is raced, each with the longest context that its verdict covers.
CONTEXTS = {64: 256, 1024: 3072, 8192: math.inf}
WIDEST_UNSHARED_HEAD = 128  # see attention_split.metal


def can_attend(spec: AttentionSpec) -> bool:
    return spec.head_dim % 32 == 0 and spec.head_dim <= 256


class MetalAttention(ReferenceAttention):
    def __init__(self, gate: Dispatcher, spec: AttentionSpec) -> None:
        super().__init__(spec, gate.dtype)
        self._gate, rope = gate, spec.rope
        weights = [norm.weight for norm in spec.norms] if spec.norms else [mx.ones(spec.head_dim)] * 2
        self._constants = [mx.stack(weights).astype(mx.float32), rope.periods if rope else mx.ones(1)]
        self._numbers = mx.array([spec.norms[0].eps if spec.norms else 0, rope.scale if rope else 1], mx.float32)
        self._sizes = [("T", gate.dtype), ("HEADS", spec.heads), ("KV_HEADS", spec.kv_heads), ("DIM", spec.head_dim)]
        self._placing = [
            ("ROPE_DIMS", 2 * rope.periods.size if rope else 0),
            ("INTERLEAVED", bool(rope and rope.interleaved)),
            ("NORMED", spec.norms is not None),
            ("GATED", spec.gated),
        ]
        self._dim_parts = 2 if spec.head_dim > WIDEST_UNSHARED_HEAD and spec.head_dim % 64 == 0 else 1
        self._cases: dict[int, list[KernelCase]] = {}  # by the number of rows, one for each of the contexts
        mx.eval(self._constants, self._numbers)

    def _attend(self, qkv: mx.array, store: ReferenceKVCache, layout: TreeLayout) -> mx.array:
        twin, (rows, pending) = super()._attend, layout.mask.shape
        if rows > MAX_NODES or pending == 1 or (self._spec.window and pending > rows):
            return twin(qkv, store, layout)
        case = self._case(rows, store.length)
        return self._gate.attempt(case, lambda: self._launch(qkv, store, layout), lambda: twin(qkv, store, layout))

    def _case(self, rows: int, length: int) -> KernelCase:
        spec = self._spec
        if rows not in self._cases:
            shape = {name: getattr(spec, name) for name in ("heads", "kv_heads", "head_dim", "window", "gated")}
            shape["rope_dims"] = 2 * spec.rope.periods.size if spec.rope else 0
            shape["normed"] = spec.norms is not None
            self._cases[rows] = [self._gate.case("attention", rows=bucket(rows), context=n, **shape) for n in CONTEXTS]
            for case in self._cases[rows]:  # now, so that no trial interrupts a reply as its context grows
                self._gate.verdicts.admits(case)
        return next(case for case, most in zip(self._cases[rows], CONTEXTS.values(), strict=True) if length <= most)

    def _launch(self, qkv: mx.array, store: ReferenceKVCache, layout: TreeLayout) -> mx.array:
        spec, launch, (rows, pending) = self._spec, self._gate.library.launch, layout.mask.shape
        heads, kv_heads, dim = spec.heads, spec.kv_heads, spec.head_dim
        (placed,) = launch(
            "attention_prepare",
            [qkv, *self._constants, layout.depths, layout.start, self._numbers],
            self._sizes + self._placing,
            (32, heads + 2 * kv_heads, rows),
            (32, 1, 1),
            [((heads + 2 * kv_heads, rows, dim), self._dtype)],
        )
        new = store.pending_with([placed[heads : heads + kv_heads], placed[heads + kv_heads :]], pending - rows)

        oldest = max(0, layout.start - spec.window + 1) if spec.window else 0
        span = max(SHORTEST_SPLIT, -(-(store.length - oldest) // (32 * MOST_SPLITS)) * 32)
        splits = -(-(store.length - oldest) // span)
        simd_groups = self._dim_parts * -(-rows * heads // (8 * kv_heads))
        threadgroup = 32 * min(simd_groups, 8)
        sizes = mx.array([store.length, layout.start, oldest, span, splits])
        partials = launch(
            "attention_split",
            [placed, *(store.buffers if store.length else new), *new, layout.mask, layout.depths, sizes, spec.scale],
            [*self._sizes, ("WINDOW", 0 if spec.anchored else spec.window), ("PARTS", self._dim_parts)],
            (-(-32 * simd_groups // threadgroup) * threadgroup, kv_heads, splits + 1),
            (threadgroup, 1, 1),
            [((splits + 1, heads * rows, size), mx.float32) for size in (dim, 2)],
        )
        template, output = [*self._sizes, ("GATED", spec.gated)], ((rows, heads * dim), self._dtype)
        (mixed,) = launch("attention_merge", [*partials, qkv], template, (dim, heads, rows), (dim, 1, 1), [output])
        store.hold(new)
        return mixed
