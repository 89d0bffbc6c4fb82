"""The best-first search that grows a draft tree on the device: its interface, and its reference implementation.

The search runs in expansion steps. In each, the drafter scores the candidate children of a few nodes. The frontier
records each node's best children, and then chooses the nodes of the next step among all the children that are still
*open*, that is, not yet expanded. It chooses by *path score*, the sum of the log-probabilities from the root.

No step reads anything back from the device. The host waits only once, for `Frontier.outputs`.
"""

from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.sampling import largest_k, log_softmax


class ExpansionStep(NamedTuple):
    """The nodes to expand next. Nodes are numbered in the order in which they were chosen, and the root is 0."""

    tokens: mx.array  # [width] int32
    depths: mx.array  # [width] int32
    mask: mx.array  # [width, nodes so far] bool. It is true for each node's ancestors and for the node itself.


class Expansions(NamedTuple):
    """The result of a search, on the host. Child `c` of node `n` has the number `n * children + c`.

    A step always has its full width. If too few children were open, it was filled with padding nodes.
    """

    child_numbers: np.ndarray  # [nodes]. The child that became this node, or -1 for the root and for padding.
    tokens: np.ndarray  # [nodes, children]
    logprobs: np.ndarray  # [nodes, children]. Each is conditional on its node.


def rescore(queries: mx.array, vectors: mx.array, logits: mx.array, depths: mx.array) -> mx.array:
    """Return log-probabilities `[nodes, pool]` from the pool's logits at each node's depth, plus `vector . query`.

    `queries` is `[nodes, dim]`, `vectors` is `[depths, pool, dim]`, `logits` is `[depths, pool]` and `depths` is
    `[nodes]`.
    """
    corrections = (vectors[depths] @ queries[:, :, None])[:, :, 0]
    return log_softmax(logits[depths] + corrections)


class Frontier(Protocol):
    """The state of one search: the nodes that have been expanded, and their best children."""

    step: ExpansionStep  # The nodes whose candidates the drafter must score next.

    def grow(self, logprobs: mx.array, width: int) -> None:
        """Record the best children of the nodes in `step`, and replace `step` with the best open children.

        Args:
            logprobs: `[nodes in step, pool]`, the log-probability of each candidate child of each node.
            width: The number of nodes in the next step, or 0 if this step is the last.
        """

    @property
    def outputs(self) -> list[mx.array]:
        """The arrays that `read` needs. Evaluating them runs all steps so far."""

    def read(self) -> Expansions:
        """Return all that was recorded. Call it after the last step, when `outputs` have been evaluated."""


def _root_step(root: int) -> ExpansionStep:
    return ExpansionStep(tokens=mx.array([root]), depths=mx.array([0]), mask=mx.array([[True]]))


class ReferenceFrontier:
    """The reference implementation of `Frontier`. `Backend.frontier` describes the arguments."""

    def __init__(self, root: int, pool_ids: mx.array, children: int, capacity: int) -> None:
        self.step = _root_step(root)
        self._pool_ids = pool_ids
        self._children = children
        self._capacity = capacity
        self._step_scores = mx.array([0.0])  # The path score of each node in `step`.

        # These have one entry for each node.
        self._child_numbers = mx.array([-1])
        self._depths = self.step.depths
        self._masks = mx.eye(1, capacity, dtype=mx.bool_)

        # These have one entry for each recorded child.
        self._tokens = mx.zeros((0,), mx.int32)
        self._logprobs = mx.zeros((0,))
        self._open_scores = mx.zeros((0,))  # The path score while the child is open, and otherwise minus infinity.

    def grow(self, logprobs: mx.array, width: int) -> None:
        depths = self.step.depths[:, None]
        indices, best_logprobs = largest_k(logprobs, self._children)
        # A child at the greatest depth has no candidates of its own, so it is never open.
        has_candidates = depths + 1 < self._pool_ids.shape[0]
        scores = mx.where(has_candidates, self._step_scores[:, None] + best_logprobs, -mx.inf)
        self._tokens = mx.concatenate([self._tokens, self._pool_ids[depths, indices].flatten()])
        self._logprobs = mx.concatenate([self._logprobs, best_logprobs.flatten()])
        self._open_scores = mx.concatenate([self._open_scores, scores.flatten()])
        if width:
            self._choose_next_step(width)

    def _choose_next_step(self, width: int) -> None:
        """Turn the `width` open children with the best path scores into nodes, and make them the next step."""
        node_count = self._child_numbers.size
        child_count = self._open_scores.size
        padded_scores = mx.pad(self._open_scores, (0, max(0, width - child_count)), constant_values=-mx.inf)
        chosen, self._step_scores = largest_k(padded_scores, width)
        chosen = mx.minimum(chosen, child_count - 1)  # A padding node needs a valid index too.
        is_real = self._step_scores > -mx.inf

        parents = chosen // self._children
        depths = mx.where(is_real, self._depths[parents] + 1, 0)
        sees_ancestors = self._masks[parents] & is_real[:, None]
        sees_itself = mx.eye(width, self._capacity, k=node_count, dtype=mx.bool_)
        masks = sees_ancestors | sees_itself

        self._open_scores[chosen] = -mx.inf
        self._child_numbers = mx.concatenate([self._child_numbers, mx.where(is_real, chosen, -1)])
        self._depths = mx.concatenate([self._depths, depths])
        self._masks = mx.concatenate([self._masks, masks])
        self.step = ExpansionStep(self._tokens[chosen], depths, masks[:, : node_count + width])

    @property
    def outputs(self) -> list[mx.array]:
        return [self._child_numbers, self._tokens, self._logprobs]

    def read(self) -> Expansions:
        return Expansions(
            child_numbers=np.array(self._child_numbers),
            tokens=np.array(self._tokens).reshape(-1, self._children),
            logprobs=np.array(self._logprobs).reshape(-1, self._children),
        )


class TableFrontier:
    """The base of the CPU and Metal frontiers, whose `grow` kernels keep the whole search in one table.

    The table is `[capacity, 1 + children, 3]` int32, with floats stored as their bits. A node's first triple is
    (origin, depth, path score). Each of its children then has (token, log-probability, path score while open).
    """

    def __init__(self, root: int, pool_ids: mx.array, children: int, capacity: int) -> None:
        self.step = _root_step(root)
        self._pool_ids = pool_ids
        self._expanded_count = 0  # The number of nodes whose children have been recorded.
        table = np.zeros((capacity, 1 + children, 3), np.int32)
        table[0, 0, 0] = -1  # The root has no origin.
        self._table = mx.array(table)

    @property
    def outputs(self) -> list[mx.array]:
        return [self._table]

    def read(self) -> Expansions:
        table = np.array(self._table)[: self._expanded_count]
        return Expansions(
            child_numbers=table[:, 0, 0], tokens=table[:, 1:, 0], logprobs=table.view(np.float32)[:, 1:, 1]
        )
