"""Reads the weights and constants of the tuned families out of mlx-lm's loaded modules."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama, qwen3, qwen3_5, qwen3_5_moe, qwen3_next, rope_utils
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from mlx_lm.tuner.lora import LoRALinear

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend, Part
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.linear import JoinedLinear, Linear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.targets.native.layers import (
    MLP,
    Adapted,
    DecoderLayer,
    FeedForward,
    LinearAttention,
    Mixer,
    SelfAttention,
    SparseMLP,
)

LINEAR_MODULES = (
    nn.Linear,
    nn.QuantizedLinear,
    nn.Embedding,
    nn.QuantizedEmbedding,
    SwitchLinear,
    QuantizedSwitchLinear,
)


class NotNative(Exception):
    """The model has a part that the tuned decoder lacks. The message names it."""


def language_model(model: Any) -> Any:
    """The module that holds the body (`model`), the head and the sizes (`args`)."""
    if type(model) in (llama.Model, qwen3.Model):
        return model
    if type(model) in (qwen3_5.Model, qwen3_5_moe.Model):
        return model.language_model
    raise NotNative(f"its architecture, {type(model).__module__.rpartition('.')[2]}, is not a tuned one")


def read_matrix(module: Any) -> Matrix:
    if type(module) not in LINEAR_MODULES or module.get("global_scale") is not None:
        raise NotNative(f"its {type(module).__name__} layers are not tuned")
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
    raise NotNative(f"its {kind.__name__} is not tuned")


def read_attention(layer: Any, backend: Backend) -> AttentionSpec:
    module = layer.self_attn
    gated = type(module) is qwen3_next.Qwen3NextAttention
    heads, kv_heads = (
        (module.num_attention_heads, module.num_key_value_heads) if gated else (module.n_heads, module.n_kv_heads)
    )
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=read_matrix(module.k_proj.get("linear", module.k_proj)).shape[0] // kv_heads,
        scale=module.scale,
        rope=read_rope(module.rope),
        norms=(read_norm(module.q_norm, backend), read_norm(module.k_norm, backend)) if "q_norm" in module else None,
        window=layer.args.sliding_window if getattr(layer, "use_sliding", False) else 0,
        gated=gated,
    )


def read_delta_net(module: Any, backend: Backend) -> DeltaSpec:
    arrays = [
        a.astype(mx.float32) for a in (mx.contiguous(module.conv1d.weight[..., 0].T), module.A_log, module.dt_bias)
    ]
    mx.eval(arrays)
    sizes = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim
    return DeltaSpec(*sizes, arrays[0], arrays[1], arrays[2], read_norm(module.norm, backend))


def read_experts(module: Any) -> tuple[Matrix, Matrix, Matrix]:
    return read_matrix(module.gate_proj), read_matrix(module.up_proj), read_matrix(module.down_proj)


def read_parts(text: Any, backend: Backend) -> Iterator[Part]:
    """All that a back end has to run, without reading any large weight."""
    for _, module in text.named_modules():
        if (
            hasattr(module, "to_quantized")
            or "scales" in module
            or ("lora_a" in module and type(module) is not LoRALinear)
        ):
            yield read_matrix(module)
        elif "self_attn" in module:
            yield read_attention(module, backend)
        elif "linear_attn" in module:
            yield read_delta_net(module.linear_attn, backend)
        elif "switch_mlp" in module:
            yield read_experts(module.switch_mlp)


def _linear(module: Any, backend: Backend, *names: str) -> Linear:
    if not any(type(module[name]) is LoRALinear for name in names):
        return backend.linear(*(read_matrix(module[name]) for name in names))
    return JoinedLinear([_adapted(module[name], backend) for name in names], None)


def _adapted(module: Any, backend: Backend) -> Linear:
    if type(module) is not LoRALinear:
        return backend.linear(read_matrix(module))
    spare = -module.lora_a.shape[1] % 32  # kernels take inputs in runs of 32
    down, up = (
        mx.pad(module.lora_a.T, [(0, spare), (0, 0)]),
        mx.pad(module.lora_b.T * module.scale, [(0, 0), (0, spare)]),
    )
    return Adapted(*map(backend.linear, (read_matrix(module.linear), Matrix(down), Matrix(up))))


def _read_mixer(layer: Any, backend: Backend) -> Mixer:
    norm = read_norm(layer.input_layernorm, backend)
    if "linear_attn" in layer:
        module = layer.linear_attn
        inputs = _linear(module, backend, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        return LinearAttention(
            norm, inputs, backend.delta_net(read_delta_net(module, backend)), _linear(module, backend, "out_proj")
        )
    qkv = _linear(layer.self_attn, backend, "q_proj", "k_proj", "v_proj")
    spec = read_attention(layer, backend)
    return SelfAttention(norm, qkv, backend.attention(spec), _linear(layer.self_attn, backend, "o_proj"), spec)


def _read_feed_forward(layer: Any, backend: Backend) -> FeedForward:
    norm, module = read_norm(layer.post_attention_layernorm, backend), layer.mlp
    dense = module.get("shared_expert", module)
    if LoRALinear in (type(dense.gate_proj), type(dense.up_proj)):
        gate_up: Linear = JoinedLinear([_linear(dense, backend, "gate_proj", "up_proj")], backend.swiglu)
    else:
        gate_up = backend.gated_linear(read_matrix(dense.gate_proj), read_matrix(dense.up_proj))
    down = _linear(dense, backend, "down_proj")
    if "switch_mlp" not in module:
        return MLP(norm, gate_up, down)
    router, experts = (
        _linear(module, backend, "gate", "shared_expert_gate"),
        backend.experts(*read_experts(module.switch_mlp)),
    )
    return SparseMLP(backend, norm, router, experts, module.top_k, module.norm_topk_prob, gate_up, down)


def read_layer(layer: Any, backend: Backend) -> DecoderLayer:
    return DecoderLayer(_read_mixer(layer, backend), _read_feed_forward(layer, backend))
