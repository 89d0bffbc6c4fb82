"""The parts of a decoder layer, written over the coarse functions of a back end. Each adds to its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlx_spec.kernels.attention import Attention
from mlx_spec.kernels.layout import Layout
from mlx_spec.kernels.linear import Linear
from mlx_spec.kernels.matrix import Norm


class State(Protocol):
    """A mixer's memory of one sequence."""

    def commit(self, path: Sequence[int]) -> None: ...

    def export(self) -> tuple[mx.array, mx.array]: ...

    def restore(self, first: mx.array, second: mx.array, /) -> None: ...


class Mixer(Protocol):
    """Mixes across positions, and so has a state for each sequence."""

    def new_state(self) -> State: ...

    def __call__(self, x: mx.array, states: Sequence[Any], layouts: Sequence[Layout]) -> mx.array: ...


class FeedForward(Protocol):
    def __call__(self, x: mx.array) -> mx.array: ...


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear

    def new_state(self) -> State:
        return self.attention.new_store()

    def __call__(self, x: mx.array, states: Sequence[Any], layouts: Sequence[Layout]) -> mx.array:
        return self.out(self.attention(self.qkv(x, self.norm), states, layouts), None, x)


@dataclass(frozen=True)
class MLP:
    norm: Norm
    gate_up: Linear
    down: Linear

    def __call__(self, x: mx.array) -> mx.array:
        return self.down(self.gate_up(x, self.norm), None, x)


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward

    def __call__(self, x: mx.array, states: Sequence[Any], layouts: Sequence[Layout]) -> mx.array:
        return self.feed_forward(self.mixer(x, states, layouts))
