"""Caches for mlx-lm's own layers, which hold a pass's rows apart until some of them are committed."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import KVCache, QuantizedKVCache, RotatingKVCache

from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.targets.mlx_lm_caches import copied, read_rows, with_rows

SLACK = 256  # positions beyond its window that a sliding layer may hold, so that it seldom moves the rest


class KVView:
    """In place of a KVCache, a QuantizedKVCache or a RotatingKVCache, whose ring a rejected node would spoil."""

    def __init__(self, stock: Any) -> None:
        self.max_size = stock.max_size if isinstance(stock, RotatingKVCache) else None
        self.layout: TreeLayout | None = None  # of the pass under way
        self._rows = copied(stock) if self.max_size is None else KVCache()
        self._pending: tuple[mx.array, mx.array] | None = None
        if self.max_size is not None and not stock.empty():
            keys, values = read_rows(stock)
            self._rows.state = keys, values, keys.shape[2]
        self._dropped = stock.offset - self._rows.offset

    def __getattr__(self, name: str) -> Any:
        # mlx-lm's attention knows a quantised cache by its `bits`.
        if name in ("bits", "group_size", "keys", "values"):
            return getattr(self._rows, name)
        raise AttributeError(name)

    @property
    def offset(self) -> int:
        return self._dropped + self._rows.offset

    @property
    def can_rewind(self) -> bool:
        return self.max_size is None

    @property
    def arrays(self) -> Any:
        return self._rows.keys, self._rows.values

    def _in_sight(self, committed: int) -> int:
        return committed if self.max_size is None else min(committed, self.max_size - 1)

    def make_mask(self, rows: int, return_array: bool = False, window_size: int | None = None) -> mx.array | str | None:
        past, window, layout = self._in_sight(self._rows.offset), window_size or self.max_size, self.layout
        if layout is not None and self.max_size is not None:
            window = min(window or self.max_size, self.max_size)  # a plain step sees no more than the ring holds
        if window is not None and past + rows <= window:
            window = None
        if layout is None or layout.is_chain:
            if window is None and (rows == 1 or not return_array):
                return "causal" if rows > 1 else None
            return create_causal_mask(rows, past, window_size=window)
        mask = mx.concatenate([mx.ones((rows, past), mx.bool_), layout.mask], axis=1)
        if window is None:
            return mask
        return mask & (layout.depths[:, None] - mx.concatenate([mx.arange(-past, 0), layout.depths]) < window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        hidden = self._rows.offset - self._in_sight(self._rows.offset)
        self._pending = keys, values
        both = self._rows.update_and_fetch(keys, values)
        return (both[0][..., hidden:, :], both[1][..., hidden:, :]) if hidden else both

    def commit(self, path: Sequence[int]) -> None:
        if self._pending is None:
            return
        (keys, values), self._pending = self._pending, None
        in_place = next((index for index, node in enumerate(path) if node != index), len(path))
        self._rows.trim(keys.shape[2] - in_place)
        if in_place < len(path):
            moved = mx.array(list(path[in_place:]))
            self._rows.update_and_fetch(keys[:, :, moved], values[:, :, moved])
        if self.max_size is not None and (extra := self._rows.offset - self.max_size) > SLACK:
            keys, values = (mx.contiguous(rows[..., extra:, :]) for rows in read_rows(self._rows))
            self._rows.state, self._dropped = (keys, values, self.max_size), self._dropped + extra

    def rewind(self, length: int) -> None:
        self._rows.trim(self.offset - length)

    def fork(self) -> "KVView":
        other = copy.copy(self)
        other._rows = copied(self._rows)
        return other

    def quantize(self, group_size: int, bits: int) -> None:
        """A sliding layer stays as it is, since it does not grow."""
        if self.max_size is None and isinstance(self._rows, KVCache):
            self._rows = self._rows.to_quantized(group_size, bits)

    def export(self, like: Any) -> Any:
        if self._rows.empty():
            return like
        quantization = (self.group_size, self.bits) if isinstance(self._rows, QuantizedKVCache) else None
        return with_rows(like, *read_rows(self._rows), self.offset, quantization)


class NodesAsBatch:
    """A view for an attention that gets each node as a sequence of one. With one KV head nothing is copied."""

    def __init__(self, view: KVView) -> None:
        self._view = view

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Any, Any]:
        both = self._view.update_and_fetch(keys.swapaxes(0, 2), values.swapaxes(0, 2))
        return tree_map(lambda a: mx.broadcast_to(a, (keys.shape[0], *a.shape[1:])), both)


class RollbackView:
    """Any other cache. It follows the order of the rows, so it takes chains, and can only undo a whole pass."""

    can_rewind = False

    def __init__(self, stock: Any) -> None:
        self.stock, self._before = copied(stock), None

    @property
    def arrays(self) -> Any:
        return self.stock.state

    def begin(self) -> None:
        self._before = copied(self.stock)

    def commit(self, path: Sequence[int]) -> None:
        """`path` is all the rows, or none."""
        if not path and self._before is not None:
            self.stock = self._before
        self._before = None

    def rewind(self, length: int) -> None:
        raise NotImplementedError("A recurrent state cannot be cut short.")

    def fork(self) -> "RollbackView":
        return RollbackView(self.stock)

    def quantize(self, group_size: int, bits: int) -> None:
        """It does not grow."""

    def export(self, like: Any) -> Any:
        like.state = copied(self.stock).state
        mx.eval(like.state)
        return like


View = KVView | RollbackView


def view_of(stock: Any) -> View:
    if type(stock) in (KVCache, QuantizedKVCache) or (type(stock) is RotatingKVCache and not stock.keep):
        return KVView(stock)
    return RollbackView(stock)
