"""DFlash: reads the target's hidden states, and proposes a whole block of positions in one pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_spec.kernels.attention import AttentionSpec, KVStore, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import Layout
from mlx_spec.kernels.linear import Table
from mlx_spec.kernels.matrix import Matrix


@dataclass(frozen=True)
class LayerConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    causal: bool  # within the block
    window: int  # as in AttentionSpec


@dataclass(frozen=True)
class DFlashConfig:
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    target_layers: int | None
    taps: tuple[int, ...]
    block_size: int  # the anchor included
    mask_token: int
    eps: float
    rope: Rope
    layers: tuple[LayerConfig, ...]
    embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    softcap: float = 0.0
    rope_fields: dict[str, Any] = field(default_factory=dict)  # what gives `rope`, in Transformers' spelling

    def finish_logits(self, logits: mx.array) -> mx.array:
        if self.output_multiplier != 1:
            logits = logits * self.output_multiplier
        return self.softcap * mx.tanh(logits / self.softcap) if self.softcap else logits


class LayerWeights(NamedTuple):
    attention_norm: mx.array
    qkv: list[Matrix]
    context_kv: list[Matrix]  # makes the context's keys and values
    q_norm: mx.array
    k_norm: mx.array
    out: Matrix
    mlp_norm: mx.array
    gate: Matrix
    up: Matrix
    down: Matrix


class DFlashCheckpoint(NamedTuple):
    config: DFlashConfig
    fc: Matrix
    context_norm: mx.array
    layers: list[LayerWeights]
    norm: mx.array


class _Layer:
    def __init__(self, shape: LayerConfig, weights: LayerWeights, config: DFlashConfig, backend: Backend) -> None:
        norms = backend.norm(weights.q_norm, config.eps), backend.norm(weights.k_norm, config.eps)
        self.causal = shape.causal
        self.attention = backend.attention(
            AttentionSpec(shape.heads, shape.kv_heads, shape.head_dim, shape.scale, config.rope, norms, shape.window)
        )
        self.context_kv = backend.linear(*weights.context_kv)
        self._attention_norm = backend.norm(weights.attention_norm, config.eps)
        self._qkv, self._out = backend.linear(*weights.qkv), backend.linear(weights.out)
        self._mlp_norm = backend.norm(weights.mlp_norm, config.eps)
        self._gate_up, self._down = backend.gated_linear(weights.gate, weights.up), backend.linear(weights.down)

    def __call__(self, x: mx.array, store: KVStore, layout: Layout) -> mx.array:
        x = self._out(self.attention(self._qkv(x, self._attention_norm), [store], [layout]), None, x)
        store.commit([])
        return self._down(self._gate_up(x, self._mlp_norm), None, x)


class DFlash:
    """Its whole state for a sequence is the context's keys and values: a store for each layer."""

    def __init__(self, checkpoint: DFlashCheckpoint, backend: Backend, embedding: Table, head: Table) -> None:
        """`embedding` and `head` are the target's. The checkpoint's layers are given up as they are packed."""
        self.config = config = checkpoint.config
        self.dtype = backend.dtype
        self._backend, self._embedding, self._head = backend, embedding, head
        self._fc = backend.linear(checkpoint.fc)
        self._context_norm = backend.norm(checkpoint.context_norm, config.eps)
        self._layers = [_Layer(shape, checkpoint.layers.pop(0), config, backend) for shape in config.layers]
        self._norm = backend.norm(checkpoint.norm, config.eps)

    def new_stores(self) -> list[KVStore]:
        return [layer.attention.new_store() for layer in self._layers]

    def extend(self, stores: list[KVStore], features: mx.array) -> None:
        """Add the context for the next positions, from the target's taps `[positions, taps * H]`."""
        context, layout = self._fc(features), Layout.chain(stores[0].length, features.shape[0])
        for layer, store in zip(self._layers, stores, strict=True):
            layer.attention.append(layer.context_kv(context, self._context_norm), store, layout)

    def block(self, stores: list[KVStore], anchor: int, rows: int) -> mx.array:
        """Hidden states `[rows, H]`. Row `j` predicts the token `j` after the anchor."""
        config, start = self.config, stores[0].length
        x = self._embedding.rows(mx.array([anchor] + [config.mask_token] * (rows - 1))).astype(self._backend.dtype)
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        causal = {layer.causal for layer in self._layers}
        layouts = {flag: (Layout.chain if flag else Layout.block)(start, rows) for flag in causal}
        for layer, store in zip(self._layers, stores, strict=True):
            x = layer(x, store, layouts[layer.causal])
        return self._backend.rms_norm(x, self._norm)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.config.finish_logits(self._head(hidden))
