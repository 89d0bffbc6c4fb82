"""From the probabilities that the drafters claim to the chances that the target's picks bear out."""

import math
from bisect import bisect
from dataclasses import dataclass, replace

from mlx_spec.engine.tree import Tree

BANDS = (0.08, 0.25, 0.5, 0.75, 0.92)  # of claimed probability
SHORT_MEMORY, LONG_MEMORY = 10.0, 80.0  # proposals that a band's record is worth: when stale, and at most
FADING = 0.96  # for each round without the drafter
SUREST = 0.995


@dataclass
class _Record:
    claimed: float  # the mean
    right: float  # the share
    weight: float = SHORT_MEMORY


class Calibration:
    def __init__(self) -> None:
        self._records: dict[tuple[str, int], _Record] = {}
        self._followed: tuple[Tree, int] | None = None

    def for_new_reply(self) -> "Calibration":
        other = Calibration()
        other._records = {key: replace(r, weight=min(r.weight, 2 * SHORT_MEMORY)) for key, r in self._records.items()}
        return other

    def fade(self) -> None:
        for record in self._records.values():
            record.weight = max(SHORT_MEMORY, record.weight * FADING)

    def _record(self, source: str, claimed: float) -> _Record:
        key = source, bisect(BANDS, claimed)
        if key not in self._records:
            self._records[key] = _Record(max(claimed, 0.03), max(claimed, 0.03))
        return self._records[key]

    def chances(self, tree: Tree) -> list[float]:
        """That each node is accepted. Each is below its parent's."""
        chances = [1.0]
        for node in range(1, len(tree)):
            claimed = math.exp(tree.logprobs[node])
            record = self._record(tree.origin(node).source, claimed)
            chances.append(chances[tree.parents[node]] * min(SUREST, claimed * record.right / record.claimed))
        return chances

    def follow(self, tree: Tree) -> None:
        """Judge this tree by the next tokens, whether or not all of it is verified."""
        if len(tree) > 1:
            self._followed = tree, 0

    def learn(self, token: int) -> None:
        if self._followed is None:
            return
        (tree, node), self._followed = self._followed, None
        for child in tree.children(node):
            claimed, is_right = math.exp(tree.logprobs[child]), tree.tokens[child] == token
            record = self._record(tree.origin(child).source, claimed)
            record.weight = min(record.weight + 1, LONG_MEMORY)
            record.claimed += (claimed - record.claimed) / record.weight
            record.right += (is_right - record.right) / record.weight
            if is_right:
                self._followed = tree, child
