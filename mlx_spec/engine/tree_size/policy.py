"""`tree_size="auto"`: how much to draft, and how much of the draft to verify.

Time is priced in tokens, at the rate at which they have been coming. A row or a draft is bought if the tokens
that it is expected to add exceed its price, which in the long run gives most tokens a second.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from mlx_spec.engine.tree import Tree
from mlx_spec.engine.tree_size.calibration import Calibration
from mlx_spec.engine.tree_size.costs import CostModel

DRAFT_BUDGETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # nodes for which a drafter that costs time is run; 1 is not at all
SIZES = frozenset((*range(1, 9), 10, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128))  # few, so that each is timed often
LARGEST_TREE = 32
EXPLORE_EVERY, STALE = 12, 100  # rounds
FIRST_PAUSE, LONGEST_PAUSE = 2, 128  # rounds without the drafter
RETRY_SHARE = 0.01  # of the time, that trying it again may take
RATE = 0.08  # at which averages follow the rounds


@dataclass
class PolicyHistory:
    """What a model's earlier replies have shown. It changes the speed of later ones, and never their text."""

    costs: CostModel = field(default_factory=CostModel)
    last: "TreeSizePolicy | None" = None


class TreeSizePolicy:
    """For one reply."""

    def __init__(self, experience: PolicyHistory, usual_effort: int) -> None:
        last, experience.last = experience.last, self
        self.costs, self._usual = experience.costs, usual_effort
        self.calibration: Calibration = last.calibration.for_new_reply() if last else Calibration()
        # The tokens that each effort adds to the one below, less the price of its rows; and the round that showed it.
        self._added: dict[int, tuple[float, int]] = {e: (a, -8) for e, (a, _) in last._added.items()} if last else {}
        self._tokens: float = last._tokens if last else 1.0  # in a round, and its time, in units of a plain one
        self._time: float = last._time if last else 1.0
        self._pause: float = last._pause if last else FIRST_PAUSE
        self._round, self._retry_at, self._price = 0, 0.0, 0.0
        self.effort = 1

    @property
    def speed_up(self) -> float:
        return max(1.0, self._tokens / self._time)

    @property
    def is_exploring(self) -> bool:
        return self._round % EXPLORE_EVERY == 0

    def choose_effort(self) -> int:
        """For this round's draft."""
        self._round += 1
        efforts = [effort for effort in DRAFT_BUDGETS if effort == 1 or effort in self._added]
        gains = accumulate(self._added[effort][0] if effort > 1 else 0.0 for effort in efforts)
        price = self._price or self.speed_up / max(self.costs.verify(1), 1e-9)
        best = max(zip(efforts, gains, strict=True), key=lambda pair: pair[1] - price * self.costs.draft(pair[0]))[0]
        if not self.costs.is_ready:
            self.effort = 1
        elif best > 1:
            self._pause, self._retry_at = FIRST_PAUSE, self._round + FIRST_PAUSE
            higher = DRAFT_BUDGETS[min(DRAFT_BUDGETS.index(best) + 1, len(DRAFT_BUDGETS) - 1)]
            self.effort = higher if self.is_exploring else best
        elif self._round >= self._retry_at:
            affordable = max(FIRST_PAUSE, price * self.costs.draft(self._usual) / RETRY_SHARE)
            self._retry_at, self._pause = self._round + self._pause, min(2 * self._pause, affordable, LONGEST_PAUSE)
            self.effort = self._usual
        else:
            self.effort = 1
            self.calibration.fade()
        return self.effort

    def review(self, tree: Tree, ranked: list[float], price: float, row_price: Callable[[int], float]) -> None:
        """Work out what each effort up to this one would have earned. `ranked` are the nodes' chances, best first."""
        self._price = price
        if self.effort == 1:
            return
        free = [1.0]
        for node in range(1, len(tree)):
            free.append(free[tree.parents[node]] * tree.origin(node).free)
        earned, earned_free = (
            list(accumulate((total - row_price(n) for n, total in enumerate(accumulate(chances, initial=0.0))), max))
            for chances in (ranked, sorted(filter(None, free[1:]), reverse=True))
        )
        floor = min(earned_free[-1], earned[-1])
        efforts = [effort for effort in DRAFT_BUDGETS if effort <= self.effort]
        gains = [max(floor, earned[min(effort, len(earned)) - 1]) for effort in efforts]
        for effort, (below, gain) in zip(efforts[1:], pairwise(gains), strict=True):
            average, seen = self._added.get(effort, (gain - below, self._round))
            rate = min(0.5, RATE + (self._round - seen - 1) / 50)
            self._added[effort] = average + rate * (gain - below - average), self._round

    def account(self, tokens: float, time: float) -> None:
        self._tokens += RATE / 2 * (tokens - self._tokens)
        self._time += RATE / 2 * (time - self._time)


def cut_trees(policies: Sequence[TreeSizePolicy], trees: Sequence[Tree], other_rows: int) -> list[Tree]:
    """The parts of `trees` that are worth their rows in one pass, which has `other_rows` besides."""
    costs, least = policies[0].costs, len(trees) + other_rows
    for policy, tree in zip(policies, trees, strict=True):
        policy.calibration.follow(tree)
    if not costs.is_ready:
        return [tree.only([0]) for tree in trees]
    chances = [policy.calibration.chances(tree) for policy, tree in zip(policies, trees, strict=True)]
    nodes = sorted((-chance, node, i) for i, own in enumerate(chances) for node, chance in enumerate(own) if node)
    totals = list(accumulate((-negated for negated, _, _ in nodes), initial=0.0))
    plain = costs.verify(least)
    price = sum(policy.speed_up for policy in policies) / plain
    counts = [n for n in range(min(len(nodes), max(SIZES)) + 1) if n in (0, len(nodes)) or least + n in SIZES]
    count = max(counts, key=lambda n: totals[n] - price * costs.verify(least + n))
    # Now and then a neighbouring size is timed again, since costs change with the context.
    near = [n for n in counts if count // 2 - 1 <= n <= 2 * count + 1]
    stalest = min(near, key=lambda n: costs.last_timed(least + n))
    if policies[0].is_exploring and costs.rounds - costs.last_timed(least + stalest) > STALE:
        count = stalest

    time = costs.verify(least + count) + sum(costs.draft(policy.effort) for policy in policies)
    cut = []
    for index, (policy, tree) in enumerate(zip(policies, trees, strict=True)):
        kept = sorted(node for _, node, i in nodes[:count] if i == index)
        rest = least + count - len(kept)

        def row_price(rows: int, rest: int = rest) -> float:
            return price * (costs.verify(rest + rows) - costs.verify(rest))

        policy.review(tree, sorted(chances[index][1:], reverse=True), price, row_price)
        policy.account(1 + totals[count] / len(trees), time / plain)
        cut.append(tree if len(kept) + 1 == len(tree) else tree.only([0, *kept]))
    return cut
