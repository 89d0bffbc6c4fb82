"""Qwen3.5's multi-token-prediction head: one more layer, fed a hidden state and the token that came of it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_spec.drafters.builder import POOL, PerNodeScorer
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Norm
from mlx_spec.kernels.memory import held_bytes
from mlx_spec.targets.native.layers import DecoderLayer

DEEPEST = 6  # each step reads the whole head
CHUNK = 512


@dataclass(frozen=True)
class MtpHead:
    backend: Backend
    embedding: EmbeddingTable  # the target's, as is `head`
    head: EmbeddingTable
    embedding_norm: Norm
    hidden_norm: Norm
    fc: Linear
    layer: DecoderLayer
    norm: Norm
    target_layer_ids: Sequence[int] = (0,)  # it reads only the final state, which comes with any tap

    def start(self) -> "MtpState":
        return MtpState(self)

    def __call__(self, tokens: mx.array, hidden: mx.array, store: Any, layout: TreeLayout) -> mx.array:
        """The states that predict the tokens after `tokens`, from those that predicted `tokens`."""
        parts = (self.embedding.rows(tokens), self.embedding_norm), (hidden, self.hidden_norm)
        x = self.fc(mx.concatenate([self.backend.rms_norm(*part) for part in parts], axis=1))
        return self.backend.rms_norm(self.layer(x, [store], [layout]), self.norm)


class MtpState:
    """Its store lags a position behind the target, whose last state needs the token of the next root."""

    def __init__(self, head: MtpHead) -> None:
        self._head = head
        self._store: Any = head.layer.mixer.new_state()
        self._unread: list[mx.array] = []

    @property
    def nbytes(self) -> int:
        return held_bytes([self, self._store])

    def fork(self) -> "MtpState":
        other = copy.copy(self)
        other._store, other._unread = self._store.fork(), list(self._unread)
        return other

    def rewind(self, length: int) -> None:
        if length > self._store.length:
            self._unread = [mx.concatenate(self._unread)[: length - self._store.length]]
        else:
            self._store.rewind(length)
            self._unread = []

    def observe(self, features: mx.array, final: mx.array) -> None:
        self._unread.append(final)
        mx.async_eval(final)

    def prepare(self, tokens: Sequence[int], wanted: DraftRequest) -> PerNodeScorer | None:
        if not self._unread:
            return None
        head, store, finals = self._head, self._store, mx.concatenate(self._unread)
        following, self._unread = tokens[len(tokens) - finals.shape[0] : -1], [finals[-1:]]
        for first in range(0, len(following), CHUNK):
            chunk = list(following[first : first + CHUNK])
            head(mx.array(chunk), finals[first : first + len(chunk)], store, TreeLayout.chain(store.length, len(chunk)))
            store.commit(range(len(chunk)))
        states, pool = list[mx.array](), max(wanted.size, POOL)

        def step(wave: ExpansionStep, parents: mx.array | None) -> tuple[mx.array, mx.array]:
            hidden = finals[-1:] if parents is None else mx.concatenate(states)[parents]
            states.append(head(wave.tokens, hidden, store, TreeLayout(store.length, wave.depths, wave.mask)))
            return head.backend.top_k(head.head(states[-1]), pool)

        return PerNodeScorer(min(wanted.max_depth, DEEPEST), pool, step)
