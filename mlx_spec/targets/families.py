"""Reads the weights and constants of the tuned families out of mlx-lm's loaded modules."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama, qwen3, rope_utils

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.targets.layers import MLP, Layer, SelfAttention

LINEAR_MODULES = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)


class NotTuned(Exception):
    """The model has a part that the tuned decoder lacks. The message names it."""


def language_model(model: Any) -> Any:
    """The module that holds the body (`model`), the head and the sizes (`args`)."""
    if type(model) in (llama.Model, qwen3.Model):
        return model
    raise NotTuned(f"its architecture, {type(model).__module__.rpartition('.')[2]}, cannot verify trees yet")


def read_matrix(module: Any) -> Matrix:
    if type(module) not in LINEAR_MODULES:
        raise NotTuned(f"its {type(module).__name__} layers cannot verify trees yet")
    return Matrix.of(module)


def read_norm(module: Any, backend: Backend) -> Norm:
    return backend.norm(module.weight, module.eps)


def read_rope(module: Any) -> Rope:
    kind = type(module)
    if kind is nn.RoPE:
        return Rope(Rope.plain(module.dims, module.base).periods / module.scale, 1.0, module.traditional)
    if kind is rope_utils.DynamicNTKScalingRoPE:
        # It departs from plain RoPE only beyond the context length, where replies end.
        return Rope(Rope.plain(module.dims, module.base).periods, 1.0, module.traditional)
    if kind is rope_utils.SuScaledRoPE:
        return Rope(module._freqs.astype(mx.float32), module._scale)
    if kind in (rope_utils.Llama3RoPE, rope_utils.YarnRoPE, rope_utils.ProportionalRoPE):
        return Rope(module._freqs.astype(mx.float32), getattr(module, "mscale", 1.0), module.traditional)
    raise NotTuned(f"its {kind.__name__} cannot verify trees yet")


def read_attention(layer: Any, backend: Backend) -> AttentionSpec:
    module = layer.self_attn
    return AttentionSpec(
        heads=module.n_heads,
        kv_heads=module.n_kv_heads,
        head_dim=read_matrix(module.k_proj).shape[0] // module.n_kv_heads,
        scale=module.scale,
        rope=read_rope(module.rope),
        norms=(read_norm(module.q_norm, backend), read_norm(module.k_norm, backend)) if "q_norm" in module else None,
        window=layer.args.sliding_window if getattr(layer, "use_sliding", False) else 0,
    )


def read_layer(layer: Any, backend: Backend) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    return Layer(
        SelfAttention(
            read_norm(layer.input_layernorm, backend),
            backend.linear(*map(read_matrix, (attention.q_proj, attention.k_proj, attention.v_proj))),
            backend.attention(read_attention(layer, backend)),
            backend.linear(read_matrix(attention.o_proj)),
        ),
        MLP(
            read_norm(layer.post_attention_layernorm, backend),
            backend.gated_linear(read_matrix(mlp.gate_proj), read_matrix(mlp.up_proj)),
            backend.linear(read_matrix(mlp.down_proj)),
        ),
    )
