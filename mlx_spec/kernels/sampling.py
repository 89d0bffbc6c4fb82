"""Position-keyed sampling and top-k, as plain-MLX twins."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b

import mlx.core as mx
import numpy as np


@dataclass(frozen=True)
class SamplingParams:
    """How a token is picked. The filters look at the distribution before temperature, as in mlx-lm."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0

    def keys(self, positions: Iterable[int]) -> mx.array:
        """`[positions, 2]` uint32: all that the noise at each position depends on, apart from the token."""
        digests = (blake2b(f"{self.seed}:{position}".encode(), digest_size=8).digest() for position in positions)
        return mx.array(np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2))


def _scramble(x: mx.array) -> mx.array:
    # The constants of Chris Wellons's `lowbias32` integer hash.
    x = (x ^ (x >> 16)) * mx.array(0x7FEB352D, mx.uint32)
    x = (x ^ (x >> 15)) * mx.array(0x846CA68B, mx.uint32)
    return x ^ (x >> 16)


def gumbel(tokens: mx.array, keys: mx.array) -> mx.array:
    """Standard Gumbel noise for `tokens [rows, n]` at the positions of `keys [rows, 2]`."""
    bits = _scramble(_scramble(tokens.astype(mx.uint32) + keys[:, :1]) ^ keys[:, 1:])
    # The noise is largest where `uniform` is smallest, which is where floats are finest.
    uniform = mx.minimum(((bits >> 1).astype(mx.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -mx.log(-mx.log1p(-uniform))


def argmax(logits: mx.array) -> mx.array:
    return mx.argmax(logits, axis=-1).astype(mx.int32)


def filtered(logits: mx.array, sampling: SamplingParams) -> mx.array:
    """Less each row's largest, and with minus infinity for the tokens that fail a filter."""
    x = logits.astype(mx.float32)
    x = x - x.max(axis=-1, keepdims=True)
    floor = mx.log(mx.array(sampling.min_p))
    if sampling.top_p < 1:
        ranked = -mx.sort(-x, axis=-1)
        above = mx.cumsum(mx.softmax(ranked, axis=-1), axis=-1, inclusive=False)
        floor = mx.maximum(floor, mx.where(above < sampling.top_p, ranked, 0).min(axis=-1, keepdims=True))
    if 0 < sampling.top_k < x.shape[-1]:
        floor = mx.maximum(floor, mx.topk(x, sampling.top_k, axis=-1).min(axis=-1, keepdims=True))
    return mx.where(x >= floor, x, -mx.inf)


def sample(logits: mx.array, sampling: SamplingParams, keys: mx.array) -> mx.array:
    """One token for each row of `logits`, by Gumbel-max among the tokens that pass the filters."""
    return argmax(filtered(logits, sampling) + sampling.temperature * gumbel(mx.arange(logits.shape[-1])[None], keys))


def best_of(scores: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """The indices and values of each row's `k` largest scores, best first."""
    indices = mx.sort(mx.argpartition(-scores, k - 1, axis=-1)[..., :k], axis=-1)
    order = mx.argsort(-mx.take_along_axis(scores, indices, axis=-1), axis=-1)
    indices = mx.take_along_axis(indices, order, axis=-1)
    return indices.astype(mx.int32), mx.take_along_axis(scores, indices, axis=-1)


def log_softmax(logits: mx.array) -> mx.array:
    x = logits.astype(mx.float32)
    return x - mx.logsumexp(x, axis=-1, keepdims=True)


def top_k(logits: mx.array, k: int) -> tuple[mx.array, mx.array]:
    """Each row's `k` likeliest tokens, best first, and their log-probabilities over the whole row."""
    return best_of(log_softmax(logits), k)
