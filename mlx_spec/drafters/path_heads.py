"""Small heads that rescore a DFlash row given the token just before it: DFlash 2's selector, DSpark's Markov head."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.drafters.builder import BatchStep, PerNodeScorer
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.compilation import compiled
from mlx_spec.kernels.matrix import Matrix


class SelectorWeights(NamedTuple):
    """The weights of a `Selector`, and the size of the candidate pool that it was trained with."""

    predecessors: Matrix  # [V, rank]
    successors: Matrix  # [V, rank]
    projection: Matrix  # [rank, H]
    top_k: int


class Selector:
    """Adds `(predecessors[previous] * projection(hidden)) . successors[candidate]` to each candidate's logit."""

    def __init__(self, weights: SelectorWeights, backend: Backend) -> None:
        self.top_k = weights.top_k
        self._backend = backend
        self._predecessors = backend.embedding_table(weights.predecessors)
        self._successors = backend.embedding_table(weights.successors)
        self._projection = backend.linear(weights.projection)

    def scorer(self, hidden: mx.array, pool_ids: mx.array, pool_logits: mx.array) -> Callable[[BatchStep], mx.array]:
        """Return the `score` of a `PerDepthScorer`. `hidden` and the pools have a row for each pool row."""
        projected = self._projection(hidden)
        rescore = self._backend.rescorer(self._successors, pool_ids, pool_logits)

        def score(step: BatchStep) -> mx.array:
            queries = self._backend.embed(self._predecessors, step.tokens) * projected[step.pool_rows]
            return rescore(queries, step.pool_rows)

        return score


class MarkovWeights(NamedTuple):
    """The weights of a `MarkovHead`."""

    previous: Matrix  # [V, rank]
    following: Matrix  # [draft vocabulary, rank]
    confidence: Matrix | None  # [1, H + rank], or [1, H]


@compiled(shapeless=True)
def _cap_by_confidence(logprobs: mx.array, best_logprobs: mx.array, confidence: mx.array) -> mx.array:
    """Lower each row of `logprobs` until its best, `best_logprobs [rows, 1]`, is at most `log(sigmoid(confidence))`."""
    log_confidence = -mx.logaddexp(-confidence.astype(mx.float32), 0)
    return logprobs + mx.minimum(log_confidence - best_logprobs, 0)


class MarkovHead:
    """Adds a low-rank bigram bias to a row's logits. It may also predict whether the row's best token is accepted."""

    def __init__(self, weights: MarkovWeights, backend: Backend) -> None:
        self._backend = backend
        self._previous = backend.embedding_table(weights.previous)
        self._following = backend.linear(weights.following)
        self._confidence = None if weights.confidence is None else backend.linear(weights.confidence)
        self._confidence_inputs = 0 if weights.confidence is None else weights.confidence.shape[1]

    def embed(self, previous: mx.array) -> mx.array:
        """Return the vectors `[rows, rank]` of the tokens `previous [rows]`, which the next two methods take."""
        return self._backend.embed(self._previous, previous)

    def add_bias(self, previous_vectors: mx.array, logits: mx.array) -> mx.array:
        """Return `logits [rows, draft vocabulary]` plus the bias for rows that follow those tokens."""
        return self._following(previous_vectors, residual=logits)

    def confidence(self, hidden: mx.array, previous_vectors: mx.array) -> mx.array | None:
        """Return the logit `[rows, 1]` of each row's acceptance probability, or None if the head predicts none."""
        if self._confidence is None:
            return None
        if self._confidence_inputs == hidden.shape[1]:
            return self._confidence(hidden)
        return self._confidence(mx.concatenate([hidden, previous_vectors], axis=1))

    def scorer(
        self,
        max_depths: Sequence[int],
        hidden: mx.array,
        logits: mx.array,
        column_ids: mx.array | None,
        pool_size: int,
        use_confidence: bool,
    ) -> PerNodeScorer:
        """Return the scorer for the blocks of a batch.

        Args:
            max_depths: The number of rows that each sequence has in `hidden`.
            hidden: DFlash's hidden states, `[pool rows, H]`.
            logits: Their logits, `[pool rows, draft vocabulary]`.
            column_ids: The target's token for each column of `logits`, or None if the columns are token ids.
            pool_size: The number of candidates for each node.
            use_confidence: Scale a node's children down, so that the best gets no more than the predicted confidence.
        """
        pool_size = min(pool_size, logits.shape[1])

        def score(step: BatchStep) -> tuple[mx.array, mx.array]:
            previous = self.embed(step.tokens)
            columns, logprobs = self._backend.top_k(self.add_bias(previous, logits[step.pool_rows]), pool_size)
            confidence = self.confidence(hidden[step.pool_rows], previous) if use_confidence else None
            if confidence is not None:
                logprobs = _cap_by_confidence(logprobs, logprobs[:, :1], confidence)
            ids = columns if column_ids is None else column_ids[columns]
            return ids, logprobs

        return PerNodeScorer(max_depths, pool_size, score)
