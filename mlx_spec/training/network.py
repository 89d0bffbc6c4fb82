"""The differentiable forward passes of DFlash and the Weaver, for many anchors at once.

They compute what `drafters/dflash.py` and `drafters/weaver.py` compute for one anchor, and a test compares the two.
In shapes, `H` is the target's hidden size, and `depth` is the number of tokens that a block predicts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.drafters.dflash import LayerConfig
from mlx_spec.kernels.attention import Rope
from mlx_spec.kernels.gradients import TrainingOps
from mlx_spec.training.initialize import EPS, ROPE_BASE
from mlx_spec.training.parameters import WEAVER_PREFIX, TrainablePair

WEAVER_BLOCK = WEAVER_PREFIX + "blocks.0"


class NetworkInputs(NamedTuple):
    """Several sequences, one after another, each with the same number of anchors."""

    context_lengths: list[int]  # one for each sequence
    anchors: mx.array  # [sequences, anchors]: positions
    aux_hidden: mx.array  # [sum of context lengths, target layer ids * H]
    final_hidden: mx.array  # [all anchors, H]: the target's state just before each anchor
    path_embeddings: mx.array  # [all anchors, depth, H]: of the anchor and of the tokens that follow it
    mask_embedding: mx.array  # [H]
    attention_masks: Sequence[Sequence[mx.array]] = ()  # for each DFlash layer and sequence: see `attention_mask`
    frozen_draft_hidden: mx.array | None = None  # [all anchors, depth, H]: from a DFlash that is not being trained


@dataclass(frozen=True)
class Network:
    """Runs a pair from its flat dictionary of parameters, which is what MLX differentiates."""

    pair: TrainablePair
    ops: TrainingOps

    def draft_hidden(self, inputs: NetworkInputs) -> mx.array:
        """Return DFlash's hidden states at the mask tokens, `[all anchors, depth, H]`."""
        if inputs.frozen_draft_hidden is not None:
            return inputs.frozen_draft_hidden
        config = self.pair.dflash
        context = self._norm("hidden_norm", self._linear("fc", inputs.aux_hidden))
        masks_shape = (inputs.anchors.size, config.block_size - 1, config.hidden_size)
        masks = mx.broadcast_to(inputs.mask_embedding, masks_shape)
        x = mx.concatenate([inputs.path_embeddings[:, :1], masks], axis=1) * config.embedding_scale
        for index, (layer, layer_masks) in enumerate(zip(config.layers, inputs.attention_masks, strict=True)):
            name = f"layers.{index}"
            normed = self._norm(f"{name}.input_layernorm", x)
            x = x + self._dflash_attention(f"{name}.self_attn", layer, normed, context, inputs, layer_masks)
            normed = self._norm(f"{name}.post_attention_layernorm", x)
            x = x + self._dflash_mlp(f"{name}.mlp", normed)
        _, mask_rows = mx.split(x, [1], axis=1)
        return self._norm("norm", mask_rows)

    def _dflash_mlp(self, name: str, x: mx.array) -> mx.array:
        gate = self._linear(f"{name}.gate_proj", x)
        up = self._linear(f"{name}.up_proj", x)
        return self._linear(f"{name}.down_proj", self.ops.swiglu(gate, up))

    def _dflash_attention(
        self,
        name: str,
        layer: LayerConfig,
        x: mx.array,
        context: mx.array,
        inputs: NetworkInputs,
        masks: Sequence[mx.array],
    ) -> mx.array:
        """Attend from the blocks `x`, `[all anchors, block size, H]`, to their sequence's context and to themselves."""
        rotate = self.pair.dflash.rope.rotate
        anchors = inputs.anchors.flatten()
        sequences = len(inputs.context_lengths)

        def project(kind: str, rows: mx.array) -> mx.array:
            heads = mx.unflatten(self._linear(f"{name}.{kind}_proj", rows), -1, (-1, layer.head_dim))
            if kind != "v":
                heads = self._norm(f"{name}.{kind}_norm", heads)
            return heads.swapaxes(-2, -3)

        def split_blocks(heads: mx.array) -> list[mx.array]:
            rows = heads.swapaxes(0, 1).flatten(1, 2)
            return _split_rows(rows, [rows.shape[1] // sequences] * sequences)

        # Each of these lists has one array of `[heads, rows, head_dim]` for each sequence.
        queries = split_blocks(rotate(project("q", x), anchors) * layer.scale)
        block_keys = split_blocks(rotate(project("k", x), anchors))
        block_values = split_blocks(project("v", x))
        context_keys = _split_rows(project("k", context), inputs.context_lengths)
        context_values = _split_rows(project("v", context), inputs.context_lengths)

        outputs = []
        for i, mask in enumerate(masks):
            rotated_context_keys = rotate(context_keys[i][None], 0)[0]
            keys = mx.concatenate([rotated_context_keys, block_keys[i]], axis=1)
            values = mx.concatenate([context_values[i], block_values[i]], axis=1)
            scores = queries[i].reshape(layer.kv_heads, -1, layer.head_dim) @ keys.swapaxes(1, 2)
            attended = self.ops.softmax(scores, mask) @ values
            outputs.append(attended.reshape(queries[i].shape).swapaxes(0, 1))
        return self._linear(f"{name}.o_proj", mx.concatenate(outputs).reshape(*x.shape[:2], -1))

    def weaver_hidden(self, inputs: NetworkInputs, draft_hidden: mx.array) -> mx.array:
        """Return the Weaver's hidden states before `lm_head_query_in`, `[all anchors, depth, rank]`.

        The Weaver is given the tokens that really followed each anchor (teacher forcing).
        """
        states = mx.concatenate([inputs.final_hidden[:, None], draft_hidden], axis=1)
        prefix = self._linear(WEAVER_PREFIX + "proposal_in", self._norm(WEAVER_PREFIX + "output_norm", states))
        x = self._linear(WEAVER_PREFIX + "token_in", self._norm(WEAVER_PREFIX + "embed_norm", inputs.path_embeddings))
        x = x + self._weaver_attention(x, prefix)
        x = x + self._weaver_mlp(x)
        return self._norm(WEAVER_PREFIX + "out_norm", x)

    def _weaver_attention(self, x: mx.array, prefix: mx.array) -> mx.array:
        """Attend from the path `x` to all of `prefix`, `[all anchors, block size, rank]`, and causally to itself."""
        config = self.pair.weaver
        block_size = self.pair.dflash.block_size
        depth = block_size - 1
        head_dim = config.rank // config.heads
        rope = Rope.plain(head_dim, config.rope_base or ROPE_BASE)

        def project(rows: mx.array) -> list[mx.array]:
            qkv = self._linear(f"{WEAVER_BLOCK}.qkv_proj", self._norm(f"{WEAVER_BLOCK}.norm_attn", rows))
            heads = mx.unflatten(qkv, -1, (-1, head_dim)).swapaxes(-2, -3)
            return list(mx.split(heads, 3, axis=1))

        _, prefix_keys, prefix_values = project(prefix)
        queries, path_keys, path_values = project(x)
        # The prefix starts at position 0 with the target's state, and the path at position 1 with the anchor.
        keys = mx.concatenate([rope.rotate(prefix_keys, 0), rope.rotate(path_keys, 1)], axis=2)
        values = mx.concatenate([prefix_values, path_values], axis=2)
        scores = rope.rotate(queries, 1) @ keys.swapaxes(-1, -2) * head_dim**-0.5
        visible = np.tri(depth, block_size + depth, k=block_size)
        mask = mx.array(np.where(visible, 0, -np.inf), mx.float32)
        attended = self.ops.softmax(scores, mask) @ values
        return self._linear(f"{WEAVER_BLOCK}.o_proj", attended.swapaxes(1, 2).flatten(2))

    def _weaver_mlp(self, x: mx.array) -> mx.array:
        normed = self._norm(f"{WEAVER_BLOCK}.norm_mlp", x)
        gate, up = mx.split(self._linear(f"{WEAVER_BLOCK}.gate_up_proj", normed), 2, axis=-1)
        return self._linear(f"{WEAVER_BLOCK}.down_proj", self.ops.swiglu(gate, up))

    def _linear(self, name: str, x: mx.array) -> mx.array:
        return self._add_bias(name, x @ self.pair.parameters[f"{name}.weight"].T)

    def _norm(self, name: str, x: mx.array) -> mx.array:
        eps = EPS if name.startswith(WEAVER_PREFIX) else self.pair.dflash.eps
        return self._add_bias(name, self.ops.rms_norm(x, self.pair.parameters[f"{name}.weight"], eps))

    def _add_bias(self, name: str, x: mx.array) -> mx.array:
        bias = self.pair.parameters.get(f"{name}.bias")
        return x if bias is None else x + bias


def _split_rows(x: mx.array, lengths: list[int]) -> list[mx.array]:
    """Split `x`, which is `[heads, rows, head_dim]`, into parts with these numbers of rows."""
    if len(lengths) == 1:
        return [x]
    return list(mx.split(x, list(accumulate(lengths[:-1])), axis=1))


def attention_mask(
    layer: LayerConfig, block_size: int, context_length: int, anchors: np.ndarray, locality_bias: float
) -> mx.array:
    """Return DFlash's additive attention mask for one sequence.

    All its blocks share one context. A block sees the part of the context before its anchor, and itself.
    `locality_bias` is the strength, from 0 to 1, of an ALiBi-style bias toward nearby positions. Without it, a new
    drafter takes very long to learn to attend to them.

    Returns:
        `[rows, context_length + rows]`, where `rows` are those of all blocks. With a locality bias, an axis of heads
        comes first.
    """
    row_anchors = np.repeat(anchors, block_size)
    row_blocks, offsets_in_block = np.divmod(np.arange(row_anchors.size), block_size)
    row_positions = row_anchors + offsets_in_block
    context_positions = np.arange(context_length)

    is_before_anchor = context_positions < row_anchors[:, None]
    is_same_block = row_blocks == row_blocks[:, None]
    visible = np.concatenate([is_before_anchor, is_same_block], axis=1)
    distances = row_positions[:, None] - np.concatenate([context_positions, row_positions])
    if layer.causal:
        visible &= distances >= 0
    if layer.window:
        visible &= np.abs(distances) < layer.window
    mask = np.where(visible, np.float32(0), np.float32(-np.inf))
    if not locality_bias:
        return mx.array(mask)
    # As in ALiBi, the heads' slopes form a geometric series.
    slopes = (locality_bias * 2.0 ** -np.linspace(0.5, 8, layer.heads)).astype(np.float32)
    return mx.array(mask - slopes[:, None, None] * np.abs(distances).astype(np.float32))
