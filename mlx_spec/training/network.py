"""The pair as it is trained: many anchors at once, over parameters that have their checkpoint names."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.kernels.gradients import TrainingOps

Parameters = dict[str, mx.array]

HEAD_DIM = 64
ROPE_BASE = 10000.0
EPS = 1e-6
WEAVER = "weaver."  # the prefix of the Weaver's parameters


@dataclass(frozen=True)
class Sizes:
    hidden: int  # the target's
    taps: int
    block: int = 8
    layers: int = 2
    inner: int = 1024
    kv_heads: int = 3
    group: int = 3  # query heads for each KV head
    rank: int = 384  # the Weaver's width
    weaver_inner: int = 1024

    @classmethod
    def for_target(cls, hidden: int, taps: int) -> "Sizes":
        """In proportion to the defaults, which suit a hidden size of 960."""

        def scaled(size: int, unit: int) -> int:
            return unit * max(1, round(size * hidden / 960 / unit))

        inner = scaled(cls.inner, 64)
        return cls(
            hidden, taps, inner=inner, kv_heads=scaled(cls.kv_heads, 1), rank=scaled(cls.rank, 64), weaver_inner=inner
        )


class Inputs(NamedTuple):
    """Several sequences, one after another, each with the same number of anchors."""

    lengths: list[int]  # of each sequence's context
    anchors: np.ndarray  # [sequences, anchors]: positions
    features: mx.array  # [sum of lengths, taps * H]
    finals: mx.array  # [all anchors, H]: the target's state just before each
    paths: mx.array  # [all anchors, block - 1, H]: embeddings of the anchor and of the tokens that follow
    mask: mx.array  # [H]: the mask token's embedding


def initial_parameters(sizes: Sizes, seed: int) -> Parameters:
    rng, parameters = np.random.default_rng(seed), {}
    hidden, rank, queries = sizes.hidden, sizes.rank, sizes.kv_heads * sizes.group * HEAD_DIM

    def add(name: str, *shape: int, scale: float = 1.0) -> None:
        weight = rng.standard_normal(shape) / shape[1] ** 0.5 if len(shape) == 2 else np.ones(shape)
        parameters[f"{name}.weight"] = mx.array(scale * weight, mx.float32)
        if name.startswith(WEAVER) and not name.endswith(("qkv_proj", "o_proj", "query_in")):
            parameters[f"{name}.bias"] = mx.zeros(shape[:1])

    add("fc", hidden, sizes.taps * hidden)
    add("hidden_norm", hidden)
    add("norm", hidden, scale=0.5)
    for layer in (f"layers.{index}" for index in range(sizes.layers)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            add(f"{layer}.{name}", hidden)
        for x, outputs in (("q", queries), ("k", queries // sizes.group), ("v", queries // sizes.group)):
            add(f"{layer}.self_attn.{x}_proj", outputs, hidden)
        for x in "qk":
            add(f"{layer}.self_attn.{x}_norm", HEAD_DIM)
        for name in ("gate_proj", "up_proj"):
            add(f"{layer}.mlp.{name}", sizes.inner, hidden)
        add(f"{layer}.self_attn.o_proj", hidden, queries, scale=0)
        add(f"{layer}.mlp.down_proj", hidden, sizes.inner, scale=0)
    for norm, projection in (("output_norm", "proposal_in"), ("embed_norm", "token_in")):
        add(WEAVER + norm, hidden)
        add(WEAVER + projection, rank, hidden)
    for name in ("blocks.0.norm_attn", "blocks.0.norm_mlp", "out_norm"):
        add(WEAVER + name, rank)
    add(WEAVER + "blocks.0.qkv_proj", 3 * rank, rank)
    add(WEAVER + "blocks.0.o_proj", rank, rank, scale=0)
    add(WEAVER + "blocks.0.gate_up_proj", 2 * sizes.weaver_inner, rank)
    add(WEAVER + "blocks.0.down_proj", rank, sizes.weaver_inner, scale=0)
    add(WEAVER + "lm_head_query_in", hidden, rank, scale=0)
    return parameters


def _rope(x: mx.array, offset: int | mx.array) -> mx.array:
    return mx.fast.rope(x, HEAD_DIM, traditional=False, base=ROPE_BASE, scale=1.0, offset=offset)


def _split_heads(x: mx.array) -> mx.array:
    """`[..., rows, heads * dim]` as `[..., heads, rows, dim]`."""
    return mx.unflatten(x, -1, (-1, HEAD_DIM)).swapaxes(-2, -3)


def _pieces(x: mx.array, lengths: list[int], axis: int) -> list[mx.array]:
    return list(mx.split(x, list(accumulate(lengths[:-1])), axis=axis)) if len(lengths) > 1 else [x]


@dataclass(frozen=True)
class Network:
    sizes: Sizes
    parameters: Parameters
    ops: TrainingOps

    def draft_hidden(self, inputs: Inputs, nearness: float = 0.0) -> mx.array:
        """DFlash's proposing rows, `[all anchors, block - 1, H]`.

        `nearness` biases attention towards nearby positions. Without that start it takes very long to find them.
        """
        block, hidden = self.sizes.block, self.sizes.hidden
        context = self._norm("hidden_norm", self._linear("fc", inputs.features))
        masks = mx.broadcast_to(inputs.mask, (inputs.anchors.size, block - 1, hidden))
        x = mx.concatenate([inputs.paths[:, :1], masks], axis=1)
        biases = [self._bias(*sequence, nearness) for sequence in zip(inputs.lengths, inputs.anchors, strict=True)]
        for layer in (f"layers.{index}" for index in range(self.sizes.layers)):
            normed = self._norm(f"{layer}.input_layernorm", x)
            x = x + self._attend(f"{layer}.self_attn", normed, context, inputs, biases)
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{name}", normed) for name in ("gate_proj", "up_proj"))
            x = x + self._linear(f"{layer}.mlp.down_proj", self.ops.swiglu(gate, up))
        return self._norm("norm", mx.split(x, [1], axis=1)[1])

    def weaver_states(self, inputs: Inputs, draft_hidden: mx.array) -> mx.array:
        """Along each anchor's true path, `[all anchors, block - 1, rank]`, before `lm_head_query_in`."""
        name, block = WEAVER + "blocks.0", self.sizes.block
        states = mx.concatenate([inputs.finals[:, None], draft_hidden], axis=1)
        prefix = self._linear(WEAVER + "proposal_in", self._norm(WEAVER + "output_norm", states))
        x = self._linear(WEAVER + "token_in", self._norm(WEAVER + "embed_norm", inputs.paths))
        (_, prefix_keys, prefix_values), (queries, keys, values) = (
            mx.split(_split_heads(self._linear(f"{name}.qkv_proj", self._norm(f"{name}.norm_attn", rows))), 3, axis=1)
            for rows in (prefix, x)
        )
        keys = mx.concatenate([_rope(prefix_keys, 0), _rope(keys, 1)], axis=2)
        scores = _rope(queries, 1) @ keys.swapaxes(-1, -2) * HEAD_DIM**-0.5
        unseen = mx.array(np.where(np.tri(block - 1, 2 * block - 1, block), 0, -np.inf), mx.float32)
        mixed = self.ops.softmax(scores, unseen) @ mx.concatenate([prefix_values, values], axis=2)
        x = x + self._linear(f"{name}.o_proj", mixed.swapaxes(1, 2).flatten(2))
        gate, up = mx.split(self._linear(f"{name}.gate_up_proj", self._norm(f"{name}.norm_mlp", x)), 2, axis=-1)
        return self._norm(WEAVER + "out_norm", x + self._linear(f"{name}.down_proj", self.ops.swiglu(gate, up)))

    def _linear(self, name: str, x: mx.array) -> mx.array:
        y = x @ self.parameters[f"{name}.weight"].T
        return y + self.parameters[f"{name}.bias"] if f"{name}.bias" in self.parameters else y

    def _norm(self, name: str, x: mx.array) -> mx.array:
        y = self.ops.rms_norm(x, self.parameters[f"{name}.weight"], EPS)
        return y + self.parameters[f"{name}.bias"] if f"{name}.bias" in self.parameters else y

    def _bias(self, length: int, anchors: np.ndarray, nearness: float) -> mx.array:
        """For one sequence, over its context and then all its blocks: a block sees its own past and itself."""
        owners = np.repeat(anchors, self.sizes.block)
        positions = owners + np.arange(owners.size) % self.sizes.block
        blocks = np.arange(owners.size) // self.sizes.block
        seen = np.concatenate([np.arange(length) < owners[:, None], blocks == blocks[:, None]], axis=1)
        bias = np.where(seen, np.float32(0), np.float32(-np.inf))
        if not nearness:
            return mx.array(bias)
        heads = self.sizes.kv_heads * self.sizes.group
        distances = np.abs(positions[:, None] - np.concatenate([np.arange(length), positions])).astype(np.float32)
        slopes = (nearness * 2.0 ** -np.linspace(0.5, 8, heads)).astype(np.float32)
        return mx.array(bias - slopes[:, None, None] * distances)

    def _attend(self, name: str, x: mx.array, context: mx.array, inputs: Inputs, biases: list[mx.array]) -> mx.array:
        sizes, offsets = self.sizes, mx.array(inputs.anchors.flatten(), mx.int32)

        def project(kind: str, rows: mx.array) -> mx.array:
            y = mx.unflatten(self._linear(f"{name}.{kind}_proj", rows), -1, (-1, HEAD_DIM))
            return (y if kind == "v" else self._norm(f"{name}.{kind}_norm", y)).swapaxes(-2, -3)

        def by_sequence(y: mx.array) -> list[mx.array]:
            rows = y.swapaxes(0, 1).flatten(1, 2)
            return _pieces(rows, [rows.shape[1] // len(biases)] * len(biases), axis=1)

        queries = by_sequence(_rope(project("q", x), offsets) * HEAD_DIM**-0.5)
        keys, values = by_sequence(_rope(project("k", x), offsets)), by_sequence(project("v", x))
        past_keys, past_values = (_pieces(project(kind, context), inputs.lengths, axis=1) for kind in "kv")
        mixed = []
        for i, bias in enumerate(biases):
            all_keys = mx.concatenate([_rope(past_keys[i], 0), keys[i]], axis=1)
            scores = queries[i].reshape(sizes.kv_heads, -1, HEAD_DIM) @ all_keys.swapaxes(1, 2)
            weighted = self.ops.softmax(scores, bias) @ mx.concatenate([past_values[i], values[i]], axis=1)
            mixed.append(weighted.reshape(queries[i].shape).swapaxes(0, 1))
        return self._linear(f"{name}.o_proj", mx.concatenate(mixed).reshape(*x.shape[:2], -1))
