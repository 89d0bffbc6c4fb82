"""The indexer of sparse attention, which selects the keys that each row attends to.

Positions form groups of a few. Each complete group has one small key, made from the mean of its positions' keys. A row
attends to the groups whose keys suit its queries best, and to its own unfinished group. In a tree, a group belongs to
the node that completes it, and holds that node's nearest ancestors.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import mlx.core as mx

from mlx_spec.kernels.attention import Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.compilation import compiled
from mlx_spec.kernels.delta import window_after
from mlx_spec.kernels.kv_cache import Snapshot
from mlx_spec.kernels.layout import TreeLayout, split_rows
from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Norm

MAX_SCORES = 2**23  # A long prefill takes its rows in parts, so that it holds no more scores than this at a time.


class _Pending(NamedTuple):
    """What a pass leaves for its commit."""

    keys: mx.array  # of its rows
    completing: list[int]  # the nodes that complete a group
    groups: mx.array  # the keys of the committed groups, and then of those nodes' groups


class IndexState:
    """One sequence's keys in an indexer. A commit replaces the arrays and never writes to them.

    Attributes:
        window: `[group size - 1, dim]`, the keys of the latest positions.
        groups: `[complete groups, dim]`, after their norm and RoPE.
    """

    can_rewind = False

    def __init__(self, window: mx.array) -> None:
        self.window = window
        self.groups = window[:0]
        self.pending: _Pending | None = None

    def commit(self, path: Sequence[int]) -> None:
        if path and self.pending is not None:
            keys, completing, groups = self.pending
            self.window = window_after(self.window, keys, path)
            committed = self.groups.shape[0]
            nodes = set(path)
            kept = [committed + index for index, node in enumerate(completing) if node in nodes]
            if len(kept) == len(completing):
                self.groups = groups
            elif kept:
                self.groups = mx.concatenate([self.groups, groups[mx.array(kept)]])
        self.pending = None

    def fork(self) -> Self:
        return copy.copy(self)

    def export(self) -> tuple[mx.array, mx.array]:
        """Return the window and the groups. A row of zeros follows those, because no file can hold an empty array."""
        return self.window, mx.pad(self.groups, [(0, 1), (0, 0)])

    def restore(self, window: mx.array, groups: mx.array) -> None:
        self.window = window.astype(self.window.dtype)
        self.groups = groups[:-1].astype(self.window.dtype)

    def snapshot(self) -> Snapshot:
        return {"arrays": list(self.export())}

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        self.restore(*snapshot["arrays"])


@compiled(shapeless=True)
def _mean(terms: list[mx.array]) -> mx.array:
    total = sum(terms[1:], start=terms[0].astype(mx.float32))
    return (total / len(terms)).astype(terms[0].dtype)


@dataclass(frozen=True)
class Indexer:
    """The weights of an indexer.

    Attributes:
        projection: Gives the queries of `heads` heads, and then one key.
        group_size: The number of positions in a group.
        budget: The number of complete groups that a row attends to.
    """

    backend: Backend
    projection: Linear
    query_norm: Norm
    key_norm: Norm
    rope: Rope
    heads: int
    group_size: int
    budget: int

    def new_state(self) -> IndexState:
        return IndexState(mx.zeros((self.group_size - 1, self.key_norm.weight.size), self.backend.dtype))

    def __call__(
        self, x: mx.array, states: Sequence[IndexState], layouts: Sequence[TreeLayout]
    ) -> tuple[list[TreeLayout], list[mx.array]]:
        """Return the layouts with their rows' selected keys, and the arrays that have to be evaluated with the pass."""
        projected = mx.unflatten(self.projection(x), 1, (self.heads + 1, -1))
        results = []
        arrays = []
        parts = split_rows(projected, [layout.depths.size for layout in layouts])
        for heads, state, layout in zip(parts, states, layouts, strict=True):
            results.append(replace(layout, selected=self.select(heads, state, layout)))
            if state.pending is not None:
                arrays += [state.window, state.pending.keys, state.pending.groups]
        return results, arrays

    def select(self, heads: mx.array, state: IndexState, layout: TreeLayout) -> mx.array | None:
        """Return `TreeLayout.selected` for one sequence's projections `[rows, heads + 1, dim]`, if they select any."""
        state.pending = self._add_groups(mx.contiguous(heads[:, -1]), state, layout)
        if (layout.first_index + layout.height + 1) // self.group_size <= self.budget:
            return None
        completing = mx.array(state.pending.completing, mx.int32)
        numbers = (layout.first_index + layout.depths[completing]) // self.group_size
        return self.best_keys(heads[:, :-1], state.pending.groups, numbers, layout.mask[:, completing], layout)

    def _add_groups(self, keys: mx.array, state: IndexState, layout: TreeLayout) -> _Pending:
        size = self.group_size
        depths: list[int] = []
        for parent in layout.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        completing = [node for node, depth in enumerate(depths) if (layout.first_index + depth + 1) % size == 0]
        if not completing:
            return _Pending(keys, completing, state.groups)
        members = mx.concatenate([state.window, keys])[layout.conv_indices(size)[mx.array(completing)]]
        starts = [layout.first_index + depths[node] + 1 - size for node in completing]
        mrope = layout.mrope
        positions = mx.array(starts)[:, None] if mrope is None else mrope.pair_positions(starts, self.rope.periods.size)
        groups = self.norm_and_rotate(_mean(list(mx.unstack(members, axis=1))), self.key_norm, positions)
        return _Pending(keys, completing, mx.concatenate([state.groups, groups]))

    def best_keys(
        self, queries: mx.array, groups: mx.array, new_numbers: mx.array, sees_new: mx.array, layout: TreeLayout
    ) -> mx.array:
        """Return `TreeLayout.selected`. The sort is stable, so of two groups with equal scores the earlier wins.

        Args:
            queries: `[rows, heads, dim]`, before their norm and RoPE.
            groups: The keys of the committed groups, and then of new ones.
            new_numbers: `[new groups]`, the place of each among the groups of its own path.
            sees_new: `[rows, new groups]`, which of them lie on each row's path.
            layout: The rows.
        """
        size = self.group_size
        rows = queries.shape[0]
        pairs = self.rope.periods.size
        positions = layout.grid_positions(pairs) if layout.is_grid else (layout.start + layout.depths)[:, None]
        queries = self.norm_and_rotate(queries, self.query_norm, positions[:, None])
        committed = layout.first_index // size
        numbers = mx.concatenate([mx.arange(committed), new_numbers])

        parts = []
        step = max(1, MAX_SCORES // numbers.size)
        for first in range(0, rows, step):
            some = slice(first, first + step)
            is_seen = mx.pad(sees_new[some], [(0, 0), (committed, 0)], constant_values=True)
            costs = mx.where(is_seen, -self.backend.index_scores(queries[some], groups), mx.inf)
            parts.append(mx.sort(numbers[mx.argsort(costs, axis=1)[:, : self.budget]], axis=1))
        in_groups = (mx.concatenate(parts)[..., None] * size + mx.arange(size)).flatten(1)
        complete = (layout.first_index + layout.depths[:, None] + 1) // size
        selected = mx.concatenate([in_groups, complete * size + mx.arange(size - 1)], axis=1)
        return mx.where(complete > self.budget, selected, mx.arange(selected.shape[1]))

    def norm_and_rotate(self, x: mx.array, norm: Norm, positions: mx.array) -> mx.array:
        """Apply the norm and RoPE. MLX's own RoPE has another kernel for one row, which the exact mode cannot allow."""
        return self.rope.rotate_pairs(self.backend.rms_norm(x, norm), positions)
