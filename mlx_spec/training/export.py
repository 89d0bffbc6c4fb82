"""Writes a trained pair: the DFlash in z-lab's layout, and the Weaver beside it."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_spec.checkpoints import zlab
from mlx_spec.checkpoints.drafters import WEAVER_FILE
from mlx_spec.checkpoints.tensors import FORMAT_VERSION
from mlx_spec.drafters.dflash import DFlashConfig
from mlx_spec.files import write_json, write_safetensors
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.training.initialize import WEAVER, Parameters, TrainablePair


def export_pair(out: Path, pair: TrainablePair, bits: int | None) -> None:
    """With `bits`, matrices are stored quantised, which only mlx-spec reads."""
    weaver = {name.removeprefix(WEAVER): value for name, value in pair.parameters.items() if name.startswith(WEAVER)}
    dflash = {name: value for name, value in pair.parameters.items() if not name.startswith(WEAVER)}
    metadata = {"mlx_spec_format": str(FORMAT_VERSION), "weaver_config": json.dumps(_weaver_config(pair))}
    write_safetensors(out / WEAVER_FILE, _stored(weaver, bits), metadata)
    if dflash:
        write_safetensors(out / "model.safetensors", _stored(dflash, bits), {"format": "pt"})
        write_json(out / "config.json", _dflash_config(pair.dflash, "layers.0.self_attn.q_proj.bias" in dflash))


def fits_layout(config: DFlashConfig) -> bool:
    """Whether z-lab's config can say all that `config` does."""
    written = zlab.parse_config(_dflash_config(config, False), Path())
    return {**vars(written), "rope": None} == {**vars(config), "rope": None}


def _stored(parameters: Parameters, bits: int | None) -> Parameters:
    stored = {name: value.astype(mx.bfloat16) for name, value in parameters.items()}
    for name, value in list(stored.items()):
        if bits is not None and value.ndim == 2:
            arrays = Matrix(value).quantized(bits).arrays
            stored |= {f"{name.removesuffix('.weight')}.{part}": array for part, array in arrays.items()}
    return stored


def _dflash_config(config: DFlashConfig, biased: bool) -> dict[str, Any]:
    layer, causal = config.layers[0], {layer.causal for layer in config.layers}
    window = max(layer.window for layer in config.layers)
    return {
        "architectures": ["DFlashDraftModel"],
        "attention_bias": biased,
        "block_size": config.block_size,
        "dflash_config": {
            "block_size": config.block_size,
            "final_logit_softcapping": config.softcap or None,
            "input_embedding_scale": config.embedding_scale,
            "mask_token_id": config.mask_token,
            "output_multiplier": config.output_multiplier,
            "target_layer_ids": list(config.target_layer_ids),
        },
        "dtype": "bfloat16",
        "head_dim": layer.head_dim,
        "hidden_act": "silu",
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        **({"is_causal": layer.causal} if len(causal) == 1 else {}),
        "layer_types": ["sliding_attention" if layer.window else "full_attention" for layer in config.layers],
        "mlx_spec_format": FORMAT_VERSION,
        "model_type": "qwen3",
        "num_attention_heads": layer.heads,
        "num_hidden_layers": len(config.layers),
        "num_key_value_heads": layer.kv_heads,
        "num_target_layers": config.target_layers,
        "rms_norm_eps": config.eps,
        **config.rope_fields,
        "sliding_window": window or None,
        "use_sliding_window": bool(window),
        "vocab_size": config.vocab_size,
    }


def _weaver_config(pair: TrainablePair) -> dict[str, Any]:
    config = pair.weaver
    return {
        "K": config.max_depth,
        "activation": "swiglu",
        "candidate_pool_size": config.pool_size,
        "d_embed": config.hidden_size,
        "d_model": config.hidden_size,
        "d_rank": config.rank,
        "mlp_dim": pair.parameters[WEAVER + "blocks.0.down_proj.weight"].shape[1],
        "num_heads": config.heads,
        "num_layers": 1,
        "rope_base": config.rope_base,
    }
