"""The one tree builder: waves on the device with no read-back between them, then merging and pruning."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import mlx.core as mx

from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import Wave

MAX_CHILDREN = 8
SUBMIT_EVERY = 2  # waves


@dataclass(slots=True, eq=False)
class Candidate:
    token: int
    logprob: float = 0.0  # given the parent
    children: list["Candidate"] = field(default_factory=list)


def grow(
    backend: Backend, root: int, pool_ids: mx.array, score: Callable[[Wave], mx.array], size: int, exact: bool
) -> Candidate:
    """Candidates for a tree of `size` nodes, from one wave for each row of `pool_ids [depths, pool]`.

    The best tree needs `size - 1` expansions. With a wave for each it is found one node at a time. With fewer
    waves, each expands twice its share; or with `exact`, as many nodes as could possibly be needed.
    """
    waves, pool = pool_ids.shape
    width = 1
    if 1 < waves < size - 1:
        width = size - 2 if exact else 2 * (size - 2) // (waves - 1)
    children = min(pool, size - 1 if exact or waves == 1 else min(size - 1, MAX_CHILDREN))
    frontier = backend.frontier(root, pool_ids, children, 1 + (waves - 1) * width)
    for wave in range(waves):
        frontier.grow(score(frontier.wave), width if wave < waves - 1 else 0)
        if wave % SUBMIT_EVERY == 0:
            backend.submit(frontier.wave.tokens)

    origins, tokens, logprobs = (table.tolist() for table in frontier.read())
    top = Candidate(root)
    families: list[list[Candidate]] = []
    for node, origin in enumerate(origins):
        families.append(list(map(Candidate, tokens[node], logprobs[node])))
        if node == 0 or origin >= 0:
            (families[origin // children][origin % children] if node else top).children = families[-1]
    return top


def merge(root: Candidate, chain: Sequence[tuple[int, float]]) -> None:
    """Add a chain from another source. Where it has probability `p`, the other candidates share `1 - p`."""
    node = root
    for token, logprob in chain:
        probability = math.exp(logprob)
        for sibling in node.children:
            sibling.logprob += math.log1p(-probability)
        same = next((child for child in node.children if child.token == token), None)
        if same is None:
            same = Candidate(token, -math.inf)
            node.children.append(same)
        same.logprob = math.log(math.exp(same.logprob) + probability)
        node = same


def prune(root: Candidate, size: int) -> Tree:
    """The `size` likeliest paths. They are listed depth first, so the likeliest needs no move at commit."""
    kept: dict[Candidate, list[Candidate]] = {}
    order = count()
    heap: list[tuple[float, int, Candidate, Candidate | None]] = [(0.0, next(order), root, None)]
    while heap and len(kept) < size:
        cost, _, node, parent = heapq.heappop(heap)
        kept[node] = []
        if parent is not None:
            kept[parent].append(node)
        for child in node.children:
            if child.logprob > -math.inf:  # nor NaN, which a drafter that overflows would give
                heapq.heappush(heap, (cost - child.logprob, next(order), child, node))

    tree, stack = Tree([], [], []), [(root, -1)]
    while stack:
        node, parent_index = stack.pop()
        stack += [(child, len(tree)) for child in reversed(kept[node])]
        tree.tokens.append(node.token)
        tree.parents.append(parent_index)
        tree.logprobs.append(node.logprob)
    return tree
