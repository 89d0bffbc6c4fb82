"""A trained drafter of any kind and lookup together, as the one drafter that the engine sees."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_spec.drafters.builder import Candidate, PerDepthScorer, PerNodeScorer, draw_chain, grow
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.dflash_drafter import Blocks
from mlx_spec.drafters.draft_vocabulary import DraftVocabulary
from mlx_spec.drafters.lookup import Lookup
from mlx_spec.drafters.proposer import Proposer, Stepper, leaning
from mlx_spec.drafters.pruning import merge, prune
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.engine.tree import LOOKUP, Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.sampling import SamplingParams


@dataclass(frozen=True)
class Speculator:
    backend: Backend
    dflash: DFlash | None = None
    weaver: Weaver | None = None
    shortlist: DraftVocabulary | None = None
    stepper: Stepper | None = None  # in place of those three
    lookup: bool = False
    chains: bool = False  # never branch
    exact: bool = False  # as the drafter was published, and its very best tree, whatever that costs

    @property
    def target_layer_ids(self) -> Sequence[int]:
        return (
            self.dflash.config.target_layer_ids
            if self.dflash
            else self.stepper.target_layer_ids
            if self.stepper
            else ()
        )

    def start(self) -> "SpeculatorState":
        if self.dflash is not None:
            shortlist = None if self.exact else self.shortlist
            return SpeculatorState(self, Blocks(self.backend, self.dflash, self.weaver, shortlist, self.exact))
        return SpeculatorState(self, self.stepper.start() if self.stepper else None)


class SpeculatorState:
    def __init__(self, speculator: Speculator, proposer: Proposer | None) -> None:
        self._speculator, self._proposer, self._lookup = speculator, proposer, Lookup()

    @property
    def nbytes(self) -> int:
        return 0 if self._proposer is None else self._proposer.nbytes

    def fork(self) -> "SpeculatorState":
        other = copy.copy(self)
        other._proposer, other._lookup = self._proposer and self._proposer.fork(), Lookup()
        return other

    def rewind(self, length: int) -> None:
        self._lookup = Lookup()
        if self._proposer is not None:
            self._proposer.rewind(length)

    def observe(self, features: mx.array, final: mx.array) -> None:
        if self._proposer is not None:
            self._proposer.observe(features, final)

    def propose(self, tokens: Sequence[int], wanted: DraftRequest) -> Tree:
        wanted = wanted._replace(chain=wanted.chain or self._speculator.chains)
        size = wanted.effort or wanted.size
        root = self._draft(tokens, wanted._replace(size=size, max_depth=min(wanted.max_depth, size - 1)))
        # A sampled chain has to stay as it was drawn.
        if self._speculator.lookup and not (root.children and wanted.dice):
            copied = self._lookup.continuation(tokens, wanted.max_depth)
            merge(root, copied, LOOKUP)
            size = min(wanted.size, size + len(copied))
        return prune(root, wanted, size)

    def _draft(self, tokens: Sequence[int], wanted: DraftRequest) -> Candidate:
        backend, exact, temperature = self._speculator.backend, self._speculator.exact, wanted.sampling.temperature
        if wanted.dice is not None:
            wanted = wanted._replace(sampling=SamplingParams())
        drafter = self._proposer.prepare(tokens, wanted) if self._proposer and wanted.size > 1 else None
        if drafter is None:
            return Candidate(tokens[-1])
        if wanted.dice is not None:
            stepwise = drafter.stepwise() if isinstance(drafter, PerDepthScorer) else drafter
            return draw_chain(backend, tokens[-1], stepwise, temperature, wanted.dice)
        if isinstance(drafter, PerNodeScorer) and temperature:
            drafter = _with_noise(drafter, backend, wanted)
        return grow(backend, tokens[-1], drafter, wanted.size, exact, wanted.chain)


def _with_noise(drafter: PerNodeScorer, backend: Backend, wanted: DraftRequest) -> PerNodeScorer:
    keys = wanted.keys(drafter.depth)

    def step(wave: ExpansionStep, parents: mx.array | None) -> tuple[mx.array, mx.array]:
        ids, logprobs = drafter.step(wave, parents)
        return ids, leaning(backend, ids, logprobs, keys[wave.depths], wanted.sampling.temperature)

    return drafter._replace(step=step)
