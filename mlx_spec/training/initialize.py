"""Chooses the shapes of a new DFlash and a new Weaver, and draws their initial parameters."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.checkpoints.drafters import TargetShape
from mlx_spec.checkpoints.rope import plain_rope_fields
from mlx_spec.drafters.dflash import DFlashConfig, LayerConfig
from mlx_spec.drafters.weaver import WeaverConfig
from mlx_spec.kernels.attention import Rope
from mlx_spec.training.parameters import WEAVER_PREFIX, Parameters

Shapes = dict[str, tuple[int, ...]]

HEAD_DIM = 64
MAX_QUERY_HEADS = 24
ROPE_BASE = 10000.0
EPS = 1e-6
BLOCK_SIZE = 8
POOL_SIZE = 32
# By default no example is longer than this window, so a long context looks to the drafter like its training data.
WINDOW = 512
BASE_HIDDEN_SIZE = 960  # The widths below were chosen for a target of this hidden size, and are scaled for others.


class PairSize(NamedTuple):
    """The shape of a new pair, for a target with `BASE_HIDDEN_SIZE`."""

    layers: int
    kv_heads: int
    query_heads_per_kv_head: int
    weaver_rank: int
    weaver_intermediate_size: int


# The keys are saved in `run.json`. The largest is the shape of the pair for `smollm2-360m`.
PAIR_SIZES = {
    "small": PairSize(layers=2, kv_heads=3, query_heads_per_kv_head=3, weaver_rank=384, weaver_intermediate_size=1024),
    "medium": PairSize(layers=4, kv_heads=3, query_heads_per_kv_head=3, weaver_rank=384, weaver_intermediate_size=1024),
    "large": PairSize(layers=4, kv_heads=6, query_heads_per_kv_head=2, weaver_rank=640, weaver_intermediate_size=1920),
}


def _scaled_width(base_width: int, hidden_size: int, multiple_of: int, maximum: int) -> int:
    multiples = round(base_width * hidden_size / BASE_HIDDEN_SIZE / multiple_of)
    return min(maximum, multiple_of * max(1, multiples))


def choose_target_layer_ids(target_layers: int) -> tuple[int, ...]:
    """Return up to four layers, spread evenly from the second to the third from last, as in z-lab's drafters."""
    last = max(target_layers - 3, 0)
    first = min(1, last)
    layer_ids = {round(first + i * (last - first) / 3) for i in range(4)}
    return tuple(sorted(layer_ids))


def new_dflash_config(target: TargetShape, size: PairSize, block_size: int, mask_token: int) -> DFlashConfig:
    """Return the shape of a new DFlash, whose widths follow the target's hidden size."""
    max_kv_heads = MAX_QUERY_HEADS // size.query_heads_per_kv_head
    kv_heads = _scaled_width(size.kv_heads, target.hidden_size, multiple_of=1, maximum=max_kv_heads)
    layer = LayerConfig(
        heads=size.query_heads_per_kv_head * kv_heads,
        kv_heads=kv_heads,
        head_dim=HEAD_DIM,
        scale=HEAD_DIM**-0.5,
        causal=False,
        window=WINDOW,
    )
    return DFlashConfig(
        hidden_size=target.hidden_size,
        intermediate_size=_scaled_width(1024, target.hidden_size, multiple_of=64, maximum=4096),
        vocab_size=target.vocab_size,
        target_layers=target.layers,
        target_layer_ids=choose_target_layer_ids(target.layers),
        block_size=block_size,
        mask_token=mask_token,
        eps=EPS,
        rope=Rope.plain(HEAD_DIM, ROPE_BASE),
        layers=(layer,) * size.layers,
        rope_fields=plain_rope_fields(ROPE_BASE),
    )


def new_dflash(config: DFlashConfig, seed: int) -> Parameters:
    """Return the initial parameters of a DFlash."""
    hidden_size = config.hidden_size
    shapes: Shapes = {"fc": (hidden_size, len(config.target_layer_ids) * hidden_size)}
    for index, layer in enumerate(config.layers):
        query_width = layer.heads * layer.head_dim
        kv_width = layer.kv_heads * layer.head_dim
        layer_shapes = {
            "input_layernorm": (hidden_size,),
            "post_attention_layernorm": (hidden_size,),
            "self_attn.q_norm": (layer.head_dim,),
            "self_attn.k_norm": (layer.head_dim,),
            "self_attn.k_proj": (kv_width, hidden_size),
            "self_attn.v_proj": (kv_width, hidden_size),
            "mlp.gate_proj": (config.intermediate_size, hidden_size),
            "mlp.up_proj": (config.intermediate_size, hidden_size),
            "self_attn.q_proj": (query_width, hidden_size),
            "self_attn.o_proj": (hidden_size, query_width),
            "mlp.down_proj": (hidden_size, config.intermediate_size),
        }
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer_shapes.items()}
    parameters = _initial_weights(np.random.default_rng([seed, 0]), shapes, zeroed=("o_proj", "down_proj"))
    parameters["hidden_norm.weight"] = mx.ones(hidden_size)
    parameters["norm.weight"] = mx.full((hidden_size,), 0.5)
    return parameters


def new_weaver(hidden_size: int, size: PairSize, max_depth: int, seed: int) -> tuple[WeaverConfig, Parameters]:
    """Return the shape and the initial parameters of a Weaver. At first it leaves DFlash's logits unchanged."""
    rank = _scaled_width(size.weaver_rank, hidden_size, multiple_of=HEAD_DIM, maximum=1024)
    intermediate_size = _scaled_width(size.weaver_intermediate_size, hidden_size, multiple_of=64, maximum=2048)
    with_bias: Shapes = {
        "output_norm": (hidden_size,),
        "embed_norm": (hidden_size,),
        "proposal_in": (rank, hidden_size),
        "token_in": (rank, hidden_size),
        "blocks.0.norm_attn": (rank,),
        "blocks.0.norm_mlp": (rank,),
        "out_norm": (rank,),
        "blocks.0.gate_up_proj": (2 * intermediate_size, rank),
        "blocks.0.down_proj": (rank, intermediate_size),
    }
    without_bias: Shapes = {
        "blocks.0.qkv_proj": (3 * rank, rank),
        "blocks.0.o_proj": (rank, rank),
        "lm_head_query_in": (hidden_size, rank),
    }
    rng = np.random.default_rng([seed, 1])
    parameters = _initial_weights(rng, with_bias | without_bias, zeroed=("o_proj", "down_proj", "query_in"))
    parameters |= {f"{name}.bias": mx.zeros(shape[:1]) for name, shape in with_bias.items()}
    config = WeaverConfig(
        hidden_size=hidden_size,
        rank=rank,
        heads=rank // HEAD_DIM,
        max_depth=max_depth,
        pool_size=POOL_SIZE,
        rope_base=ROPE_BASE,
    )
    return config, {WEAVER_PREFIX + name: value for name, value in parameters.items()}


def _initial_weights(rng: np.random.Generator, shapes: Shapes, zeroed: tuple[str, ...]) -> Parameters:
    """Return random matrices, and ones for the norms.

    Args:
        rng: Every matrix is drawn from it in the order of `shapes`, so that order is part of what a seed means.
        shapes: The shape of each module's weight.
        zeroed: Matrices whose names end in one of these start at zero, so that a layer at first passes its input on.
    """
    parameters = {}
    for name, shape in shapes.items():
        is_matrix = len(shape) == 2
        weight = rng.standard_normal(shape, np.float32) / shape[1] ** 0.5 if is_matrix else np.ones(shape)
        if name.endswith(zeroed):
            weight = weight * 0
        parameters[f"{name}.weight"] = mx.array(weight, mx.float32)
    return parameters
