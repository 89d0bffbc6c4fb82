"""Weaver: a small transformer that rescores DFlash's candidates, given the tokens on a path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, LayerKVCache, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.matrix import Matrix, Norm


@dataclass(frozen=True)
class WeaverConfig:
    hidden_size: int  # the target's
    rank: int
    heads: int
    max_depth: int
    pool_size: int
    rope_base: float | None  # None in v1, which learns its positions


class BlockWeights(NamedTuple):
    attention_norm: Norm
    qkv: list[Matrix]
    out: Matrix
    mlp_norm: Norm
    gate: Matrix | None  # None in v1, whose MLP has a GELU
    up: Matrix
    down: Matrix


class WeaverCheckpoint(NamedTuple):
    config: WeaverConfig
    state_norm: Norm
    state_in: Matrix
    token_norm: Norm
    token_in: Matrix
    positions: mx.array | None  # [max_depth, rank], in v1
    blocks: list[BlockWeights]
    query_norm: Norm
    query_out: Matrix


class _Block:
    def __init__(self, weights: BlockWeights, spec: AttentionSpec, backend: Backend) -> None:
        self.attention = backend.attention(spec)
        self._attention_norm, self._mlp_norm = backend.norm(*weights.attention_norm), backend.norm(*weights.mlp_norm)
        self._qkv, self._out = backend.linear(*weights.qkv), backend.linear(weights.out)
        self._gelu = weights.gate is None
        self._up = (
            backend.linear(weights.up) if weights.gate is None else backend.gated_linear(weights.gate, weights.up)
        )
        self._down = backend.linear(weights.down)

    def __call__(self, x: mx.array, store: LayerKVCache, layout: TreeLayout) -> mx.array:
        x = self._out(self.attention(self._qkv(x, self._attention_norm), [store], [layout]), None, x)
        inner = self._up(x, self._mlp_norm)
        if self._gelu:
            inner = inner * (1 + mx.erf(inner * 0.5**0.5)) / 2
        return self._down(inner, None, x)


class Weaver:
    def __init__(
        self, checkpoint: WeaverCheckpoint, backend: Backend, embedding: EmbeddingTable, head: EmbeddingTable
    ) -> None:
        """`embedding` and `head` are the target's."""
        self.config = config = checkpoint.config
        self._backend, self._embedding, self._head = backend, embedding, head
        self._state_norm, self._state_in = backend.norm(*checkpoint.state_norm), backend.linear(checkpoint.state_in)
        self._token_norm, self._token_in = backend.norm(*checkpoint.token_norm), backend.linear(checkpoint.token_in)
        self._query_norm, self._query_out = backend.norm(*checkpoint.query_norm), backend.linear(checkpoint.query_out)
        self._positions = None if checkpoint.positions is None else checkpoint.positions.astype(backend.dtype)
        head_dim = config.rank // config.heads
        rope = None if config.rope_base is None else Rope.plain(head_dim, config.rope_base)
        spec = AttentionSpec(config.heads, config.heads, head_dim, head_dim**-0.5, rope)
        self._blocks = [_Block(weights, spec, backend) for weights in checkpoint.blocks]
        mx.eval(self._positions, rope)

    def scorer(
        self, final: mx.array, draft_hidden: mx.array, pool_ids: mx.array, pool_logits: mx.array
    ) -> Callable[[ExpansionStep], mx.array]:
        """A function from each wave of a round, in turn, to its nodes' log-probabilities over their pools.

        `final [1, H]` is the target's state that gave the anchor, and `draft_hidden` DFlash's proposing rows.
        """
        stores = self._read_prefix(mx.concatenate([final.astype(draft_hidden.dtype), draft_hidden]))
        vectors = self._head.rows(pool_ids.flatten()).astype(self._backend.dtype).reshape(*pool_ids.shape, -1)

        def score(wave: ExpansionStep) -> mx.array:
            positions = None if self._positions is None else self._positions[wave.depths]
            x = self._token_in(self._embedding.rows(wave.tokens), self._token_norm, positions)
            layout = TreeLayout(1, wave.depths, wave.mask)
            for block, store in zip(self._blocks, stores, strict=True):
                x = block(x, store, layout)
            return self._backend.rescore(self._query_out(x, self._query_norm), vectors, pool_logits, wave.depths)

        return score

    def _read_prefix(self, states: mx.array) -> list[LayerKVCache]:
        rows = states.shape[0]
        positions = None if self._positions is None else mx.pad(self._positions[: rows - 1], [(1, 0), (0, 0)])
        x, layout = self._state_in(states, self._state_norm, positions), TreeLayout.chain(0, rows)
        stores = [block.attention.make_cache() for block in self._blocks]
        for block, store in zip(self._blocks, stores, strict=True):
            x = block(x, store, layout)  # the last block's output is never evaluated, only its keys and values
            store.commit(range(rows))
        return stores
