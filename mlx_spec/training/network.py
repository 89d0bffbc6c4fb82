"""The pair as it is trained: many anchors at once."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.drafters.dflash import LayerConfig
from mlx_spec.kernels.attention import Rope
from mlx_spec.kernels.gradients import TrainingOps
from mlx_spec.training.initialize import EPS, ROPE_BASE, WEAVER, TrainablePair


class Inputs(NamedTuple):
    """Several sequences, one after another, each with the same number of anchors."""

    lengths: list[int]  # of each sequence's context
    anchors: np.ndarray  # [sequences, anchors]: positions
    features: mx.array  # [sum of lengths, taps * H]
    finals: mx.array  # [all anchors, H]: the target's state just before each
    paths: mx.array  # [all anchors, block - 1, H]: embeddings of the anchor and of the tokens that follow
    mask: mx.array  # [H]: the mask token's embedding
    hidden: mx.array | None = None  # the proposing rows of a DFlash that is not being trained


def _pieces(x: mx.array, lengths: list[int], axis: int) -> list[mx.array]:
    return list(mx.split(x, list(accumulate(lengths[:-1])), axis=axis)) if len(lengths) > 1 else [x]


@dataclass(frozen=True)
class Network:
    pair: TrainablePair
    ops: TrainingOps

    def draft_hidden(self, inputs: Inputs, nearness: float = 0.0) -> mx.array:
        """DFlash's proposing rows, `[all anchors, block - 1, H]`.

        `nearness` biases attention towards nearby positions. Without that start it takes very long to find them.
        """
        if inputs.hidden is not None:
            return inputs.hidden
        config = self.pair.dflash
        context = self._norm("hidden_norm", self._linear("fc", inputs.features))
        masks = mx.broadcast_to(inputs.mask, (inputs.anchors.size, config.block_size - 1, config.hidden_size))
        x = mx.concatenate([inputs.paths[:, :1], masks], axis=1) * config.embedding_scale
        sequences = list(zip(inputs.lengths, inputs.anchors, strict=True))
        biases = {shape: [self._bias(shape, *one, nearness) for one in sequences] for shape in set(config.layers)}
        for index, shape in enumerate(config.layers):
            layer = f"layers.{index}"
            normed = self._norm(f"{layer}.input_layernorm", x)
            x = x + self._attend(f"{layer}.self_attn", shape, normed, context, inputs, biases[shape])
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{name}", normed) for name in ("gate_proj", "up_proj"))
            x = x + self._linear(f"{layer}.mlp.down_proj", self.ops.swiglu(gate, up))
        return self._norm("norm", mx.split(x, [1], axis=1)[1])

    def weaver_states(self, inputs: Inputs, draft_hidden: mx.array) -> mx.array:
        """Along each anchor's true path, `[all anchors, block - 1, rank]`, before `lm_head_query_in`."""
        name, block, config = WEAVER + "blocks.0", self.pair.dflash.block_size, self.pair.weaver
        head_dim = config.rank // config.heads
        rope = Rope.plain(head_dim, config.rope_base or ROPE_BASE)

        def project(rows: mx.array) -> list[mx.array]:
            qkv = self._linear(f"{name}.qkv_proj", self._norm(f"{name}.norm_attn", rows))
            return list(mx.split(mx.unflatten(qkv, -1, (-1, head_dim)).swapaxes(-2, -3), 3, axis=1))

        states = mx.concatenate([inputs.finals[:, None], draft_hidden], axis=1)
        prefix = self._linear(WEAVER + "proposal_in", self._norm(WEAVER + "output_norm", states))
        x = self._linear(WEAVER + "token_in", self._norm(WEAVER + "embed_norm", inputs.paths))
        (_, prefix_keys, prefix_values), (queries, keys, values) = project(prefix), project(x)
        keys = mx.concatenate([rope.rotate(prefix_keys, 0), rope.rotate(keys, 1)], axis=2)
        scores = rope.rotate(queries, 1) @ keys.swapaxes(-1, -2) * head_dim**-0.5
        unseen = mx.array(np.where(np.tri(block - 1, 2 * block - 1, block), 0, -np.inf), mx.float32)
        mixed = self.ops.softmax(scores, unseen) @ mx.concatenate([prefix_values, values], axis=2)
        x = x + self._linear(f"{name}.o_proj", mixed.swapaxes(1, 2).flatten(2))
        gate, up = mx.split(self._linear(f"{name}.gate_up_proj", self._norm(f"{name}.norm_mlp", x)), 2, axis=-1)
        return self._norm(WEAVER + "out_norm", x + self._linear(f"{name}.down_proj", self.ops.swiglu(gate, up)))

    def _with_bias(self, name: str, y: mx.array) -> mx.array:
        bias = self.pair.parameters.get(f"{name}.bias")
        return y if bias is None else y + bias

    def _linear(self, name: str, x: mx.array) -> mx.array:
        return self._with_bias(name, x @ self.pair.parameters[f"{name}.weight"].T)

    def _norm(self, name: str, x: mx.array) -> mx.array:
        eps = EPS if name.startswith(WEAVER) else self.pair.dflash.eps
        return self._with_bias(name, self.ops.rms_norm(x, self.pair.parameters[f"{name}.weight"], eps))

    def _bias(self, shape: LayerConfig, length: int, anchors: np.ndarray, nearness: float) -> mx.array:
        """For one sequence, over its context and then all its blocks: a block sees its own past and itself."""
        block = self.pair.dflash.block_size
        owners = np.repeat(anchors, block)
        positions, blocks = owners + np.arange(owners.size) % block, np.arange(owners.size) // block
        seen = np.concatenate([np.arange(length) < owners[:, None], blocks == blocks[:, None]], axis=1)
        behind = positions[:, None] - np.concatenate([np.arange(length), positions])
        if shape.causal:
            seen &= behind >= 0
        if shape.window:
            seen &= np.abs(behind) < shape.window
        bias = np.where(seen, np.float32(0), np.float32(-np.inf))
        if not nearness:
            return mx.array(bias)
        slopes = (nearness * 2.0 ** -np.linspace(0.5, 8, shape.heads)).astype(np.float32)
        return mx.array(bias - slopes[:, None, None] * np.abs(behind).astype(np.float32))

    def _attend(
        self, name: str, shape: LayerConfig, x: mx.array, context: mx.array, inputs: Inputs, biases: list[mx.array]
    ) -> mx.array:
        rotate, offsets = self.pair.dflash.rope.rotate, mx.array(inputs.anchors.flatten(), mx.int32)

        def project(kind: str, rows: mx.array) -> mx.array:
            y = mx.unflatten(self._linear(f"{name}.{kind}_proj", rows), -1, (-1, shape.head_dim))
            return (y if kind == "v" else self._norm(f"{name}.{kind}_norm", y)).swapaxes(-2, -3)

        def by_sequence(y: mx.array) -> list[mx.array]:
            rows = y.swapaxes(0, 1).flatten(1, 2)
            return _pieces(rows, [rows.shape[1] // len(biases)] * len(biases), axis=1)

        queries = by_sequence(rotate(project("q", x), offsets) * shape.scale)
        keys, values = by_sequence(rotate(project("k", x), offsets)), by_sequence(project("v", x))
        past_keys, past_values = (_pieces(project(kind, context), inputs.lengths, axis=1) for kind in "kv")
        mixed = []
        for i, bias in enumerate(biases):
            all_keys = mx.concatenate([rotate(past_keys[i][None], 0)[0], keys[i]], axis=1)
            scores = queries[i].reshape(shape.kv_heads, -1, shape.head_dim) @ all_keys.swapaxes(1, 2)
            weighted = self.ops.softmax(scores, bias) @ mx.concatenate([past_values[i], values[i]], axis=1)
            mixed.append(weighted.reshape(queries[i].shape).swapaxes(0, 1))
        return self._linear(f"{name}.o_proj", mx.concatenate(mixed).reshape(*x.shape[:2], -1))
