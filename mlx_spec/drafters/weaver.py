"""The Weaver model: a small transformer that rescores DFlash's candidates, given the tokens on the path to a node.

DFlash predicts each position without knowing which tokens come before it. Weaver attends to DFlash's hidden states and
to a node's ancestors, and makes a query. A candidate's logit is corrected by `query . lm_head[candidate]`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.kv_cache import LayerKVCache
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.matrix import Matrix, Norm


@dataclass(frozen=True)
class WeaverConfig:
    """The shape of a Weaver. Two versions have been published, which differ in their positions and their MLP."""

    hidden_size: int  # the target's
    rank: int  # Weaver's own hidden size
    heads: int
    max_depth: int
    pool_size: int
    rope_base: float | None  # None in version 1, which has learned position embeddings


class BlockWeights(NamedTuple):
    """The weights of one of Weaver's transformer layers."""

    attention_norm: Norm
    qkv: list[Matrix]
    out: Matrix
    mlp_norm: Norm
    gate: Matrix | None  # None in version 1, whose MLP has a GELU
    up: Matrix
    down: Matrix


class WeaverCheckpoint(NamedTuple):
    """What a checkpoint reader returns."""

    config: WeaverConfig
    state_norm: Norm
    state_in: Matrix  # [rank, H]: projects the hidden states of the target and of DFlash
    token_norm: Norm
    token_in: Matrix  # [rank, H]: projects a node's token embedding
    positions: mx.array | None  # [max_depth, rank], in version 1
    blocks: list[BlockWeights]
    query_norm: Norm
    query_out: Matrix  # [H, rank]


class _WeaverLayer:
    """Attention and an MLP, each added to its input."""

    def __init__(self, weights: BlockWeights, spec: AttentionSpec, backend: Backend) -> None:
        self.attention = backend.attention(spec)
        self._attention_norm = backend.norm(*weights.attention_norm)
        self._qkv = backend.linear(*weights.qkv)
        self._out = backend.linear(weights.out)
        self._mlp_norm = backend.norm(*weights.mlp_norm)
        self._has_gelu = weights.gate is None
        if weights.gate is None:
            self._up = backend.linear(weights.up)
        else:
            self._up = backend.gated_linear(weights.gate, weights.up)
        self._down = backend.linear(weights.down)

    def __call__(self, x: mx.array, cache: LayerKVCache, layout: TreeLayout) -> mx.array:
        mixed = self.attention(self._qkv(x, self._attention_norm), [cache], [layout])
        x = self._out(mixed, residual=x)
        inner = self._up(x, self._mlp_norm)
        if self._has_gelu:
            inner = inner * (1 + mx.erf(inner * 0.5**0.5)) / 2
        return self._down(inner, residual=x)


class Weaver:
    """The model's weights. It keeps no state between rounds."""

    def __init__(
        self, checkpoint: WeaverCheckpoint, backend: Backend, embedding: EmbeddingTable, head: EmbeddingTable
    ) -> None:
        """`embedding` and `head` are the target's."""
        config = checkpoint.config
        self.config = config
        self._backend = backend
        self._embedding = embedding
        self._head = head
        self._state_norm = backend.norm(*checkpoint.state_norm)
        self._state_in = backend.linear(checkpoint.state_in)
        self._token_norm = backend.norm(*checkpoint.token_norm)
        self._token_in = backend.linear(checkpoint.token_in)
        self._query_norm = backend.norm(*checkpoint.query_norm)
        self._query_out = backend.linear(checkpoint.query_out)
        self._positions = None if checkpoint.positions is None else checkpoint.positions.astype(backend.dtype)
        head_dim = config.rank // config.heads
        rope = None if config.rope_base is None else Rope.plain(head_dim, config.rope_base)
        spec = AttentionSpec(config.heads, kv_heads=config.heads, head_dim=head_dim, scale=head_dim**-0.5, rope=rope)
        self._layers = [_WeaverLayer(weights, spec, backend) for weights in checkpoint.blocks]
        mx.eval(self._positions, rope)

    def scorer(
        self, final_hidden: mx.array, draft_hidden: mx.array, pool_ids: mx.array, pool_logits: mx.array
    ) -> Callable[[ExpansionStep], mx.array]:
        """Prepare one round, and return the `score` of a `PerDepthScorer`.

        Args:
            final_hidden: `[1, H]`, the target's hidden state from which the root was sampled.
            draft_hidden: `[rows, H]`, DFlash's hidden states for the positions after the root.
            pool_ids: `[depths, pool]`, the candidates at each depth.
            pool_logits: `[depths, pool]`, DFlash's logits for them.
        """
        caches = self._prefill(mx.concatenate([final_hidden.astype(draft_hidden.dtype), draft_hidden]))
        vectors = self._head.rows(pool_ids.flatten()).astype(self._backend.dtype).reshape(*pool_ids.shape, -1)

        def score(step: ExpansionStep) -> mx.array:
            positions = None if self._positions is None else self._positions[step.depths]
            x = self._token_in(self._embedding.rows(step.tokens), self._token_norm, residual=positions)
            layout = TreeLayout(1, step.depths, step.mask)  # The target's hidden state has position 0.
            for layer, cache in zip(self._layers, caches, strict=True):
                x = layer(x, cache, layout)
            queries = self._query_out(x, self._query_norm)
            return self._backend.rescore(queries, vectors, pool_logits, step.depths)

        return score

    def _prefill(self, hidden: mx.array) -> list[LayerKVCache]:
        """Return new KV caches that hold `hidden [rows, H]`, to which all nodes attend."""
        rows = hidden.shape[0]
        positions = None
        if self._positions is not None:
            positions = mx.pad(self._positions[: rows - 1], [(1, 0), (0, 0)])  # The target's state gets none.
        x = self._state_in(hidden, self._state_norm, residual=positions)
        layout = TreeLayout.chain(0, rows)
        caches = [layer.attention.make_cache() for layer in self._layers]
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer(x, cache, layout)  # The last layer's output is never evaluated, only its keys and values.
            cache.commit(range(rows))
        return caches
