"""The parts of a decoder layer, written over the coarse functions of a back end. Each adds to its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import mlx.core as mx

from mlx_spec.kernels.attention import Attention, AttentionSpec, ReferenceAttention
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaNet
from mlx_spec.kernels.experts import Experts
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Norm
from mlx_spec.kernels.quantized_cache import QuantizedReferenceKVCache


class State(Protocol):
    """A mixer's memory of one sequence."""

    @property
    def can_rewind(self) -> bool: ...

    def commit(self, path: Sequence[int]) -> None: ...

    def fork(self) -> "State": ...

    def export(self) -> tuple[mx.array, mx.array]: ...

    def restore(self, first: mx.array, second: mx.array, /) -> None: ...


class Mixer(Protocol):
    """Mixes across positions, and so has a state for each sequence."""

    def new_state(self) -> State: ...

    def __call__(self, x: mx.array, states: Sequence[Any], layouts: Sequence[TreeLayout]) -> mx.array: ...


class FeedForward(Protocol):
    def __call__(self, x: mx.array) -> mx.array: ...


def _by_sequence(x: mx.array, layouts: Sequence[TreeLayout]) -> list[mx.array]:
    ends = list(accumulate(layout.depths.size for layout in layouts[:-1]))
    return list(mx.split(x, ends)) if ends else [x]


@dataclass(frozen=True)
class Adapted:
    """A linear layer with a LoRA adapter."""

    base: Linear
    down: Linear
    up: Linear

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        return self.up(self.down(x, norm), None, self.base(x, norm, residual))


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    spec: AttentionSpec

    def new_state(self) -> State:
        return self.attention.make_cache()

    def __call__(self, x: mx.array, states: Sequence[Any], layouts: Sequence[TreeLayout]) -> mx.array:
        qkv = self.qkv(x, self.norm)
        if not any(isinstance(state, QuantizedReferenceKVCache) for state in states):
            return self.out(self.attention(qkv, states, layouts), None, x)
        twin = ReferenceAttention(self.spec, qkv.dtype)
        mixed = (
            (twin if isinstance(state, QuantizedReferenceKVCache) else self.attention)(rows, [state], [layout])
            for rows, state, layout in zip(_by_sequence(qkv, layouts), states, layouts, strict=True)
        )
        return self.out(mx.concatenate(list(mixed)), None, x)


@dataclass(frozen=True)
class LinearAttention:
    norm: Norm
    inputs: Linear
    delta_net: DeltaNet
    out: Linear

    def new_state(self) -> State:
        return self.delta_net.new_state()

    def __call__(self, x: mx.array, states: Sequence[Any], layouts: Sequence[TreeLayout]) -> mx.array:
        projected = self.inputs(x, self.norm)
        mixed = list(map(self.delta_net, _by_sequence(projected, layouts), states, layouts))
        return self.out(mx.concatenate(mixed) if len(mixed) > 1 else mixed[0], None, x)


@dataclass(frozen=True)
class MLP:
    norm: Norm
    gate_up: Linear
    down: Linear

    def __call__(self, x: mx.array) -> mx.array:
        return self.down(self.gate_up(x, self.norm), None, x)


@dataclass(frozen=True)
class SparseMLP:
    """A few experts chosen for each row, beside one gated expert that all rows share."""

    backend: Backend
    norm: Norm
    router: Linear  # a logit for each expert, and last the shared one's gate
    experts: Experts
    chosen: int
    renormalize: bool
    shared_gate_up: Linear
    shared_down: Linear

    def __call__(self, x: mx.array) -> mx.array:
        normed = self.backend.rms_norm(x, self.norm)
        logits = self.router(normed)
        chosen, logprobs = self.backend.top_k(logits[:, :-1], self.chosen)
        weights = mx.softmax(logprobs, axis=-1) if self.renormalize else mx.exp(logprobs)
        shared = mx.sigmoid(logits[:, -1:]) * self.shared_down(self.shared_gate_up(normed))
        return x + (self.experts(normed, chosen, weights) + shared)


@dataclass(frozen=True)
class DecoderLayer:
    mixer: Mixer
    feed_forward: FeedForward

    def __call__(self, x: mx.array, states: Sequence[Any], layouts: Sequence[TreeLayout]) -> mx.array:
        return self.feed_forward(self.mixer(x, states, layouts))
