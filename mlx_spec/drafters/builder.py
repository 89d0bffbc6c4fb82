"""The one tree builder. It grows candidates in expansion steps on the device, and reads them back only at the end.

Each step takes the likeliest nodes that have not been expanded, and asks the drafter to score their children.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.engine.tree import Origin
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import Expansions, ExpansionStep

MAX_CHILDREN = 8
POOL_SIZE = 32  # the tokens that are considered as a node's children, unless the drafter has its own number
SUBMIT_EVERY = 2  # expansion steps


@dataclass(slots=True, eq=False)
class Candidate:
    """A node that may become part of the draft tree. `logprob` is its log-probability given its parent."""

    token: int
    logprob: float = 0.0
    origin: Origin = Origin()  # noqa: RUF009 - it is immutable
    children: list["Candidate"] = field(default_factory=list)


class PerNodeScorer(NamedTuple):
    """Scores children for a drafter in which each node has a candidate pool of its own.

    Attributes:
        max_depth: The greatest depth of a child.
        pool_size: The number of candidates for each node.
        score: Called for each expansion step in turn. Its second argument `[nodes]` numbers each node's parent among
            the nodes of all earlier steps, and is None for the root. It returns the children's ids in the target's
            vocabulary and their log-probabilities, both `[nodes, pool_size]`. A step may mix depths, and may be filled
            up with padding nodes, whose results are ignored.
        may_branch: Whether the drafter can follow a tree, and not only a chain.
    """

    max_depth: int
    pool_size: int
    score: Callable[[ExpansionStep, mx.array | None], tuple[mx.array, mx.array]]
    may_branch: bool = True


class PerDepthScorer(NamedTuple):
    """Scores children for a drafter in which all nodes of one depth share a candidate pool, as in DFlash.

    Attributes:
        ids: `[depths, pool]`, the token ids of each depth's pool.
        score: Called for each expansion step in turn. It returns log-probabilities `[nodes, pool]`.
    """

    ids: mx.array
    score: Callable[[ExpansionStep], mx.array]

    def per_node(self) -> PerNodeScorer:
        """Return the same scorer in the more general form."""
        max_depth, pool_size = self.ids.shape
        return PerNodeScorer(max_depth, pool_size, lambda step, _: (self.ids[step.depths], self.score(step)))


Scorer = PerDepthScorer | PerNodeScorer


def grow(backend: Backend, root: int, scorer: Scorer, size: int, exhaustive: bool, chain: bool) -> Candidate:
    """Grow the candidates for a tree by a best-first search.

    There are as many steps as the scorer's greatest depth. Each expands the likeliest open nodes, at any depth.

    The best tree of `size` nodes needs `size - 1` expansions. If there are that many steps, each expands one node.
    Otherwise the first step expands the root, and the other `steps - 1` share the remaining `size - 2` expansions. Each
    then does twice its share, since some of its nodes will turn out not to be needed.

    Args:
        backend: Runs the steps.
        root: The root's token.
        scorer: Gives the probabilities of each node's children.
        size: The number of nodes that the tree will be pruned to, the root included.
        exhaustive: Expand every node that could possibly be needed, so that the very best tree is found.
        chain: Follow only the best child of each node.

    Returns:
        The root, from which all candidates can be reached.
    """
    if isinstance(scorer, PerDepthScorer):
        steps, pool_size = scorer.ids.shape
    else:
        steps = scorer.max_depth
        pool_size = scorer.pool_size
        chain = chain or not scorer.may_branch

    width = 1
    if 1 < steps < size - 1 and not chain:
        width = size - 2 if exhaustive else 2 * (size - 2) // (steps - 1)
    children = 1 if chain else min(pool_size, size - 1)
    if steps > 1 and not exhaustive:
        children = min(children, MAX_CHILDREN)

    if isinstance(scorer, PerDepthScorer):
        return _link_candidates(root, _expand(backend, root, scorer, children, width))
    return _link_candidates(root, _expand_per_node(backend, root, scorer, children, width))


def _expand(backend: Backend, root: int, scorer: PerDepthScorer, children: int, width: int) -> Expansions:
    """Run the expansion steps. The first expands the root, and each later one expands `width` nodes."""
    steps = scorer.ids.shape[0]
    capacity = 1 + (steps - 1) * width
    frontier = backend.frontier(root, scorer.ids, children, capacity)
    for index in range(steps):
        next_width = width if index < steps - 1 else 0
        frontier.grow(scorer.score(frontier.step), next_width)
        if index % SUBMIT_EVERY == 0:
            backend.submit(frontier.step.tokens)
    return frontier.read()


def _expand_per_node(backend: Backend, root: int, scorer: PerNodeScorer, children: int, width: int) -> Expansions:
    """Do what `_expand` does, for a scorer whose pools are not known in advance.

    The frontier needs one pool for each depth. So it gets the column numbers 0, 1, 2 and so on in place of token ids,
    and each node's own pool translates those into tokens.
    """
    pools: list[mx.array] = []  # the token ids [nodes, pool] of each step so far

    def score(step: ExpansionStep) -> mx.array:
        parents = None
        if pools:
            earlier_pools = mx.concatenate(pools)
            earlier_nodes = earlier_pools.shape[0]
            # A node's parent is the ancestor with the highest number.
            parents = mx.argmax(step.mask[:, :earlier_nodes] * mx.arange(earlier_nodes), axis=1)
            step = step._replace(tokens=earlier_pools[parents, step.tokens])
        ids, logprobs = scorer.score(step, parents)
        pools.append(ids)
        return logprobs

    columns = mx.array(np.tile(np.arange(scorer.pool_size, dtype=np.int32), (scorer.max_depth, 1)))
    expansions = _expand(backend, root, PerDepthScorer(columns, score), children, width)
    tokens = np.take_along_axis(np.array(mx.concatenate(pools)), expansions.tokens, axis=1)
    return expansions._replace(tokens=tokens)


def _link_candidates(root_token: int, expansions: Expansions) -> Candidate:
    """Turn the frontier's arrays into linked candidates, and return their root."""
    tokens = expansions.tokens.tolist()
    logprobs = expansions.logprobs.tolist()
    children_per_node = expansions.tokens.shape[1]
    root = Candidate(root_token)
    children_of: list[list[Candidate]] = []
    for node, child_number in enumerate(expansions.child_numbers.tolist()):
        children = list(map(Candidate, tokens[node], logprobs[node]))
        children_of.append(children)
        if node == 0:
            root.children = children
        elif child_number >= 0:  # Otherwise the node only filled a step that had too few real ones.
            parent, child = divmod(child_number, children_per_node)
            children_of[parent][child].children = children
    return root
