"""The one tree builder: waves on the device with no read-back between them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.engine.tree import Origin
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import Expansions, ExpansionStep
from mlx_spec.kernels.sampling import log_softmax

MAX_CHILDREN = 8
POOL = 32  # tokens that are considered for a node's children, unless the drafter has its own number
SUBMIT_EVERY = 2  # waves


@dataclass(slots=True, eq=False)
class Candidate:
    token: int
    logprob: float = 0.0  # given the parent
    origin: Origin = Origin()  # noqa: RUF009 - it is immutable
    children: list["Candidate"] = field(default_factory=list)


class PerDepthScorer(NamedTuple):
    """A drafter for which all nodes of a depth choose their children among the same tokens."""

    ids: mx.array  # [depths, pool]
    score: Callable[[ExpansionStep], mx.array]  # each wave in turn, to log-probabilities [nodes, pool]

    def stepwise(self) -> "PerNodeScorer":
        depth, pool = self.ids.shape
        return PerNodeScorer(depth, pool, lambda wave, _: (self.ids[wave.depths], self.score(wave)))


class PerNodeScorer(NamedTuple):
    """A drafter for which each node has tokens of its own."""

    depth: int
    pool: int
    # Each wave in turn, and the numbers of its nodes' parents, to ids and log-probabilities, both [nodes, pool].
    step: Callable[[ExpansionStep, mx.array | None], tuple[mx.array, mx.array]]
    branches: bool = True  # or else it can only follow a chain


def grow(
    backend: Backend, root: int, drafter: PerDepthScorer | PerNodeScorer, size: int, exact: bool, chain: bool
) -> Candidate:
    """Candidates for a tree of `size` nodes, from one wave for each depth.

    The best tree needs `size - 1` expansions. With a wave for each it is found one node at a time. With fewer
    waves, each expands twice its share; or with `exact`, as many nodes as could possibly be needed.
    """
    waves, pool = drafter.ids.shape if isinstance(drafter, PerDepthScorer) else drafter[:2]
    width, chain = 1, chain or not (isinstance(drafter, PerDepthScorer) or drafter.branches)
    if 1 < waves < size - 1 and not chain:
        width = size - 2 if exact else 2 * (size - 2) // (waves - 1)
    children = 1 if chain else min(pool, size - 1 if exact or waves == 1 else min(size - 1, MAX_CHILDREN))
    if isinstance(drafter, PerDepthScorer):
        return _candidates(root, _run_waves(backend, root, drafter, children, width))

    tables: list[mx.array] = []  # The frontier deals in columns, and these say which tokens they stand for.

    def score(wave: ExpansionStep) -> mx.array:
        parents = None
        if tables:
            table = mx.concatenate(tables)
            parents = mx.argmax(wave.mask[:, : table.shape[0]] * mx.arange(table.shape[0]), axis=1)
            wave = wave._replace(tokens=table[parents, wave.tokens])
        ids, logprobs = drafter.step(wave, parents)
        tables.append(ids)
        return logprobs

    columns = mx.array(np.tile(np.arange(pool, dtype=np.int32), (waves, 1)))
    found = _run_waves(backend, root, PerDepthScorer(columns, score), children, width)
    return _candidates(
        root, found._replace(tokens=np.take_along_axis(np.array(mx.concatenate(tables)), found.tokens, 1))
    )


def _run_waves(backend: Backend, root: int, drafter: PerDepthScorer, children: int, width: int) -> Expansions:
    waves = drafter.ids.shape[0]
    frontier = backend.frontier(root, drafter.ids, children, 1 + (waves - 1) * width)
    for wave in range(waves):
        frontier.grow(drafter.score(frontier.step), width if wave < waves - 1 else 0)
        if wave % SUBMIT_EVERY == 0:
            backend.submit(frontier.step.tokens)
    return frontier.read()


def _candidates(root: int, found: Expansions) -> Candidate:
    origins, tokens, logprobs = (table.tolist() for table in found)
    top, children = Candidate(root), found.tokens.shape[1]
    families: list[list[Candidate]] = []
    for node, origin in enumerate(origins):
        families.append(list(map(Candidate, tokens[node], logprobs[node])))
        if node == 0 or origin >= 0:
            (families[origin // children][origin % children] if node else top).children = families[-1]
    return top


def draw_chain(
    backend: Backend, root: int, drafter: PerNodeScorer, temperature: float, dice: np.random.Generator
) -> Candidate:
    """A chain that is sampled from the drafter, with the distributions that rejection sampling needs."""
    offers = []

    def step(wave: ExpansionStep, parents: mx.array | None) -> tuple[mx.array, mx.array]:
        ids, logprobs = drafter.step(wave, parents)
        offers.append((ids[0], log_softmax(logprobs[0] / temperature)))
        noisy = offers[-1][1] + mx.array(dice.gumbel(size=(1, drafter.pool)), mx.float32)
        return ids, log_softmax(noisy)

    node = top = grow(backend, root, drafter._replace(step=step), drafter.depth + 1, exact=False, chain=True)
    mx.eval(offers)
    for ids, logprobs in offers:
        node = next(iter(node.children), node)
        node.origin = Origin(drawn_from=(np.array(ids), np.exp(np.array(logprobs, np.float64))))
    return top
