"""DFlash: reads the target's hidden states, and proposes a whole block of positions in one pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_spec.drafters.convolution import Convolution, ConvolutionWeights
from mlx_spec.drafters.path_heads import MarkovHead, MarkovWeights, Selector, SelectorWeights
from mlx_spec.kernels.attention import AttentionSpec, LayerKVCache, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.matrix import Matrix, Norm


@dataclass(frozen=True)
class LayerConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    causal: bool  # within the block
    window: int  # as in AttentionSpec
    anchored: bool = False  # likewise
    conv_taps: int = 0  # if it has convolutions
    conv_group: int = 0


@dataclass(frozen=True)
class DFlashConfig:
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    target_layers: int | None
    target_layer_ids: tuple[int, ...]
    block_size: int  # the anchor included
    mask_token: int
    eps: float
    rope: Rope
    layers: tuple[LayerConfig, ...]
    embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    softcap: float = 0.0
    first_row: int = 1  # of the block, that predicts the token after the anchor
    draft_vocab_size: int = 0  # if it has a head of its own
    selector_rank: int = 0
    selector_top_k: int = 0
    markov_rank: int = 0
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
    convolutions: tuple[ConvolutionWeights, ...] = ()  # around the attention, and around the MLP


class DFlashCheckpoint(NamedTuple):
    config: DFlashConfig
    fc: Matrix
    context_norm: mx.array
    layers: list[LayerWeights]
    norm: mx.array
    head: Matrix | None = None
    head_ids: mx.array | None = None  # the target's token for each output of that head
    embedding: Matrix | None = None
    selector: SelectorWeights | None = None
    markov: MarkovWeights | None = None


class _DFlashLayer:
    def __init__(self, shape: LayerConfig, weights: LayerWeights, config: DFlashConfig, backend: Backend) -> None:
        norms = backend.norm(weights.q_norm, config.eps), backend.norm(weights.k_norm, config.eps)
        self.causal = shape.causal
        sizes = shape.heads, shape.kv_heads, shape.head_dim, shape.scale
        self.attention = backend.attention(
            AttentionSpec(*sizes, config.rope, norms, shape.window, False, shape.anchored)
        )
        self._backend, self._convolutions = backend, [Convolution(part, backend) for part in weights.convolutions]
        self.context_kv = backend.linear(*weights.context_kv)
        self._attention_norm = backend.norm(weights.attention_norm, config.eps)
        self._qkv, self._out = backend.linear(*weights.qkv), backend.linear(weights.out)
        self._mlp_norm = backend.norm(weights.mlp_norm, config.eps)
        self._gate_up, self._down = backend.gated_linear(weights.gate, weights.up), backend.linear(weights.down)

    def __call__(self, x: mx.array, store: LayerKVCache, layout: TreeLayout) -> mx.array:
        def attend(x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
            mixed = self.attention(self._qkv(x, norm), [store], [layout])
            store.commit([])
            return self._out(mixed, None, residual)

        def feed_forward(x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
            return self._down(self._gate_up(x, norm), None, residual)

        for index, (sublayer, norm) in enumerate(((attend, self._attention_norm), (feed_forward, self._mlp_norm))):
            if self._convolutions:
                x = x + self._convolutions[index].around(sublayer, self._backend.rms_norm(x, norm))
            else:
                x = sublayer(x, norm, x)
        return x


class DFlash:
    """Its whole state for a sequence is the context's keys and values: a store for each layer."""

    def __init__(
        self, checkpoint: DFlashCheckpoint, backend: Backend, embedding: EmbeddingTable, head: EmbeddingTable
    ) -> None:
        """`embedding` and `head` are the target's. The checkpoint's layers are given up as they are packed."""
        self.config = config = checkpoint.config
        self.dtype = backend.dtype
        self._backend, self.head_ids = backend, checkpoint.head_ids
        self._embedding = backend.embedding_table(checkpoint.embedding) if checkpoint.embedding else embedding
        self._head = backend.embedding_table(checkpoint.head) if checkpoint.head else head
        self.selector = Selector(checkpoint.selector, backend) if checkpoint.selector else None
        self.markov = MarkovHead(checkpoint.markov, backend) if checkpoint.markov else None
        mx.eval(self.head_ids)
        self._fc = backend.linear(checkpoint.fc)
        self._context_norm = backend.norm(checkpoint.context_norm, config.eps)
        self._layers = [_DFlashLayer(shape, checkpoint.layers.pop(0), config, backend) for shape in config.layers]
        self._norm = backend.norm(checkpoint.norm, config.eps)

    def make_caches(self) -> list[LayerKVCache]:
        return [layer.attention.make_cache() for layer in self._layers]

    def extend(self, stores: list[LayerKVCache], features: mx.array) -> None:
        """Add the context for the next positions, from the target's taps `[positions, taps * H]`."""
        context, layout = self._fc(features), TreeLayout.chain(stores[0].length, features.shape[0])
        for layer, store in zip(self._layers, stores, strict=True):
            layer.attention.append(layer.context_kv(context, self._context_norm), store, layout)

    def block(self, stores: list[LayerKVCache], anchor: int, rows: int) -> mx.array:
        """Hidden states `[rows, H]`. From the config's `first_row` on, they predict the tokens after the anchor."""
        config, start = self.config, stores[0].length
        x = self._embedding.rows(mx.array([anchor] + [config.mask_token] * (rows - 1))).astype(self._backend.dtype)
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        causal = {layer.causal for layer in self._layers}
        layouts = {flag: (TreeLayout.chain if flag else TreeLayout.block)(start, rows) for flag in causal}
        for layer, store in zip(self._layers, stores, strict=True):
            x = layer(x, store, layouts[layer.causal])
        return self._backend.rms_norm(x, self._norm)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.config.finish_logits(self._head(hidden))
