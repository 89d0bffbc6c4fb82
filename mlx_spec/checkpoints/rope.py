"""A drafter's RoPE, from either spelling of a Transformers config."""

import math
from typing import Any

import mlx.core as mx

from mlx_spec.checkpoints.tensors import Fields
from mlx_spec.kernels.attention import Rope

FIELDS = ("rope_theta", "rope_parameters", "rope_scaling", "max_position_embeddings")


def rope_fields(config: Fields) -> dict[str, Any]:
    return {name: value for name in FIELDS if (value := config.get(name, object, None)) is not None}


def plain_rope_fields(base: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_theta": base, "rope_type": "default"}}


def read_rope(config: Fields, dims: int) -> Rope:
    fields = Fields(config.source, config.get("rope_parameters", dict, {}), config.get("rope_scaling", dict, {}))
    base = config.get("rope_theta", float, None) or fields.get("rope_theta", float, 10000.0)
    kind = fields.get("rope_type", str, None) or fields.get("type", str, "default")
    fields.require("partial_rotary_factor", 1)
    plain = Rope.plain(dims, base)
    if kind == "default":
        return plain
    if kind == "linear":
        return Rope(plain.periods * fields.get("factor", float))
    if kind == "yarn":
        original = fields.size("original_max_position_embeddings", None) or config.size("max_position_embeddings")
        return _yarn(plain, base, original, fields)
    raise config.refusal(f"has RoPE scaling of type {kind!r}, which is not supported")


def _yarn(plain: Rope, base: float, original: int, fields: Fields) -> Rope:
    """Not mlx-lm's, which ignores `truncate`."""
    factor, pairs = fields.get("factor", float), plain.periods.size
    low, high = (
        pairs * math.log(original / (2 * math.pi * fields.get(name, float, turns))) / math.log(base)
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if fields.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = mx.clip((mx.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0

    mscale, all_dims = fields.get("mscale", float, 0), fields.get("mscale_all_dim", float, 0)
    scale = magnitude(mscale) / magnitude(all_dims) if mscale and all_dims else magnitude(1)
    return Rope(plain.periods / (1 - slowed + slowed / factor), fields.get("attention_factor", float, scale))
