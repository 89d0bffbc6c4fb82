"""A small language model as the drafter. It may be any model that verifies trees or chains."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_spec.drafters.builder import POOL, PerNodeScorer
from mlx_spec.engine.loop import prefill
from mlx_spec.engine.protocols import DraftRequest, TreeTarget, VerifyInput
from mlx_spec.engine.settings import SequenceSettings
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.frontier import ExpansionStep

DEEPEST = 6  # each depth costs a pass


@dataclass(frozen=True)
class SmallModelDrafter:
    model: TreeTarget
    vocab_size: int  # the target's, which may be padded to another size
    deepest: int = DEEPEST
    target_layer_ids: Sequence[int] = ()

    def start(self) -> "SmallModelState":
        return SmallModelState(self, SequenceState(self.model, None))


class SmallModelState:
    def __init__(self, drafter: SmallModelDrafter, context: SequenceState) -> None:
        self._drafter, self._context = drafter, context

    @property
    def nbytes(self) -> int:
        return self._context.nbytes

    def fork(self) -> "SmallModelState":
        return SmallModelState(self._drafter, self._context.fork())

    def rewind(self, length: int) -> None:
        if length < len(self._context.tokens):
            if self._context.cache.can_rewind:
                self._context.rewind(length)
            else:
                self._context = SequenceState(self._drafter.model, None)

    def observe(self, features: mx.array, final: mx.array) -> None:
        """It reads the tokens themselves."""

    def prepare(self, tokens: Sequence[int], wanted: DraftRequest) -> PerNodeScorer:
        """The model takes its trees from the host, so here each wave is read back, and verified with those before."""
        model, context, step_size = self._drafter.model, self._context, SequenceSettings.prefill_step_size
        known = min(model.vocab_size, self._drafter.vocab_size)
        unread = [min(token, known - 1) for token in tokens[len(context.tokens) :]]
        prefill(model, context, unread[:-POOL], step_size)
        tree, pool = Tree.chain(unread[-1:]), min(known, max(wanted.size, POOL))
        branches = context.cache.may_branch(len(unread) + 2 * wanted.size)

        def step(wave: ExpansionStep, parents: mx.array | None) -> tuple[mx.array, mx.array]:
            if parents is None:
                chain = Tree.chain(unread[-POOL:])
                (verified,) = model.verify([VerifyInput(context.cache, chain, 1)])
                path = range(len(chain) - 1)
            else:
                mx.eval(wave.tokens, parents)
                tree.tokens.extend(map(int, wave.tokens))
                tree.parents.extend(map(int, parents))
                (verified,) = model.verify([VerifyInput(context.cache, chain := tree, parents.size)])
                path = range(0)
            best = model.backend.top_k(verified.logits[:, :known], pool)
            mx.eval(best)  # before the commit, which kernels carry out in place
            context.commit(chain, verified, path)
            return best

        return PerNodeScorer(min(wanted.max_depth, self._drafter.deepest), pool, step, branches)
