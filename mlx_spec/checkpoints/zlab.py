"""DFlash and DFlash 2 in z-lab's layout: `config.json` and `model.safetensors`."""

from pathlib import Path
from typing import Any

from mlx_spec.checkpoints.rope import read_rope, rope_fields
from mlx_spec.checkpoints.tensors import Fields, Tensors, check_format_version
from mlx_spec.drafters.convolution import ConvolutionWeights
from mlx_spec.drafters.dflash import DFlashCheckpoint, DFlashConfig, LayerConfig, LayerWeights

# Other publishers reuse the architecture's name for other maths, and mark it with other values for these.
FIXED_SETTINGS = {
    **dict.fromkeys(("attention_sink_bias", "use_swa", "attention_value_scale", "projector_type", "attention_mode")),
    "partial_rotary_factor": 1,
    "hidden_act": "silu",
    "markov_head_type": "vanilla",
}


def parse_config(content: dict[str, Any], source: Path) -> DFlashConfig:
    fields = Fields(source, content.get("dflash_config"), content)
    check_format_version(content.get("mlx_spec_format"), source)
    for name, supported in FIXED_SETTINGS.items():
        fields.require(name, supported)

    hidden, heads, count = (fields.size(name) for name in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    head_dim, kv_heads = fields.size("head_dim", hidden // heads), fields.size("num_key_value_heads", heads)
    kinds = fields.get("layer_types", list, ["full_attention"] * count)
    if len(kinds) != count or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise fields.refusal(f"does not list {count} full or sliding layer_types")
    windows = [fields.size("sliding_window") if kind == "sliding_attention" else 0 for kind in kinds]
    is_second = "DFlash2" in str(content.get("architectures"))
    taps, group, rank, top_k = (
        fields.size(name) if is_second else 0
        for name in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    )
    sizes = heads, kv_heads, head_dim, head_dim**-0.5
    return DFlashConfig(
        hidden_size=hidden,
        intermediate_size=fields.size("intermediate_size"),
        vocab_size=fields.size("vocab_size"),
        target_layers=fields.size("num_target_layers", None),
        target_layer_ids=tuple(
            fields.get("target_layer_ids", list, None) or _spread_taps(fields.size("num_target_layers"), count)
        ),
        block_size=fields.size("block_size", 16),
        mask_token=fields.get("mask_token_id", int),
        eps=fields.get("rms_norm_eps", float, 1e-6),
        rope=read_rope(fields, head_dim),
        layers=tuple(
            LayerConfig(*sizes, fields.get("is_causal", bool, window > 0), window, conv_taps=taps, conv_group=group)
            for window in windows
        ),
        embedding_scale=fields.get("input_embedding_scale", float, 1.0),
        output_multiplier=fields.get("output_multiplier", float, 1.0),
        softcap=max(fields.get("final_logit_softcapping", float, 0.0), 0.0),
        selector_rank=rank,
        selector_top_k=top_k,
        rope_fields=rope_fields(fields),
    )


def _spread_taps(target_layers: int, count: int) -> list[int]:
    if count == 1:
        return [target_layers // 2]
    return [round(1 + i * (target_layers - 4) / (count - 1)) for i in range(count)]


def read_weights(config: DFlashConfig, biased: bool, tensors: Tensors) -> DFlashCheckpoint:
    hidden = config.hidden_size
    return DFlashCheckpoint(
        config,
        fc=tensors.matrix("fc", hidden, len(config.target_layer_ids) * hidden),
        context_norm=tensors.take("hidden_norm.weight", hidden),
        layers=[_read_layer(config, index, biased, tensors) for index in range(len(config.layers))],
        norm=tensors.take("norm.weight", hidden),
    )


def _read_layer(config: DFlashConfig, index: int, biased: bool, tensors: Tensors) -> LayerWeights:
    name, shape = f"layers.{index}", config.layers[index]
    hidden, inner, queries = config.hidden_size, config.intermediate_size, shape.heads * shape.head_dim
    kv = [tensors.matrix(f"{name}.self_attn.{x}_proj", shape.kv_heads * shape.head_dim, hidden, biased) for x in "kv"]
    return LayerWeights(
        attention_norm=tensors.take(f"{name}.input_layernorm.weight", hidden),
        qkv=[tensors.matrix(f"{name}.self_attn.q_proj", queries, hidden, biased), *kv],
        context_kv=kv,
        q_norm=tensors.take(f"{name}.self_attn.q_norm.weight", shape.head_dim),
        k_norm=tensors.take(f"{name}.self_attn.k_norm.weight", shape.head_dim),
        out=tensors.matrix(f"{name}.self_attn.o_proj", hidden, queries, biased),
        mlp_norm=tensors.take(f"{name}.post_attention_layernorm.weight", hidden),
        gate=tensors.matrix(f"{name}.mlp.gate_proj", inner, hidden),
        up=tensors.matrix(f"{name}.mlp.up_proj", inner, hidden),
        down=tensors.matrix(f"{name}.mlp.down_proj", hidden, inner),
        convolutions=tuple(
            ConvolutionWeights(
                tensors.take(f"{name}.{x}_conv.base_kernel", 2, shape.conv_taps, hidden),
                tensors.matrix(
                    f"{name}.{x}_conv.kernel_projection", 2 * shape.conv_taps * hidden // shape.conv_group, hidden
                ),
            )
            for x in ("attention", "mlp")
            if shape.conv_taps
        ),
    )
