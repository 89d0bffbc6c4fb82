"""Turns a `TreeLayout` into the positions and the mask that MLX's RoPE and attention take, once for all layers."""

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from mlx_spec.kernels.kv_cache import SlidingWindow
from mlx_spec.kernels.layout import TreeLayout


def pending_rows(layout: TreeLayout) -> int:
    """Return how many rows are pending after this pass. A tree's mask is not touched, since a long chain's is large."""
    return len(layout.parents) or layout.mask.shape[1]


def row_positions(layout: TreeLayout) -> mx.array:
    """Return each row's position, `[rows]`. For a chain, return only the first, as a scalar."""
    arrays = layout.attention_inputs
    if "positions" not in arrays:
        arrays["positions"] = mx.array(layout.start) if layout.is_chain else layout.start + layout.depths
    return arrays["positions"]


def attention_mask(
    layout: TreeLayout, length: int, window: SlidingWindow, anchored: bool, copies: int
) -> mx.array | str | None:
    """Return the mask in the form that MLX's attention takes: None, "causal" or a boolean `[copies * rows, keys]`.

    The keys are the `length` committed slots, from the window's `first_slot` on, and then the pending rows.
    `AttentionSpec` explains `anchored`. The mask is repeated `copies` times, for the queries of as many heads that have
    been stacked.
    """
    committed = length - window.first_slot(length)
    if anchored or committed + pending_rows(layout) <= window.size + window.sinks:
        window = SlidingWindow()  # It hides none of these keys.
    if layout.is_chain and not window.size and copies == 1:
        return "causal" if layout.height else None

    arrays = layout.attention_inputs
    key = (committed, window, copies)
    if key not in arrays:
        mask = _dense_mask(layout, committed, window)
        arrays[key] = mask if copies == 1 else mx.tile(mask, (copies, 1))
    return arrays[key]


def _dense_mask(layout: TreeLayout, committed: int, window: SlidingWindow) -> mx.array:
    rows = layout.depths.size
    if layout.is_chain:
        mask = create_causal_mask(rows, committed)
    else:
        mask = mx.concatenate([mx.ones((rows, committed), mx.bool_), layout.mask], axis=1)
    if not window.size:
        return mask
    # This is the slot in which plain decoding would have each key. It follows from the visible keys before that key.
    key_slots = mx.arange(committed + rows) if layout.is_chain else mx.cumsum(mask.astype(mx.int32), axis=1) - 1
    is_near = mx.abs(key_slots - (committed + layout.depths)[:, None]) < window.size
    return mask & (is_near | (key_slots < window.sinks) if window.sinks else is_near)
