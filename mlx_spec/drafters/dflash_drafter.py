"""A DFlash's state for one sequence, and whatever scores its block: a Weaver, its own head, or the rows alone."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from mlx_spec.drafters.builder import POOL, PerDepthScorer, PerNodeScorer
from mlx_spec.drafters.dflash import DFlash
from mlx_spec.drafters.draft_vocabulary import DraftVocabulary, DraftVocabularyHead
from mlx_spec.drafters.proposer import UNREAD_LIMIT, leaning
from mlx_spec.drafters.weaver import Weaver
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.memory import held_bytes

SHORTEST_BLOCK = 8  # rows beyond the tree's depth still inform those before them, but cost as much


class Blocks:
    def __init__(
        self, backend: Backend, dflash: DFlash, weaver: Weaver | None, shortlist: DraftVocabulary | None, exact: bool
    ) -> None:
        self._backend, self._dflash, self._weaver, self._exact = backend, dflash, weaver, exact
        self._shortlist, self._stores = shortlist, dflash.make_caches()
        self._head: DraftVocabularyHead | None = None
        self._unread: list[mx.array] = []
        self._final: mx.array | None = None

    @property
    def nbytes(self) -> int:
        return held_bytes([self, *self._stores])

    def fork(self) -> "Blocks":
        other = copy.copy(self)
        other._stores, other._unread, other._head = [store.fork() for store in self._stores], list(self._unread), None
        return other

    def rewind(self, length: int) -> None:
        self._read_features()
        self._head = self._final = None
        for store in self._stores:
            store.rewind(length)

    def observe(self, features: mx.array, final: mx.array) -> None:
        self._unread.append(features)
        self._final = final[-1:]
        if sum(part.shape[0] for part in self._unread) >= UNREAD_LIMIT:
            self._read_features()
            mx.eval([store.buffers for store in self._stores])

    def _read_features(self) -> None:
        if self._unread:
            self._dflash.extend(self._stores, mx.concatenate(self._unread))
        self._unread = []

    def prepare(self, tokens: Sequence[int], wanted: DraftRequest) -> PerDepthScorer | PerNodeScorer | None:
        backend, dflash, weaver, config = self._backend, self._dflash, self._weaver, self._dflash.config
        if self._final is None:
            return None
        self._read_features()
        rows = config.block_size if self._exact else min(config.block_size, max(SHORTEST_BLOCK, wanted.max_depth + 1))
        hidden = dflash.block(self._stores, tokens[-1], rows)[config.first_row :]
        if weaver is not None:
            hidden = hidden[: weaver.config.max_depth]
        proposing, pool = hidden[: wanted.max_depth], max(wanted.size, POOL)
        if weaver is None and dflash.markov is not None:
            return dflash.markov.stepwise(proposing, dflash.logits(proposing), dflash.head_ids, pool, not self._exact)
        if weaver is not None:
            pool = weaver.config.pool_size
        elif dflash.selector is not None:
            pool = dflash.selector.top_k
        ids, logprobs = self._best_tokens(tokens, proposing, pool)
        backend.submit(ids)
        if temperature := wanted.sampling.temperature:
            logprobs = leaning(backend, ids, logprobs, wanted.keys(ids.shape[0]), temperature)
        if weaver is not None:
            return PerDepthScorer(ids, weaver.scorer(self._final, hidden, ids, logprobs))
        if dflash.selector is not None:
            return PerDepthScorer(ids, dflash.selector.scorer(proposing, ids, logprobs))
        return PerDepthScorer(ids, lambda wave: logprobs[wave.depths])

    def _best_tokens(self, tokens: Sequence[int], hidden: mx.array, pool: int) -> tuple[mx.array, mx.array]:
        if self._shortlist is not None and self._head is None:
            self._head = DraftVocabularyHead(self._shortlist)
        if self._head is not None and self._head.suits(tokens):
            logits, ids = self._dflash.config.finish_logits(self._head(hidden)), self._head.ids
            return _best(self._backend, logits, ids, pool)
        return _best(self._backend, self._dflash.logits(hidden), self._dflash.head_ids, pool)


def _best(backend: Backend, logits: mx.array, ids: mx.array | None, pool: int) -> tuple[mx.array, mx.array]:
    columns, logprobs = backend.top_k(logits, min(pool, logits.shape[1]))
    return columns if ids is None else ids[columns], logprobs
