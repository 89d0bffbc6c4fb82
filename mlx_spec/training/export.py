"""Writes a trained pair: the DFlash in z-lab's layout, and the Weaver beside it."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_spec.checkpoints.drafters import WEAVER_FILE
from mlx_spec.checkpoints.tensors import FORMAT_VERSION
from mlx_spec.files import write_json, write_safetensors
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.targets.decoder import Decoder
from mlx_spec.training.network import EPS, HEAD_DIM, ROPE_BASE, WEAVER, Parameters, Sizes

POOL_SIZE = 32


def export_pair(
    out: Path, parameters: Parameters, sizes: Sizes, target: Decoder, taps: list[int], mask_token: int, bits: int | None
) -> None:
    """With `bits`, matrices are stored quantised, which only mlx-spec reads."""
    weaver = {name.removeprefix(WEAVER): value for name, value in parameters.items() if name.startswith(WEAVER)}
    dflash = {name: value for name, value in parameters.items() if not name.startswith(WEAVER)}
    metadata = {"mlx_spec_format": str(FORMAT_VERSION), "weaver_config": json.dumps(_weaver_config(sizes))}
    write_safetensors(out / WEAVER_FILE, _stored(weaver, bits), metadata)
    write_safetensors(out / "model.safetensors", _stored(dflash, bits), {"format": "pt"})
    write_json(out / "config.json", _dflash_config(sizes, target, taps, mask_token))


def _stored(parameters: Parameters, bits: int | None) -> Parameters:
    stored = {name: value.astype(mx.bfloat16) for name, value in parameters.items()}
    for name, value in list(stored.items()):
        if bits is not None and value.ndim == 2:
            arrays = Matrix(value).quantized(bits).arrays
            stored |= {f"{name.removesuffix('.weight')}.{part}": array for part, array in arrays.items()}
    return stored


def _dflash_config(sizes: Sizes, target: Decoder, taps: list[int], mask_token: int) -> dict[str, Any]:
    return {
        "architectures": ["DFlashDraftModel"],
        "attention_bias": False,
        "block_size": sizes.block,
        "dflash_config": {"block_size": sizes.block, "mask_token_id": mask_token, "target_layer_ids": taps},
        "dtype": "bfloat16",
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.inner,
        "layer_types": ["full_attention"] * sizes.layers,
        "mlx_spec_format": FORMAT_VERSION,
        "model_type": "qwen3",
        "num_attention_heads": sizes.kv_heads * sizes.group,
        "num_hidden_layers": sizes.layers,
        "num_key_value_heads": sizes.kv_heads,
        "num_target_layers": len(target.layers),
        "rms_norm_eps": EPS,
        "rope_parameters": {"rope_theta": ROPE_BASE, "rope_type": "default"},
        "vocab_size": target.vocab_size,
    }


def _weaver_config(sizes: Sizes) -> dict[str, Any]:
    return {
        "K": sizes.block - 1,
        "activation": "swiglu",
        "candidate_pool_size": POOL_SIZE,
        "d_embed": sizes.hidden,
        "d_model": sizes.hidden,
        "d_rank": sizes.rank,
        "mlp_dim": sizes.weaver_inner,
        "num_heads": sizes.rank // HEAD_DIM,
        "num_layers": 1,
        "rope_base": ROPE_BASE,
    }
