"""Qwen3.5's multi-token prediction (MTP) head as a drafter.

The head is one more decoder layer. From a hidden state and the token that was sampled from it, it predicts the token
after that one. Its own output then stands in for the target's next hidden state.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from mlx_spec.drafters.builder import POOL_SIZE, BatchStep, PerNodeScorer
from mlx_spec.drafters.proposal import submit_drafts
from mlx_spec.engine.protocols import DraftInput, PendingDraft
from mlx_spec.engine.settings import DEFAULT_PREFILL_STEP_SIZE
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.kv_cache import LayerKVCache, Snapshot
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

    def start(self, max_kv_size: int | None = None) -> "MtpState":
        return MtpState(self, max_kv_size)

    def submit(self, inputs: Sequence[DraftInput]) -> list[PendingDraft]:
        return submit_drafts(self.backend, inputs, self._make_scorer, lambda part: _state(part).can_draft)

    def _make_scorer(self, inputs: Sequence[DraftInput]) -> PerNodeScorer:
        states = [_state(part) for part in inputs]
        root_hidden = self._catch_up(states, [part.tokens for part in inputs])
        pool_size = max(POOL_SIZE, *(part.request.size for part in inputs))
        outputs: list[mx.array] = []  # of each expansion step so far

        def score(step: BatchStep) -> tuple[mx.array, mx.array]:
            hidden = root_hidden if step.parents is None else mx.concatenate(outputs)[step.parents]
            caches = [states[index].cache for index in step.parts]
            layouts = []
            for cache, part in zip(caches, step.parts.values(), strict=True):
                layouts.append(TreeLayout(cache.offset, part.depths, part.mask))
            output = self(step.tokens, hidden, caches, layouts)
            outputs.append(output)
            return self.backend.top_k(self.head(output), pool_size)

        return PerNodeScorer([min(part.request.max_depth, MAX_DEPTH) for part in inputs], pool_size, score)

    def _catch_up(self, states: Sequence["MtpState"], texts: Sequence[Sequence[int]]) -> mx.array:
        """Commit each backlog except for its last state, from which the root was sampled.

        Returns:
            Those last states, `[sequences, H]`.
        """
        backlogs = [mx.concatenate(state.backlog) for state in states]
        longest = max(backlog.shape[0] for backlog in backlogs)
        for start in range(0, longest - 1, DEFAULT_PREFILL_STEP_SIZE):
            tokens: list[int] = []
            hidden = []
            caches = []
            layouts = []
            for state, text, backlog in zip(states, texts, backlogs, strict=True):
                sampled = text[len(text) - backlog.shape[0] : -1]
                chunk = sampled[start : start + DEFAULT_PREFILL_STEP_SIZE]
                if chunk:
                    tokens += chunk
                    hidden.append(backlog[start : start + len(chunk)])
                    caches.append(state.cache)
                    layouts.append(TreeLayout.chain(state.cache.offset, len(chunk)))
            self(mx.array(tokens), mx.concatenate(hidden), caches, layouts)
            for cache, layout in zip(caches, layouts, strict=True):
                cache.commit(range(layout.depths.size))
        for state, backlog in zip(states, backlogs, strict=True):
            state.backlog = [backlog[-1:]]
        return mx.concatenate([state.backlog[0] for state in states])

    def __call__(
        self, tokens: mx.array, hidden: mx.array, caches: Sequence[LayerKVCache], layouts: Sequence[TreeLayout]
    ) -> mx.array:
        """Return the states `[rows, H]` that predict the tokens after `tokens [rows]`.

        `hidden [rows, H]` holds the states that predicted `tokens` themselves.
        """
        embedded = self.backend.rms_norm(self.backend.embed(self.embedding, tokens), self.embedding_norm)
        normed = self.backend.rms_norm(hidden, self.hidden_norm)
        x = self.fc(mx.concatenate([embedded, normed], axis=1))
        x = self.layer(x, caches, layouts)
        return self.backend.rms_norm(x, self.norm)


class MtpState:
    """One sequence's KV cache in the head.

    It lags a position behind the target, because the target's last hidden state has to be paired with the next root.
    """

    def __init__(self, head: MtpHead, max_kv_size: int | None) -> None:
        self.cache = cast(LayerKVCache, head.layer.mixer.new_state())  # The head's layer always has full attention.
        self.cache.limit_to(max_kv_size)
        self.backlog: list[mx.array] = []  # the target's final hidden states that are not in the cache yet

    @property
    def nbytes(self) -> int:
        return held_bytes([self])

    @property
    def can_draft(self) -> bool:
        return len(self.backlog) > 0

    def fork(self, length: int) -> "MtpState":
        other = copy.copy(self)
        other.cache = self.cache.fork(length)
        other.backlog = list(self.backlog)
        return other

    def rewind(self, length: int) -> None:
        if length > self.cache.offset:
            self.backlog = [mx.concatenate(self.backlog)[: length - self.cache.offset]]
        else:
            self.cache.rewind(length)
            self.backlog = []

    def checkpoint(self, tokens: Sequence[int], protected: Sequence[int]) -> None:
        """Do nothing. The cache can be rewound, and a limited one then only has less context for a while."""

    def snapshot(self) -> Snapshot:
        return {"cache": self.cache.snapshot(), "backlog": [mx.concatenate(self.backlog)] if self.backlog else []}

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        self.cache.restore_snapshot(snapshot["cache"])
        self.backlog = snapshot["backlog"]

    def observe(self, aux_hidden: mx.array, final_hidden: mx.array) -> None:
        self.backlog.append(final_hidden)
        limit = self.cache.window.size
        if limit and sum(part.shape[0] for part in self.backlog) > 2 * limit:
            # No draft would see the older of these positions, so they count as dropped from the cache already.
            backlog = mx.concatenate(self.backlog)
            self.cache.dropped += backlog.shape[0] - limit
            self.backlog = [mx.contiguous(backlog[-limit:])]
        mx.async_eval(self.backlog[-1])


def _state(part: DraftInput) -> MtpState:
    assert isinstance(part.state, MtpState)
    return part.state
