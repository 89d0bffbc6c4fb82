"""Where a run starts: the shapes of a pair, and its first parameters under their checkpoint names."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_spec.checkpoints.drafters import TargetShape
from mlx_spec.checkpoints.rope import plain_rope_fields
from mlx_spec.drafters.dflash import DFlashCheckpoint, DFlashConfig, LayerConfig
from mlx_spec.drafters.weaver import WeaverCheckpoint, WeaverConfig
from mlx_spec.kernels.attention import Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix, Norm

Parameters = dict[str, mx.array]

WEAVER = "weaver."  # the prefix of the Weaver's parameters
HEAD_DIM, GROUP = 64, 3  # query heads for each KV head
ROPE_BASE, EPS = 10000.0, 1e-6
BLOCK_SIZE, POOL_SIZE = 8, 32
WINDOW = 512  # a stored reply is no longer, so a long context looks to the drafter like those that it knows


class TrainablePair(NamedTuple):
    dflash: DFlashConfig
    weaver: WeaverConfig
    parameters: Parameters  # the Weaver's alone, if the DFlash stays as it is


def _scaled(size: int, hidden: int, unit: int, most: int) -> int:
    """`size` suits a hidden size of 960."""
    return min(most, unit * max(1, round(size * hidden / 960 / unit)))


def tapped_layers(layers: int) -> tuple[int, ...]:
    """Up to four layers, spread as z-lab spreads them. The last is never one."""
    last = max(layers - 3, 0)
    return tuple(sorted({round(min(1, last) + i * (last - min(1, last)) / 3) for i in range(4)}))


def new_dflash_config(target: TargetShape, layers: int, block_size: int, mask_token: int) -> DFlashConfig:
    kv_heads = _scaled(3, target.hidden_size, 1, 8)
    return DFlashConfig(
        hidden_size=target.hidden_size,
        intermediate_size=_scaled(1024, target.hidden_size, 64, 4096),
        vocab_size=target.vocab_size,
        target_layers=target.layers,
        target_layer_ids=tapped_layers(target.layers),
        block_size=block_size,
        mask_token=mask_token,
        eps=EPS,
        rope=Rope.plain(HEAD_DIM, ROPE_BASE),
        layers=(LayerConfig(GROUP * kv_heads, kv_heads, HEAD_DIM, HEAD_DIM**-0.5, False, WINDOW),) * layers,
        rope_fields=plain_rope_fields(ROPE_BASE),
    )


def _draw(rng: np.random.Generator, shapes: dict[str, tuple[int, ...]], silent: tuple[str, ...]) -> Parameters:
    """The matrices `silent` start at zero, so that a block starts by passing its input on."""
    parameters = {}
    for name, shape in shapes.items():
        weight = rng.standard_normal(shape, np.float32) / shape[1] ** 0.5 if len(shape) == 2 else np.ones(shape)
        parameters[f"{name}.weight"] = mx.array(weight * (not name.endswith(silent)), mx.float32)
    return parameters


def new_dflash(config: DFlashConfig, seed: int) -> Parameters:
    hidden, inner = config.hidden_size, config.intermediate_size
    shapes: dict[str, tuple[int, ...]] = {"fc": (hidden, len(config.target_layer_ids) * hidden)}
    for index, layer in enumerate(config.layers):
        queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
        inside = {
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
            **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (layer.head_dim,)),
            **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
            **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden)),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.down_proj": (hidden, inner),
        }
        shapes |= {f"layers.{index}.{name}": shape for name, shape in inside.items()}
    parameters = _draw(np.random.default_rng([seed, 0]), shapes, silent=("o_proj", "down_proj"))
    return {**parameters, "hidden_norm.weight": mx.ones(hidden), "norm.weight": mx.full((hidden,), 0.5)}


def new_weaver(hidden: int, depth: int, seed: int) -> tuple[WeaverConfig, Parameters]:
    rank, inner = _scaled(384, hidden, HEAD_DIM, 1024), _scaled(1024, hidden, 64, 2048)
    biased: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("output_norm", "embed_norm"), (hidden,)),
        **dict.fromkeys(("proposal_in", "token_in"), (rank, hidden)),
        **dict.fromkeys(("blocks.0.norm_attn", "blocks.0.norm_mlp", "out_norm"), (rank,)),
        "blocks.0.gate_up_proj": (2 * inner, rank),
        "blocks.0.down_proj": (rank, inner),
    }
    others = {
        "blocks.0.qkv_proj": (3 * rank, rank),
        "blocks.0.o_proj": (rank, rank),
        "lm_head_query_in": (hidden, rank),
    }
    parameters = _draw(np.random.default_rng([seed, 1]), {**biased, **others}, ("o_proj", "down_proj", "query_in"))
    parameters |= {f"{name}.bias": mx.zeros(shape[:1]) for name, shape in biased.items()}
    config = WeaverConfig(hidden, rank, rank // HEAD_DIM, depth, POOL_SIZE, ROPE_BASE)
    return config, {WEAVER + name: value for name, value in parameters.items()}


def _dense(matrix: Matrix) -> mx.array:
    if matrix.input_signs is None:
        return matrix.dense()
    return Backend(precise=True).linear(matrix.with_arrays({"bias": None}))(mx.eye(matrix.shape[1])).T


def _named(parts: dict[str, mx.array | Norm | list[Matrix]], prefix: str = "") -> Parameters:
    """A list of matrices becomes one, with the outputs of all."""
    parameters = {}
    for name, part in parts.items():
        if isinstance(part, list):
            biases = [matrix.bias for matrix in part if matrix.bias is not None]
            weight, bias = mx.concatenate(list(map(_dense, part))), mx.concatenate(biases) if biases else None
        else:
            weight, bias = (part.weight, part.bias) if isinstance(part, Norm) else (part, None)
        parameters[f"{prefix}{name}.weight"] = weight.astype(mx.float32)
        if bias is not None:
            parameters[f"{prefix}{name}.bias"] = bias.astype(mx.float32)
    return parameters


def dflash_parameters(checkpoint: DFlashCheckpoint) -> Parameters:
    parameters = _named({"fc": [checkpoint.fc], "hidden_norm": checkpoint.context_norm, "norm": checkpoint.norm})
    for index, (shape, layer) in enumerate(zip(checkpoint.config.layers, checkpoint.layers, strict=True)):
        ends = [shape.heads * shape.head_dim, (shape.heads + shape.kv_heads) * shape.head_dim]
        for kind, fused in _named({"qkv": layer.qkv}).items():
            for x, part in zip("qkv", mx.split(fused, ends), strict=True):
                parameters[f"layers.{index}.self_attn.{kind.replace('qkv', f'{x}_proj')}"] = part
        parts: dict[str, mx.array | Norm | list[Matrix]] = {
            "input_layernorm": layer.attention_norm,
            "post_attention_layernorm": layer.mlp_norm,
            "self_attn.q_norm": layer.q_norm,
            "self_attn.k_norm": layer.k_norm,
            "self_attn.o_proj": [layer.out],
            "mlp.gate_proj": [layer.gate],
            "mlp.up_proj": [layer.up],
            "mlp.down_proj": [layer.down],
        }
        parameters |= _named(parts, f"layers.{index}.")
    return parameters


def weaver_parameters(checkpoint: WeaverCheckpoint) -> Parameters | None:
    """None for a Weaver that is not of the kind that we train: v2, with one layer."""
    block = checkpoint.blocks[0]
    if block.gate is None or len(checkpoint.blocks) > 1:
        return None
    parts: dict[str, mx.array | Norm | list[Matrix]] = {
        "output_norm": checkpoint.state_norm,
        "proposal_in": [checkpoint.state_in],
        "embed_norm": checkpoint.token_norm,
        "token_in": [checkpoint.token_in],
        "blocks.0.norm_attn": block.attention_norm,
        "blocks.0.qkv_proj": block.qkv,
        "blocks.0.o_proj": [block.out],
        "blocks.0.norm_mlp": block.mlp_norm,
        "blocks.0.gate_up_proj": [block.gate, block.up],
        "blocks.0.down_proj": [block.down],
        "out_norm": checkpoint.query_norm,
        "lm_head_query_in": [checkpoint.query_out],
    }
    return _named(parts, WEAVER)
