"""The steps of a wave of tree building, as plain-MLX twins. None of them reads anything back."""

from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.sampling import best_of, log_softmax


class ExpansionStep(NamedTuple):
    """The nodes to expand next. Nodes are numbered in the order in which they were opened."""

    tokens: mx.array  # [width] int32
    depths: mx.array  # [width] int32
    mask: mx.array  # [width, nodes so far] bool: each node's ancestors and itself


class Expansions(NamedTuple):
    """A finished frontier, on the host. Child `c` of node `n` has the number `n * children + c`."""

    origins: np.ndarray  # [nodes]: the child that each node opened; -1 for the root and for spare nodes
    tokens: np.ndarray  # [nodes, children]
    logprobs: np.ndarray  # [nodes, children], given the node


def rescore(queries: mx.array, vectors: mx.array, logits: mx.array, depths: mx.array) -> mx.array:
    """Log-probabilities `[nodes, pool]`: the pool's logits at each node's depth, plus `vector . query`.

    `queries` is `[nodes, H]`, `vectors` is `[depths, pool, H]` and `logits` is `[depths, pool]`.
    """
    return log_softmax(logits[depths] + (vectors[depths] @ queries[:, :, None])[:, :, 0])


class Frontier(Protocol):
    """The nodes that have been expanded, and their best children."""

    step: ExpansionStep

    def grow(self, logprobs: mx.array, width: int) -> None:
        """Record the wave's children from `logprobs [wave, pool]`, and make the best `width` the next wave."""

    def read(self) -> Expansions: ...


class ReferenceFrontier:
    """The twin of the `grow` kernel."""

    def __init__(self, root: int, pool_ids: mx.array, children: int, capacity: int) -> None:
        self.step = ExpansionStep(mx.array([root]), mx.array([0]), mx.array([[True]]))
        self._pool_ids, self._children, self._capacity = pool_ids, children, capacity
        self._scores = mx.array([0.0])  # of the wave's paths
        self._origins, self._depths = mx.array([-1]), self.step.depths
        self._visible = mx.eye(1, capacity, dtype=mx.bool_)
        self._open = mx.zeros((0,))  # each child's path score, until it is opened
        self._tokens, self._logprobs = mx.zeros((0,), mx.int32), mx.zeros((0,))

    def grow(self, logprobs: mx.array, width: int) -> None:
        depths = self.step.depths[:, None]
        indices, best = best_of(logprobs, self._children)
        scores = mx.where(depths + 1 < self._pool_ids.shape[0], self._scores[:, None] + best, -mx.inf)
        self._tokens = mx.concatenate([self._tokens, self._pool_ids[depths, indices].flatten()])
        self._logprobs = mx.concatenate([self._logprobs, best.flatten()])
        self._open = mx.concatenate([self._open, scores.flatten()])
        if width:
            self._open_best(width)

    def _open_best(self, width: int) -> None:
        known = self._origins.size
        spare = max(0, width - self._open.size)
        picks, self._scores = best_of(mx.pad(self._open, (0, spare), constant_values=-mx.inf), width)
        picks = mx.minimum(picks, self._open.size - 1)
        live, parents = self._scores > -mx.inf, picks // self._children
        depths = mx.where(live, self._depths[parents] + 1, 0)
        visible = self._visible[parents] & live[:, None] | mx.eye(width, self._capacity, known, dtype=mx.bool_)
        self._open[picks] = -mx.inf
        self._origins = mx.concatenate([self._origins, mx.where(live, picks, -1)])
        self._depths = mx.concatenate([self._depths, depths])
        self._visible = mx.concatenate([self._visible, visible])
        self.step = ExpansionStep(self._tokens[picks], depths, visible[:, : known + width])

    def read(self) -> Expansions:
        mx.eval(self._origins, self._tokens, self._logprobs)
        tokens, logprobs = (np.array(a).reshape(-1, self._children) for a in (self._tokens, self._logprobs))
        return Expansions(np.array(self._origins), tokens, logprobs)


class TableFrontier:
    """The one table in which the `grow` kernels keep a frontier, with floats stored as their bits.

    Each node has (origin, depth, path score), and then for each child (token, logprob, path score while open).
    """

    def __init__(self, root: int, pool_ids: mx.array, children: int, capacity: int) -> None:
        self.step = ExpansionStep(mx.array([root]), mx.array([0]), mx.array([[True]]))
        self._pool_ids, self._known = pool_ids, 0
        table = np.zeros((capacity, 1 + children, 3), np.int32)
        table[0, 0, 0] = -1
        self._table = mx.array(table)

    def read(self) -> Expansions:
        table = np.array(self._table)[: self._known]
        return Expansions(table[:, 0, 0], table[:, 1:, 0], table.view(np.float32)[:, 1:, 1])
