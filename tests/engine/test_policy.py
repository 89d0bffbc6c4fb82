"""`tree_size="auto"` on a fake clock: a machine is two cost curves, and a drafter is right with some chance."""

import math
import random

import pytest

from mlx_spec.engine.tree import LOOKUP, Origin, Tree
from mlx_spec.engine.tree_size.policy import PolicyHistory, TreeSizePolicy, cut_trees

CPU = (lambda rows: 1 + 0.04 * (rows - 1) + 0.16 * max(rows - 3, 0), lambda nodes: 0.1 + 0.02 * min(nodes, 8))
CLIFF = (lambda rows: 1.0 + 0.1 * (rows > 1) + 2.5 * (rows > 8), lambda nodes: 0.2)
ROOMY = (lambda rows: 1 + 0.004 * rows, lambda nodes: 0.2)
HOPELESS = (lambda rows: float(rows), lambda nodes: 0.3)


class World:
    def __init__(self, machine, users=1, usual=4):
        self.machine, self.rng, self.experience = machine, random.Random(0), PolicyHistory()
        self.policies, self.sizes = [TreeSizePolicy(self.experience, usual) for _ in range(users)], []

    def timed(self, seconds):
        return seconds * self.rng.uniform(0.95, 1.05) * (3 if self.rng.random() < 0.02 else 1)

    def run(self, rounds, right, claimed=None, copied=0):
        """Tokens a second, in units of plain decoding. The right token is always 1."""
        (verify, draft), costs, tokens, seconds = self.machine, self.experience.costs, 0, 0.0
        self.sizes = []
        for _ in range(rounds):
            trees = []
            for policy in self.policies:
                nodes = policy.choose_draft_budget()
                if nodes > 1:
                    costs.record_draft(nodes, self.timed(draft(nodes)))
                    seconds += draft(nodes)
                nodes, origin = (copied + 1, Origin(LOOKUP, right)) if copied else (nodes, Origin())
                logprobs = [0.0] + [math.log(claimed or right)] * (nodes - 1)
                trees.append(Tree([1] * nodes, list(range(-1, nodes - 1)), logprobs, [origin] * nodes))
            trees = cut_trees(self.policies, trees, 0)
            self.sizes.append(rows := sum(map(len, trees)))
            costs.record_verify(rows, self.timed(verify(rows)))
            seconds += verify(rows)
            for policy, tree in zip(self.policies, trees, strict=True):
                for _ in tree.tokens:
                    tokens += 1
                    policy.calibration.observe(token := int(self.rng.random() < right))
                    if not token:
                        break
        return tokens / seconds * verify(len(self.policies)) / len(self.policies)


def best_fixed(machine, right):
    verify, draft = machine
    return max(1, *((1 - right**n) / (1 - right) * verify(1) / (verify(n) + draft(n)) for n in range(2, 33)))


@pytest.mark.parametrize("machine", [CPU, CLIFF, ROOMY, HOPELESS], ids=["cpu", "cliff", "roomy", "hopeless"])
@pytest.mark.parametrize(("right", "claimed"), [(0.9, 0.9), (0.7, 0.7), (0.4, 0.95), (0.9, 0.4), (0.02, 0.9)])
def test_it_comes_close_to_the_best_fixed_size_whatever_the_drafter_claims(machine, right, claimed):
    world = World(machine)
    world.run(150, right, claimed)
    assert world.run(1500, right, claimed) > 0.91 * best_fixed(machine, right)


def test_it_stops_at_a_cliff():
    world = World(CLIFF)
    world.run(150, 0.9)
    world.run(300, 0.9)
    assert world.sizes.count(8) > 0.7 * len(world.sizes)


@pytest.mark.parametrize("machine", [CPU, CLIFF], ids=["cpu", "cliff"])
def test_a_drafter_that_goes_bad_costs_next_to_nothing_and_is_taken_back_when_it_recovers(machine):
    world = World(machine)
    world.run(200, 0.9)
    world.run(200, 0.0, claimed=0.9)
    assert world.run(600, 0.0, claimed=0.9) > 0.98
    world.run(150, 0.9)
    assert world.run(400, 0.9) > 0.88 * best_fixed(machine, 0.9)


def test_it_follows_a_cost_curve_that_changes_with_the_context():
    world = World(ROOMY)
    world.run(300, 0.8)
    for world.machine in (CPU, ROOMY):
        world.run(500, 0.8)
        assert world.run(600, 0.8) > 0.88 * best_fixed(world.machine, 0.8)


def test_a_long_copy_is_verified_whole_and_the_drafter_rests():
    world = World(ROOMY)
    world.run(200, 0.98, copied=31)
    assert world.run(100, 0.98, copied=31) > 15
    assert world.policies[0].draft_budget == 1


def test_trees_shrink_as_the_load_grows_and_the_batch_never_loses():
    per_user = []
    for users in (1, 3, 8):
        world = World(CLIFF, users)
        world.run(200, 0.8)
        assert world.run(300, 0.8) > 0.95
        per_user.append(sum(world.sizes) / 300 / users)
    assert per_user[0] > 2 * per_user[1]
