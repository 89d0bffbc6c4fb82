"""Turns a `TreeLayout` into the positions and the mask that MLX's RoPE and attention take, once for all layers."""

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from mlx_spec.kernels.layout import TreeLayout


def pending_rows(layout: TreeLayout) -> int:
    """Return how many rows are pending after this pass. A tree's mask is not touched, since a long chain's is large."""
    return len(layout.parents) or layout.mask.shape[1]


def first_visible_key(position: int, window: int) -> int:
    """Return the first position that a row at `position` sees through a sliding window, which is 0 for none."""
    return max(0, position - window + 1) if window else 0


def row_positions(layout: TreeLayout) -> mx.array:
    """Return each row's position, `[rows]`. For a chain, return only the first, as a scalar."""
    arrays = layout.attention_inputs
    if "positions" not in arrays:
        arrays["positions"] = mx.array(layout.start) if layout.is_chain else layout.start + layout.depths
    return arrays["positions"]


def attention_mask(layout: TreeLayout, length: int, window: int, anchored: bool, copies: int) -> mx.array | str | None:
    """Return the mask in the form that MLX's attention takes: None, "causal" or a boolean `[copies * rows, keys]`.

    The keys are the `length` committed positions, from `first_visible_key` of the layout's start on, and then the
    pending rows. `AttentionSpec` explains `window` and `anchored`. The mask is repeated `copies` times, for the
    queries of as many heads that have been stacked.
    """
    first = first_visible_key(layout.start, window)
    committed = length - first
    if anchored or committed + pending_rows(layout) <= window:
        window = 0  # It hides none of these keys.
    if layout.is_chain and not window and copies == 1:
        return "causal" if layout.height else None

    arrays = layout.attention_inputs
    key = (first, committed, window, copies)
    if key not in arrays:
        mask = _dense_mask(layout, first, committed, window)
        arrays[key] = mask if copies == 1 else mx.tile(mask, (copies, 1))
    return arrays[key]


def _dense_mask(layout: TreeLayout, first: int, committed: int, window: int) -> mx.array:
    rows = layout.depths.size
    if layout.is_chain:
        return create_causal_mask(rows, committed, window_size=window or None)
    mask = mx.concatenate([mx.ones((rows, committed), mx.bool_), layout.mask], axis=1)
    if not window:
        return mask
    # A pending row's slot is not its position. A key's position follows from the number of visible keys before it.
    key_positions = mx.cumsum(mask.astype(mx.int32), axis=1) + (first - 1)
    return mask & (mx.abs(key_positions - row_positions(layout)[:, None]) < window)
