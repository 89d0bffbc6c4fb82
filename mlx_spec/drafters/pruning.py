"""On the host: other sources join the drafter's candidates, and the likeliest become the tree."""

import heapq
import math
from collections.abc import Sequence
from itertools import count

from mlx_spec.drafters.builder import Candidate
from mlx_spec.engine.protocols import DraftRequest, GrammarMatcher
from mlx_spec.engine.tree import GRAMMAR, Origin, Tree

FORCED = math.log(0.99)
HOPELESS = -math.log(0.01)  # a path that no machine would pay a row for


def merge(root: Candidate, chain: Sequence[tuple[int, float]], source: str) -> None:
    """Add a chain from a source that costs nothing. Where it has probability `p`, the others share `1 - p`."""
    node = root
    for token, logprob in chain:
        probability, same = math.exp(logprob), None
        for sibling in node.children:
            sibling.logprob += math.log1p(-probability)
            same = sibling if sibling.token == token else same
        if same is None:
            same = Candidate(token, -math.inf)
            node.children.append(same)
        before = math.exp(same.logprob)
        same.logprob = math.log(before + probability)
        same.origin = Origin(source if probability * (1 - probability) >= before else same.origin.source, probability)
        node = same


def _obey(node: Candidate, guide: GrammarMatcher) -> None:
    """The children that the grammar forbids give their share to the others."""
    allowed = [child for child in node.children if guide.allows(child.token)]
    lost = sum(math.exp(child.logprob) for child in node.children if child not in allowed)
    for child in allowed:
        child.logprob = min(0.0, child.logprob - math.log1p(-min(lost, 0.9)))
    node.children = allowed
    if (forced := guide.forced()) is not None:
        merge(node, [(forced, FORCED)], GRAMMAR)


def prune(root: Candidate, wanted: DraftRequest, size: int) -> Tree:
    """The `size` likeliest paths. They are listed depth first, so the likeliest needs no move at commit."""
    kept: dict[Candidate, list[Candidate]] = {}
    order, limit = count(), math.inf if wanted.effort is None else HOPELESS
    heap: list[tuple[float, int, Candidate, Candidate | None, int, GrammarMatcher | None]] = [
        (0.0, -1, root, None, 0, None)
    ]
    while heap and len(kept) < size:
        cost, _, node, parent, depth, guide = heapq.heappop(heap)
        kept[node] = []
        if parent is not None:
            kept[parent].append(node)
        if depth == wanted.max_depth or len(kept) == size:
            continue
        if wanted.guide is not None:
            if (guide := wanted.guide if guide is None else guide.after(node.token)) is None:
                continue
            _obey(node, guide)
            size = min(wanted.size, size + any(child.origin.source == GRAMMAR for child in node.children))
        children = [child for child in node.children if cost - child.logprob < limit]  # nor NaN, from an overflow
        for child in heapq.nlargest(1, children, key=lambda child: child.logprob) if wanted.chain else children:
            heapq.heappush(heap, (cost - child.logprob, next(order), child, node, depth + 1, guide))

    tree, stack = Tree([], [], [], []), [(root, -1)]
    while stack:
        node, parent_index = stack.pop()
        stack += [(child, len(tree)) for child in reversed(kept[node])]
        tree.tokens.append(node.token)
        tree.parents.append(parent_index)
        tree.logprobs.append(node.logprob)
        tree.origins.append(node.origin)
    return tree
