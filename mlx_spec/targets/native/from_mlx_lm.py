"""Builds native layers from the weights and constants of mlx-lm's loaded modules.

Modules are recognized by their exact type, because a subclass may compute something else.
"""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama, qwen3, qwen3_5, qwen3_5_moe, qwen3_next, rope_utils
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from mlx_lm.tuner.lora import LoRALinear

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend, ModelPart
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.linear import JoinedLinear, Linear
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.progress import progress_bar
from mlx_spec.targets.native.layers import (
    MLP,
    AdaptedLinear,
    DecoderLayer,
    FeedForward,
    LinearAttention,
    Mixer,
    SelfAttention,
    SparseMLP,
)
from mlx_spec.targets.native.value_range import fits_float16

LINEAR_MODULES = (
    nn.Linear,
    nn.QuantizedLinear,
    nn.Embedding,
    nn.QuantizedEmbedding,
    SwitchLinear,
    QuantizedSwitchLinear,
)
LORA_RANK_MULTIPLE = 32  # the matmul kernels read their inputs in runs of this many


class NotNative(Exception):
    """The model has a part that we do not implement natively. The message names the part."""


def language_model(model: nn.Module) -> nn.Module:
    """Return the module that holds the body (`model`), the head (`lm_head`) and the sizes (`args`)."""
    if type(model) in (llama.Model, qwen3.Model):
        return model
    if type(model) in (qwen3_5.Model, qwen3_5_moe.Model):
        return model.language_model
    architecture = type(model).__module__.rpartition(".")[2]
    raise NotNative(f"its architecture, {architecture}, has no native implementation")


def check_embedding_and_head(text_model: nn.Module) -> None:
    """Raise `NotNative` unless both are plain matrices. An adapter on either one rules out the native model."""
    _check_matrix(text_model.model.embed_tokens)
    if text_model.get("lm_head") is not None:
        _check_matrix(text_model.lm_head)


def _check_matrix(module: nn.Module) -> None:
    if type(module) not in LINEAR_MODULES or module.get("global_scale") is not None:
        raise NotNative(f"its {type(module).__name__} layers have no native implementation")


def read_matrix(module: nn.Module) -> Matrix:
    """Return the weights of a linear, embedding or expert module, without evaluating them."""
    _check_matrix(module)
    return Matrix.from_module(module)


def read_norm(module: nn.Module, backend: Backend) -> Norm:
    return backend.norm(module.weight, module.eps)


def read_rope(module: nn.Module) -> Rope:
    """Express one of mlx-lm's RoPE variants as a table of periods and a scale."""
    kind = type(module)
    if kind is nn.RoPE:
        periods = Rope.plain(module.dims, module.base).periods / module.scale
        return Rope(periods, interleaved=module.traditional)
    if kind is rope_utils.DynamicNTKScalingRoPE:
        # This variant differs from plain RoPE only beyond the context length, where generation stops.
        return Rope(Rope.plain(module.dims, module.base).periods, interleaved=module.traditional)
    if kind is rope_utils.SuScaledRoPE:
        return Rope(module._freqs.astype(mx.float32), scale=module._scale)
    if kind in (rope_utils.Llama3RoPE, rope_utils.YarnRoPE, rope_utils.ProportionalRoPE):
        scale = getattr(module, "mscale", 1.0)
        return Rope(module._freqs.astype(mx.float32), scale=scale, interleaved=module.traditional)
    raise NotNative(f"its {kind.__name__} has no native implementation")


def read_attention(layer: nn.Module, backend: Backend) -> AttentionSpec:
    """Describe the attention of a decoder layer, apart from its projections."""
    module = layer.self_attn
    gated = type(module) is qwen3_next.Qwen3NextAttention
    if gated:
        heads = module.num_attention_heads
        kv_heads = module.num_key_value_heads
    else:
        heads = module.n_heads
        kv_heads = module.n_kv_heads
    key_projection = module.k_proj.get("linear", module.k_proj)  # a LoRA layer holds its base layer as `linear`
    head_dim = read_matrix(key_projection).shape[0] // kv_heads
    rope = read_rope(module.rope)
    norms = None
    if "q_norm" in module:
        norms = (read_norm(module.q_norm, backend), read_norm(module.k_norm, backend))
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=module.scale,
        rope=rope,
        norms=norms,
        window=layer.args.sliding_window if getattr(layer, "use_sliding", False) else 0,
        gated=gated,
    )


def read_delta_net(module: nn.Module, backend: Backend) -> DeltaSpec:
    """Describe a gated DeltaNet module, apart from its projections."""
    conv = mx.contiguous(module.conv1d.weight[..., 0].T).astype(mx.float32)  # [kernel size, channels]
    a_log = module.A_log.astype(mx.float32)
    dt_bias = module.dt_bias.astype(mx.float32)
    mx.eval(conv, a_log, dt_bias)
    return DeltaSpec(
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        conv=conv,
        a_log=a_log,
        dt_bias=dt_bias,
        norm=read_norm(module.norm, backend),
    )


def read_experts(module: nn.Module) -> tuple[Matrix, Matrix, Matrix]:
    """Return the gate, up and down matrices of a set of experts."""
    return read_matrix(module.gate_proj), read_matrix(module.up_proj), read_matrix(module.down_proj)


def read_parts(text_model: nn.Module, backend: Backend) -> Iterator[ModelPart]:
    """Yield everything that a backend has to run for this model, without evaluating any large weight."""
    for _, module in text_model.named_modules():
        is_matrix = hasattr(module, "to_quantized") or "scales" in module
        is_unsupported_adapter = "lora_a" in module and type(module) is not LoRALinear
        if is_matrix or is_unsupported_adapter:
            yield read_matrix(module)  # raises `NotNative` for the unsupported kinds
        elif "self_attn" in module:
            yield read_attention(module, backend)
        elif "linear_attn" in module:
            yield read_delta_net(module.linear_attn, backend)
        elif "switch_mlp" in module:
            yield read_experts(module.switch_mlp)


def read_layers(mlx_lm_layers: list[nn.Module], backend: Backend, description: str) -> list[DecoderLayer]:
    """Move all layers to the backend, and show a bar meanwhile. Each is popped, so it is freed once it is packed."""
    layers = []
    with progress_bar() as bar:
        for _ in bar.track(range(len(mlx_lm_layers)), description=description):
            layers.append(read_layer(mlx_lm_layers.pop(0), backend))
    mx.clear_cache()
    return layers


def read_layer(layer: nn.Module, backend: Backend) -> DecoderLayer:
    """Return our version of one of mlx-lm's decoder layers, with its weights packed for `backend`."""
    return DecoderLayer(_read_mixer(layer, backend), _read_feed_forward(layer, backend))


def _read_mixer(layer: nn.Module, backend: Backend) -> Mixer:
    norm = read_norm(layer.input_layernorm, backend)
    if "linear_attn" in layer:
        module = layer.linear_attn
        in_proj = _read_linear(module, backend, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        delta_net = backend.delta_net(read_delta_net(module, backend))
        return LinearAttention(norm, in_proj, delta_net, _read_linear(module, backend, "out_proj"))
    module = layer.self_attn
    qkv_proj = _read_linear(module, backend, "q_proj", "k_proj", "v_proj")
    spec = read_attention(layer, backend)
    if backend.narrows_kv_cache and not backend.precise:
        spec = replace(spec, fits_float16=fits_float16(module, norm.weight, spec))
    return SelfAttention(norm, qkv_proj, backend.attention(spec), _read_linear(module, backend, "o_proj"), spec)


def _read_feed_forward(layer: nn.Module, backend: Backend) -> FeedForward:
    norm = read_norm(layer.post_attention_layernorm, backend)
    module = layer.mlp
    dense = module.get("shared_expert", module)  # the shared expert of a mixture has the form of a dense MLP
    gate_up = _read_gate_up(dense, backend)
    down = _read_linear(dense, backend, "down_proj")
    if "switch_mlp" not in module:
        return MLP(norm, gate_up, down)
    return SparseMLP(
        backend=backend,
        norm=norm,
        router=_read_linear(module, backend, "gate", "shared_expert_gate"),
        experts=backend.experts(*read_experts(module.switch_mlp)),
        experts_per_token=module.top_k,
        renormalize=module.norm_topk_prob,
        shared_gate_up=gate_up,
        shared_down=down,
    )


def _read_gate_up(mlp: nn.Module, backend: Backend) -> Linear:
    """Return the gate and up projections with their SwiGLU, which is fused into the matmul unless there is LoRA."""
    if LoRALinear in (type(mlp.gate_proj), type(mlp.up_proj)):
        return JoinedLinear([_read_linear(mlp, backend, "gate_proj", "up_proj")], gate=backend.swiglu)
    return backend.gated_linear(read_matrix(mlp.gate_proj), read_matrix(mlp.up_proj))


def _read_linear(parent: nn.Module, backend: Backend, *names: str) -> Linear:
    """Return one layer with the concatenated outputs of the children `names`. Without LoRA they are fused."""
    modules = [parent[name] for name in names]
    if any(type(module) is LoRALinear for module in modules):
        return JoinedLinear([_read_unfused_linear(module, backend) for module in modules], gate=None)
    return backend.linear(*(read_matrix(module) for module in modules))


def _read_unfused_linear(module: nn.Module, backend: Backend) -> Linear:
    """Return a single linear layer, with its LoRA adapter if it has one."""
    if type(module) is not LoRALinear:
        return backend.linear(read_matrix(module))
    rank = module.lora_a.shape[1]
    padding = -rank % LORA_RANK_MULTIPLE
    down = mx.pad(module.lora_a.T, [(0, padding), (0, 0)])
    up = mx.pad(module.lora_b.T * module.scale, [(0, 0), (0, padding)])
    return AdaptedLinear(
        base=backend.linear(read_matrix(module.linear)),
        down=backend.linear(Matrix(down)),
        up=backend.linear(Matrix(up)),
    )
