"""One sequence's use of the n-gram cache: it predicts the children of a draft's nodes, and learns from the reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import exp
from typing import NamedTuple

import numpy as np

from mlx_spec.engine.ngrams.cache import LIKELIEST_TOKENS, NgramCache, ScoredReply
from mlx_spec.engine.ngrams.mixing import UNLISTED, Mixture
from mlx_spec.engine.ngrams.table import (
    LONGEST_CONTEXT,
    Context,
    NgramTable,
    context_after,
    context_hashes,
    context_of,
)
from mlx_spec.engine.tree import DRAFTER, LOOKUP, Origin, Tree
from mlx_spec.kernels.sampling import SamplingParams

# A context that has occurred `n` times gets `n / (n + BACKOFF)` of the probability that the longer ones have left.
BACKOFF = 3
CANDIDATES = 5  # for each node
CERTAIN = (1.0, *[0.0] * (LIKELIEST_TOKENS - 1))  # the probabilities of a position where only the token is known
NOISE_SHARE = 0.7  # The cache's probabilities are rougher than the target's, so they get less of its sampling noise.


class Likeliest(NamedTuple):
    """The target's likeliest tokens at each scored node of a pass, and their probabilities."""

    ids: list[list[int]]
    probabilities: list[list[float]]


class Child(NamedTuple):
    token: int
    probability: float
    origin: Origin


@dataclass(frozen=True)
class KnownText:
    """A prompt and a prediction. Their table is built at the first draft, once for all the replies to that prompt."""

    prompt: list[int]
    prediction: Sequence[int] = ()

    @cached_property
    def table(self) -> NgramTable:
        # With the prompt's ending before it, the start of the prediction matches the start of the reply.
        predicted = [*self.prompt[-LONGEST_CONTEXT:], *self.prediction] if self.prediction else []
        return NgramTable.of_texts(self.prompt, predicted)


class Lookup:
    """The prompt and the prediction stay in a table of their own. Only the reply goes into the cache."""

    def __init__(self, cache: NgramCache, known: KnownText, sampling: SamplingParams) -> None:
        self._cache = cache
        self._known = known
        self._sampling = sampling
        self._context = context_of(known.prompt)
        self._root_context = self._context  # the text up to the root of the latest draft
        self._mixtures: dict[tuple[int, Context], list[Mixture]] = {}  # those of the latest draft, by position
        self._reply: list[tuple[int, Sequence[int], Sequence[float]]] = []

    def start_draft(self) -> Context:
        """Return the context of the root's children."""
        self._mixtures = {}
        self._root_context = self._context
        return self._context

    def children(self, context: Context, position: int, drafted: dict[int, float]) -> list[Child] | None:
        """Return the candidates for a token, or None if no text has ended as `context` does.

        Args:
            context: The text up to a node of the draft.
            position: The position of the node's children.
            drafted: The probabilities of the drafter's candidates there, if it has any.
        """
        cached, order = self._predict(context, position)
        if not cached:
            return None
        mixtures = [self._cache.mixing.mix({}, cached, order)]
        if drafted:
            mixtures.append(self._cache.mixing.mix(drafted, cached, order))
        self._mixtures[position, context] = mixtures
        children = []
        for token, probability in mixtures[-1].probabilities.items():
            if token != UNLISTED:
                free_probability = mixtures[0].probabilities.get(token, 0.0)
                source = LOOKUP if free_probability > drafted.get(token, 0.0) else DRAFTER
                children.append(Child(token, probability, Origin(source, free_probability)))
        return children

    def _predict(self, context: Context, position: int) -> tuple[dict[int, float], int]:
        """Return the likeliest tokens with their probabilities, and the index of the longest order that is known."""
        by_order = []
        table = self._known.table
        for context_hash in context_hashes(context):
            found = [each for each in (*self._cache.followers(context_hash), table.get(context_hash)) if each]
            if not found:  # Then no longer context has occurred either.
                break
            by_order.append(found)
        probabilities: dict[int, float] = {}
        left = 1.0
        for found in reversed(by_order):
            share = left / (sum(count for count, _ in found) + BACKOFF)
            left = share * BACKOFF
            for _, weights in found:
                for token, weight in weights.items():
                    probabilities[token] = probabilities.get(token, 0.0) + share * weight
        tokens = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:CANDIDATES]
        likeliest = {token: probabilities[token] for token in tokens if probabilities[token] > 0}
        if self._sampling.temperature > 0 and likeliest:
            likeliest = self._with_noise(likeliest, position)
        return likeliest, len(by_order) - 1

    def _with_noise(self, probabilities: dict[int, float], position: int) -> dict[int, float]:
        """Shift the probabilities among their tokens, by the noise that the target will sample with."""
        noise = self._sampling.noise(position, probabilities)
        scale = NOISE_SHARE * self._sampling.temperature
        largest = max(noise.values())
        scores = {token: probabilities[token] * exp(scale * (noise[token] - largest)) for token in noise}
        factor = sum(probabilities.values()) / sum(scores.values())
        return {token: factor * score for token, score in scores.items()}

    def learn(self, token: int, position: int, likeliest: Sequence[int], probabilities: Sequence[float]) -> None:
        """Take the reply's next token, with the target's likeliest tokens at its position."""
        for mixture in self._mixtures.pop((position, self._context), ()):
            mixture.learn(token)
        self._cache.add(list(context_hashes(self._context)), token, likeliest, probabilities)
        self._reply.append((token, likeliest, probabilities))
        self._context = context_after(self._context, token)

    def skip(self, token: int) -> None:
        """Take the reply's next token, but keep it out of the cache."""
        self._reply.append((token, (token,) * LIKELIEST_TOKENS, CERTAIN))
        self._context = context_after(self._context, token)

    def learn_rejected(self, tree: Tree, path: Sequence[int], likeliest: Likeliest) -> None:
        """Take what the target predicted at the nodes of `tree` that are not on the accepted `path`."""
        contexts = [self._root_context]
        for node in range(1, len(tree)):
            contexts.append(context_after(contexts[tree.parents[node]], tree.tokens[node]))
            if node not in path:
                self._cache.add_rejected(contexts[node], likeliest.ids[node], likeliest.probabilities[node])

    def scored_reply(self) -> ScoredReply:
        """Return the prompt and the reply so far."""
        tokens = np.array([*self._known.prompt, *(token for token, _, _ in self._reply)], np.int32)
        likeliest = np.array([ids for _, ids, _ in self._reply], np.int32).reshape(-1, LIKELIEST_TOKENS)
        probabilities = np.array([row for _, _, row in self._reply], np.float16).reshape(likeliest.shape)
        return ScoredReply(tokens, likeliest, probabilities)
