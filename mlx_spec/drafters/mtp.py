"""Qwen3.5's multi-token prediction (MTP) head as a drafter.

The head is one more decoder layer. From a hidden state and the token that was sampled from it, it predicts the token
after that one. Its own output then stands in for the target's next hidden state.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from mlx_spec.drafters.builder import POOL_SIZE, PerNodeScorer
from mlx_spec.drafters.proposal import propose_tree
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.engine.settings import DEFAULT_PREFILL_STEP_SIZE
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.kv_cache import LayerKVCache
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Norm
from mlx_spec.kernels.memory import held_bytes
from mlx_spec.targets.native.layers import DecoderLayer

MAX_DEPTH = 6  # Each depth reads the whole LM head.


@dataclass(frozen=True)
class MtpHead:
    """The head's weights. `embedding` and `head` are the target's."""

    backend: Backend
    embedding: EmbeddingTable
    head: EmbeddingTable
    embedding_norm: Norm
    hidden_norm: Norm
    fc: Linear
    layer: DecoderLayer
    norm: Norm
    # The head reads only the final hidden state. The target gives that if any layer is named, so one is.
    target_layer_ids: Sequence[int] = (0,)

    def start(self) -> "MtpState":
        return MtpState(self)

    def __call__(self, tokens: mx.array, hidden: mx.array, cache: LayerKVCache, layout: TreeLayout) -> mx.array:
        """Return the states `[rows, H]` that predict the tokens after `tokens [rows]`.

        `hidden [rows, H]` holds the states that predicted `tokens` themselves.
        """
        embedded = self.backend.rms_norm(self.embedding.rows(tokens), self.embedding_norm)
        normed = self.backend.rms_norm(hidden, self.hidden_norm)
        x = self.fc(mx.concatenate([embedded, normed], axis=1))
        x = self.layer(x, [cache], [layout])
        return self.backend.rms_norm(x, self.norm)


class MtpState:
    """One sequence's KV cache in the head.

    It lags a position behind the target, because the target's last hidden state has to be paired with the next root.
    """

    def __init__(self, head: MtpHead) -> None:
        self._head = head
        self._cache = cast(LayerKVCache, head.layer.mixer.new_state())  # The head's layer always has full attention.
        self._backlog: list[mx.array] = []  # the target's final hidden states that are not in the cache yet

    @property
    def nbytes(self) -> int:
        return held_bytes([self, self._cache])

    def fork(self) -> "MtpState":
        other = copy.copy(self)
        other._cache = self._cache.fork()
        other._backlog = list(self._backlog)
        return other

    def rewind(self, length: int) -> None:
        if length > self._cache.length:
            self._backlog = [mx.concatenate(self._backlog)[: length - self._cache.length]]
        else:
            self._cache.rewind(length)
            self._backlog = []

    def observe(self, aux_hidden: mx.array, final_hidden: mx.array) -> None:
        self._backlog.append(final_hidden)
        mx.async_eval(final_hidden)

    def propose(self, tokens: Sequence[int], request: DraftRequest) -> Tree:
        return propose_tree(self._head.backend, tokens, request, self._make_scorer)

    def _make_scorer(self, tokens: Sequence[int], request: DraftRequest) -> PerNodeScorer | None:
        if not self._backlog:
            return None
        head = self._head
        cache = self._cache
        root_hidden = self._catch_up(tokens)
        pool_size = max(request.size, POOL_SIZE)
        outputs: list[mx.array] = []  # of each expansion step so far

        def score(step: ExpansionStep, parents: mx.array | None) -> tuple[mx.array, mx.array]:
            hidden = root_hidden if parents is None else mx.concatenate(outputs)[parents]
            output = head(step.tokens, hidden, cache, TreeLayout(cache.length, step.depths, step.mask))
            outputs.append(output)
            return head.backend.top_k(head.head(output), pool_size)

        return PerNodeScorer(min(request.max_depth, MAX_DEPTH), pool_size, score)

    def _catch_up(self, tokens: Sequence[int]) -> mx.array:
        """Commit the backlog except for its last state, and return that, `[1, H]`. The root was sampled from it."""
        hidden = mx.concatenate(self._backlog)
        sampled = tokens[len(tokens) - hidden.shape[0] : -1]
        for start in range(0, len(sampled), DEFAULT_PREFILL_STEP_SIZE):
            chunk = list(sampled[start : start + DEFAULT_PREFILL_STEP_SIZE])
            layout = TreeLayout.chain(self._cache.length, len(chunk))
            self._head(mx.array(chunk), hidden[start : start + len(chunk)], self._cache, layout)
            self._cache.commit(range(len(chunk)))
        self._backlog = [hidden[-1:]]
        return self._backlog[0]
