"""Llama, and the models that have its layers: Mistral, Qwen2, SmolLM2, SmolLM3 and SmolVLM."""

import mlx.nn as nn

from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.backend import Backend
from mlx_spec.targets.native.from_mlx_lm import read_mlp, read_norm, read_rope, read_self_attention
from mlx_spec.targets.native.layers import DecoderLayer


def read_spec(layer: nn.Module, backend: Backend) -> AttentionSpec:
    module = layer.self_attn
    head_dim = round(module.scale**-2)  # Qwen2's module does not keep it.
    window = layer.args.sliding_window if getattr(layer, "use_sliding", False) else 0
    rope = read_rope(module.rope)
    return AttentionSpec(module.n_heads, module.n_kv_heads, head_dim, module.scale, rope, window=window)


def read_layer(layer: nn.Module, backend: Backend) -> DecoderLayer:
    attention = read_self_attention(layer, read_spec(layer, backend), backend)
    mlp = read_mlp(layer.mlp, read_norm(layer.post_attention_layernorm, backend), backend)
    return DecoderLayer(attention, mlp, backend)
