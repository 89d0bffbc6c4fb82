"""DFlash as a drafter: one pass gives a candidate pool for each depth, and a scorer then ranks paths through them.

The scorer is a Weaver if there is one, or else the checkpoint's own path head. With neither, a token's score at a
depth does not depend on the path that leads to it.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_spec.drafters.builder import POOL_SIZE, PerDepthScorer, Scorer
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.draft_vocabulary import DraftVocabulary, DraftVocabularyHead
from mlx_spec.drafters.proposal import add_sampling_noise, propose_tree
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.memory import held_bytes

# A block is cut to the tree's depth, but not below this. Later rows inform the earlier ones, but cost as much as they.
SHORTEST_BLOCK = 8
MAX_BACKLOG = 256  # how many of the target's hidden states may wait for the next draft


@dataclass(frozen=True, eq=False)
class DFlashDrafter:
    """A DFlash model, with the Weaver and the draft vocabulary that go with it."""

    backend: Backend
    dflash: DFlash
    weaver: Weaver | None = None
    vocabulary: DraftVocabulary | None = None

    @property
    def target_layer_ids(self) -> Sequence[int]:
        return self.dflash.config.target_layer_ids

    def start(self) -> "DFlashState":
        return DFlashState(self)


class DFlashState:
    """One sequence's KV caches in the DFlash model. They are filled from the target's hidden states."""

    def __init__(self, drafter: DFlashDrafter) -> None:
        self._drafter = drafter
        self._caches = drafter.dflash.make_caches()
        self._head: DraftVocabularyHead | None = None
        self._backlog: list[mx.array] = []  # auxiliary hidden states that are not in the caches yet
        self._final_hidden: mx.array | None = None  # [1, H]: the target's state from which the root was sampled

    @property
    def nbytes(self) -> int:
        return held_bytes([self, *self._caches])

    def fork(self) -> "DFlashState":
        other = copy.copy(self)
        other._caches = [cache.fork() for cache in self._caches]
        other._backlog = list(self._backlog)
        other._head = None
        return other

    def rewind(self, length: int) -> None:
        self._extend_caches()
        self._head = None
        self._final_hidden = None
        for cache in self._caches:
            cache.rewind(length)

    def observe(self, aux_hidden: mx.array, final_hidden: mx.array) -> None:
        self._backlog.append(aux_hidden)
        self._final_hidden = final_hidden[-1:]
        if sum(part.shape[0] for part in self._backlog) >= MAX_BACKLOG:
            self._extend_caches()
            mx.eval([cache.buffers for cache in self._caches])

    def propose(self, tokens: Sequence[int], request: DraftRequest) -> Tree:
        return propose_tree(self._drafter.backend, tokens, request, self._make_scorer)

    def _extend_caches(self) -> None:
        if self._backlog:
            self._drafter.dflash.extend(self._caches, mx.concatenate(self._backlog))
        self._backlog = []

    def _make_scorer(self, tokens: Sequence[int], request: DraftRequest) -> Scorer | None:
        if self._final_hidden is None:
            return None
        backend = self._drafter.backend
        dflash = self._drafter.dflash
        weaver = self._drafter.weaver
        block_hidden = self._run_block(tokens[-1], request)
        hidden = block_hidden[: request.max_depth]  # [depths, H]
        pool_size = max(request.size, POOL_SIZE)
        if weaver is not None:
            pool_size = weaver.config.pool_size
        elif dflash.markov is not None:
            logits = dflash.logits(hidden)
            return dflash.markov.scorer(hidden, logits, dflash.head_ids, pool_size, not request.as_published)
        elif dflash.selector is not None:
            pool_size = dflash.selector.top_k

        ids, logprobs = self._candidate_pools(tokens, hidden, pool_size, request.as_published)
        backend.submit(ids)
        temperature = request.sampling.temperature
        if temperature > 0:
            logprobs = add_sampling_noise(backend, ids, logprobs, request.noise_keys(ids.shape[0]), temperature)
        if weaver is not None:
            return PerDepthScorer(ids, weaver.scorer(self._final_hidden, block_hidden, ids, logprobs))
        if dflash.selector is not None:
            return PerDepthScorer(ids, dflash.selector.scorer(hidden, ids, logprobs))
        return PerDepthScorer(ids, lambda step: logprobs[step.depths])

    def _run_block(self, root: int, request: DraftRequest) -> mx.array:
        """Run DFlash, and return the hidden states `[rows, H]` that predict the tokens after the root."""
        dflash = self._drafter.dflash
        weaver = self._drafter.weaver
        self._extend_caches()
        rows = dflash.config.block_size
        if not request.as_published:
            rows = min(rows, max(SHORTEST_BLOCK, request.max_depth + 1))
        hidden = dflash.block(self._caches, root, rows)[dflash.config.first_row :]
        return hidden if weaver is None else hidden[: weaver.config.max_depth]

    def _candidate_pools(
        self, tokens: Sequence[int], hidden: mx.array, pool_size: int, whole_vocabulary: bool
    ) -> tuple[mx.array, mx.array]:
        """Return the ids and the log-probabilities of each row's likeliest tokens, both `[depths, pool]`."""
        dflash = self._drafter.dflash
        head = None if whole_vocabulary else self._draft_head(tokens)
        if head is None:
            logits = dflash.logits(hidden)
            column_ids = dflash.head_ids
        else:
            logits = dflash.config.finish_logits(head(hidden))
            column_ids = head.ids
        columns, logprobs = self._drafter.backend.top_k(logits, min(pool_size, logits.shape[1]))
        ids = columns if column_ids is None else column_ids[columns]
        return ids, logprobs

    def _draft_head(self, tokens: Sequence[int]) -> DraftVocabularyHead | None:
        """Return the head over the draft vocabulary, or None if there is none that suits this text."""
        if self._drafter.vocabulary is None:
            return None
        if self._head is None:
            self._head = DraftVocabularyHead(self._drafter.vocabulary)
        self._head.update(tokens)
        return self._head if self._head.suits_text else None
