"""Heads that tell a block's row which token came just before it: DFlash 2's selector, and DSpark's Markov head."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.drafters.builder import PerNodeScorer
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.matrix import Matrix


class SelectorWeights(NamedTuple):
    predecessors: Matrix  # [V, rank]
    successors: Matrix
    projection: Matrix  # [rank, H]
    top_k: int


class Selector:
    def __init__(self, weights: SelectorWeights, backend: Backend) -> None:
        self._backend, self.top_k = backend, weights.top_k
        self._predecessors, self._successors = (
            backend.embedding_table(weights.predecessors),
            backend.embedding_table(weights.successors),
        )
        self._projection = backend.linear(weights.projection)

    def scorer(
        self, hidden: mx.array, pool_ids: mx.array, pool_logits: mx.array
    ) -> Callable[[ExpansionStep], mx.array]:
        projected, vectors = self._projection(hidden), self._successors.rows(pool_ids.flatten())

        def score(wave: ExpansionStep) -> mx.array:
            queries = self._predecessors.rows(wave.tokens) * projected[wave.depths]
            return self._backend.rescore(queries, vectors.reshape(*pool_ids.shape, -1), pool_logits, wave.depths)

        return score


class MarkovWeights(NamedTuple):
    previous: Matrix  # [V, rank]
    following: Matrix  # [draft vocabulary, rank]
    confidence: Matrix | None  # [1, H + rank], or [1, H]


class MarkovHead:
    def __init__(self, weights: MarkovWeights, backend: Backend) -> None:
        self._backend = backend
        self._previous, self._following = backend.embedding_table(weights.previous), backend.linear(weights.following)
        self._confidence = weights.confidence and backend.linear(weights.confidence)
        self._confidence_inputs = weights.confidence.shape[1] if weights.confidence else 0

    def bias(self, previous: mx.array) -> mx.array:
        """For the logits of rows that follow the tokens `previous`."""
        return self._following(self._previous.rows(previous))

    def confidence(self, hidden: mx.array, previous: mx.array) -> mx.array | None:
        """`[rows, 1]`: the logit of the chance that each row's proposal is accepted."""
        inputs = mx.concatenate([hidden, self._previous.rows(previous)], axis=1)[:, : self._confidence_inputs]
        return self._confidence(inputs) if self._confidence else None

    def stepwise(
        self, hidden: mx.array, logits: mx.array, ids: mx.array | None, pool: int, doubts: bool
    ) -> PerNodeScorer:
        """With `doubts`, a node's best child gets no more than the confidence head gives it."""
        pool = min(pool, logits.shape[1])

        def step(wave: ExpansionStep, _: mx.array | None) -> tuple[mx.array, mx.array]:
            columns, logprobs = self._backend.top_k(logits[wave.depths] + self.bias(wave.tokens), pool)
            if doubts and (confidence := self.confidence(hidden[wave.depths], wave.tokens)) is not None:
                logprobs += mx.minimum(-mx.logaddexp(-confidence.astype(mx.float32), 0) - logprobs[:, :1], 0)
            return columns if ids is None else ids[columns], logprobs

        return PerNodeScorer(hidden.shape[0], pool, step)
