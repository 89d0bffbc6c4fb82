"""The parts of a native decoder layer, written over a backend's fused operations.

A layer is a mixer (attention or a gated DeltaNet) followed by a feed-forward block. Each of these two sublayers
takes `x [rows, hidden_size]`, applies its own input norm if it has one, and returns its output plus a given residual.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, cast

import mlx.core as mx

from mlx_spec.kernels.attention import Attention, AttentionSpec
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.compilation import compiled
from mlx_spec.kernels.delta import DeltaNet, DeltaState
from mlx_spec.kernels.experts import Experts
from mlx_spec.kernels.kv_cache import LayerKVCache
from mlx_spec.kernels.layout import TreeLayout, split_rows
from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Norm
from mlx_spec.kernels.transformer import FusedLayer, TransformerLayer

MixerState = LayerKVCache | DeltaState  # what a mixer remembers of one sequence


class Mixer(Protocol):
    """The part of a layer that mixes information across positions, and so has a state for each sequence."""

    def new_state(self) -> MixerState: ...

    def __call__(
        self, x: mx.array, states: Sequence[MixerState], layouts: Sequence[TreeLayout], residual: mx.array | None
    ) -> mx.array:
        """Run the rows of several sequences, each with its layout and a state of the kind that `new_state` makes."""


class FeedForward(Protocol):
    """The part of a layer that treats each row separately."""

    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array: ...


@dataclass(frozen=True)
class AdaptedLinear:
    """A linear layer with a LoRA adapter, which computes `base(x) + up(down(x))`."""

    base: Linear
    down: Linear
    up: Linear

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        return self.up(self.down(x, norm), residual=self.base(x, norm, residual))


@dataclass(frozen=True)
class SelfAttention:
    """A mixer with softmax attention over a KV cache."""

    norm: Norm | None
    qkv_proj: Linear
    attention: Attention
    out_proj: Linear
    spec: AttentionSpec

    def new_state(self) -> LayerKVCache:
        return self.attention.make_cache()

    def __call__(
        self, x: mx.array, states: Sequence[MixerState], layouts: Sequence[TreeLayout], residual: mx.array | None
    ) -> mx.array:
        states = cast("Sequence[LayerKVCache]", states)
        mixed = self.attention(self.qkv_proj(x, self.norm), states, layouts)
        return self.out_proj(mixed, residual=residual)


@dataclass(frozen=True)
class LinearAttention:
    """A mixer with a gated DeltaNet, whose recurrent state does not grow with the sequence."""

    norm: Norm | None
    in_proj: Linear
    delta_net: DeltaNet
    out_proj: Linear

    def new_state(self) -> DeltaState:
        return self.delta_net.new_state()

    def __call__(
        self, x: mx.array, states: Sequence[MixerState], layouts: Sequence[TreeLayout], residual: mx.array | None
    ) -> mx.array:
        states = cast("Sequence[DeltaState]", states)
        projected = split_rows(self.in_proj(x, self.norm), [layout.depths.size for layout in layouts])
        outputs = list(map(self.delta_net, projected, states, layouts))
        mixed = mx.concatenate(outputs) if len(outputs) > 1 else outputs[0]
        return self.out_proj(mixed, residual=residual)


@dataclass(frozen=True)
class MLP:
    """A dense feed-forward block. `gate_up` includes the activation."""

    norm: Norm | None
    gate_up: Linear
    down: Linear

    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array:
        return self.down(self.gate_up(x, self.norm), residual=residual)


@compiled(shapeless=True)
def _add_gated(residual: mx.array | None, y: mx.array, gate: mx.array) -> mx.array:
    gated = mx.sigmoid(gate) * y
    return gated if residual is None else residual + gated


@dataclass(frozen=True)
class SharedExpert:
    """An expert that all rows take, and that cannot be one of the `Experts`. One of the router's logits gates it."""

    mlp: MLP
    logit_index: int


@dataclass(frozen=True)
class SparseMLP:
    """A mixture of experts. `norm` comes before the experts, and `router_norm` before the router."""

    norm: Norm | None
    router_norm: Norm | None
    router: Linear
    experts: Experts
    shared: SharedExpert | None = None

    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array:
        logits = self.router(x, self.router_norm)
        if self.shared is not None:
            index = self.shared.logit_index
            residual = _add_gated(residual, self.shared.mlp(x, None), logits[:, index : index + 1])
        return self.experts(x, logits, self.norm, residual)


@dataclass(frozen=True)
class DecoderLayer:
    """One layer of a native model, in which each sublayer's output is added to its input."""

    mixer: Mixer
    feed_forward: FeedForward
    backend: Backend

    def __call__(self, x: mx.array, states: Sequence[MixerState], layouts: Sequence[TreeLayout]) -> mx.array:
        if self._fused is not None and not layouts[0].is_grid:
            return self._fused(x, cast("Sequence[LayerKVCache]", states), layouts)
        x = self.mixer(x, states, layouts, x)
        return self.feed_forward(x, x)

    @cached_property
    def _fused(self) -> FusedLayer | None:
        """The whole layer as one operation of the backend, if it is made of attention and a dense MLP."""
        mixer = self.mixer
        mlp = self.feed_forward
        if not isinstance(mixer, SelfAttention) or not isinstance(mlp, MLP) or mixer.norm is None or mlp.norm is None:
            return None
        attention = (mixer.norm, mixer.qkv_proj, mixer.attention, mixer.out_proj)
        return self.backend.fused(TransformerLayer(*attention, mlp.norm, mlp.gate_up, mlp.down))
