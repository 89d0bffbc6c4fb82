"""The parts that the towers share: a ViT's block, two-dimensional RoPE, and the loop over the blocks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.checkpoints.tower import TowerTensors
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.compilation import compiled
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.tower import Layer, TowerOps


class AxialRope:
    """RoPE in which half of each head's pairs of channels turn with one coordinate of a patch, and half with the other.

    Args:
        positions: `[patches, 2]`.
        head_dim: The number of channels in a head.
        base: The base of the frequencies.
        parts: A head is split into so many equal parts, and each pairs its first half with its second.
    """

    def __init__(self, positions: np.ndarray, head_dim: int, base: float, parts: int) -> None:
        pairs = head_dim // 4
        angles = positions[:, :, None] * float(base) ** (-np.arange(pairs) / pairs)
        angles = angles.reshape(len(positions), 1, parts, -1)
        self._parts = parts
        self._cos = mx.array(np.cos(angles), mx.float32)
        self._sin = mx.array(np.sin(angles), mx.float32)

    def __call__(self, x: mx.array) -> mx.array:
        """Rotate `x [patches, heads, head_dim]`."""
        first, second = mx.split(x.reshape(*x.shape[:2], self._parts, -1), 2, axis=-1)
        return mx.concatenate(_rotate(first, second, self._cos, self._sin), axis=-1).reshape(x.shape)


@compiled(shapeless=True)
def _rotate(first: mx.array, second: mx.array, cos: mx.array, sin: mx.array) -> list[mx.array]:
    return [(first * cos - second * sin).astype(first.dtype), (first * sin + second * cos).astype(first.dtype)]


def read_layer_norm(ops: TowerOps, tensors: TowerTensors, name: str, width: int, eps: float) -> Layer:
    return ops.layer_norm(tensors.take(f"{name}.weight", width), tensors.take(f"{name}.bias", width), eps)


class VitWeights(NamedTuple):
    """The norms and the matrices of a `VitBlock`, in the order in which they are applied."""

    attention_norm: Layer
    qkv: Matrix
    out: Matrix
    mlp_norm: Layer
    up: Matrix
    down: Matrix


class VitBlock:
    """Attention and then an MLP, each with a LayerNorm before it and a residual. Qwen and SmolVLM have these."""

    def __init__(self, ops: TowerOps, weights: VitWeights, heads: int) -> None:
        self._ops = ops
        self._heads = heads
        self._attention_norm = weights.attention_norm
        self._qkv = ops.linear(weights.qkv)
        self._out = ops.linear(weights.out)
        self._mlp_norm = weights.mlp_norm
        self._up = ops.linear(weights.up)
        self._down = ops.linear(weights.down)

    def __call__(self, x: mx.array, rope: AxialRope | None) -> mx.array:
        qkv = self._qkv(self._attention_norm(x)).reshape(len(x), 3 * self._heads, -1)
        queries, keys, values = mx.split(qkv, 3, axis=1)
        if rope is not None:
            queries = rope(queries)
            keys = rope(keys)
        x = self._out(self._ops.attend(queries, keys, values, qkv.shape[-1] ** -0.5), residual=x)
        return self._down(self._ops.gelu(self._up(self._mlp_norm(x))), residual=x)


def run_blocks(blocks: Sequence[Callable[..., mx.array]], x: mx.array, rope: AxialRope | None) -> mx.array:
    """Run `x [patches, width]` through the blocks. Each is evaluated by itself, which bounds the memory in use."""
    for block in blocks:
        x = block(x, rope)
        mx.eval(x)
    return x


def in_precision_of(backend: Backend) -> AbstractContextManager[None]:
    """Enclose a tower's run. A `precise` backend turns TF32 off in it, and none times it as a round of decoding."""
    return Backend(precise=backend.precise).running_round(lambda: 0)
