"""The settings of one reply, and the checks on them."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_spec.engine.protocols import GrammarMatcher
from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.layout import MAX_NODES
from mlx_spec.kernels.sampling import SamplingParams

SamplerFunction = Callable[[mx.array], mx.array]
LogitsProcessor = Callable[[mx.array, mx.array], mx.array]


class KVQuantization(NamedTuple):
    """Of the keys and values, once there are `start` positions."""

    bits: int
    group_size: int
    start: int


@dataclass(frozen=True)
class SequenceSettings:
    max_tokens: int = 256  # -1 for no limit
    tree_size: int = 1
    sampling: SamplingParams = field(default_factory=SamplingParams)
    sampler: SamplerFunction | None = None
    logits_processors: Sequence[LogitsProcessor] = ()
    eos_ids: frozenset[int] = frozenset()
    prefill_step_size: int = 512
    guide: GrammarMatcher | None = None  # before the reply's first token
    rejection: bool = False  # Leviathan's rule of acceptance
    quantization: KVQuantization | None = None
    marks: Sequence[int] = ()  # lengths within the prompt to which the context should be able to go back


def whole_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ArgumentError(f"{name} must be a whole number{_bounds(low, high)}, not {value!r}.")
    return int(value)


def real_number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        raise ArgumentError(f"{name} must be a number{_bounds(low, high)}, not {value!r}.")
    return float(value)


def _bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of {low} or more" if low > -math.inf else ""


def checked_max_tokens(value: Any) -> int:
    return -1 if value == -1 else whole_number("max_tokens (or -1 for no limit)", value, 1)


def checked_tree_size(value: Any, auto: int) -> int:
    return auto if value == "auto" else whole_number("tree_size (or 'auto')", value, 1, MAX_NODES)


def checked_sampling(
    temperature: Any = 0.0, top_p: Any = 1.0, top_k: Any = 0, min_p: Any = 0.0, seed: Any = None
) -> SamplingParams:
    return SamplingParams(
        temperature=real_number("temperature", temperature, 0),
        top_p=real_number("top_p", top_p, 0, 1) or 1.0,  # 0 switches it off, as in mlx-lm
        top_k=whole_number("top_k", top_k, 0),
        min_p=real_number("min_p", min_p, 0, 1),
        seed=secrets.randbits(64) if seed is None else whole_number("seed", seed),
    )
