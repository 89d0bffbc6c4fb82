"""Gemma 4: Gemma 3 with normed values. Its sizes add shared KV caches and per-layer inputs, or experts."""

import mlx.core as mx
import mlx.nn as nn

from mlx_spec.kernels.activation import Activation
from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.backend import Backend
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.targets.native.from_mlx_lm import (
    read_experts,
    read_linear,
    read_matrix,
    read_mlp,
    read_norm,
    read_rope,
    read_self_attention,
)
from mlx_spec.targets.native.gemma import DenseAndSparseMLP, GemmaLayer, GemmaTarget, PerLayerBlock, PerLayerInputs
from mlx_spec.targets.native.layers import FeedForward, SparseMLP


def read_spec(layer: nn.Module, backend: Backend) -> AttentionSpec:
    module = layer.self_attn
    query_norm = read_norm(module.q_norm, backend)
    return AttentionSpec(
        heads=module.n_heads,
        kv_heads=module.n_kv_heads,
        head_dim=module.head_dim,
        scale=module.scale,
        rope=read_rope(module.rope),
        norms=(query_norm, read_norm(module.k_norm, backend) if module.has_kv else query_norm),
        window=layer.config.sliding_window if module.is_sliding else 0,
        normed_values=True,
        shares_cache=not module.has_kv,
    )


def read_layer(layer: nn.Module, backend: Backend) -> GemmaLayer:
    module = layer.self_attn
    # Where the keys' projection also gives the values, it is held twice. That adds under 1% to the weights.
    keys_and_values = ("k_proj", "k_proj" if module.use_k_eq_v else "v_proj") if module.has_kv else ()
    per_layer = None
    if layer.hidden_size_per_layer_input:
        per_layer = PerLayerBlock(
            gate=read_linear(layer, backend, "per_layer_input_gate"),
            projection=read_linear(layer, backend, "per_layer_projection"),
            norm=read_norm(layer.post_per_layer_input_norm, backend),
        )
    scale = layer.layer_scalar.astype(backend.dtype)
    mx.eval(scale)
    return GemmaLayer(
        read_self_attention(layer, read_spec(layer, backend), backend, keys_and_values),
        _read_feed_forward(layer, backend),
        backend,
        mixer_norm=read_norm(layer.post_attention_layernorm, backend),
        feed_forward_norm=read_norm(layer.post_feedforward_layernorm, backend),
        per_layer=per_layer,
        scale=scale,
    )


def _read_feed_forward(layer: nn.Module, backend: Backend) -> FeedForward:
    dense = read_mlp(layer.mlp, read_norm(layer.pre_feedforward_layernorm, backend), backend, Activation.GEGLU)
    if not layer.enable_moe:
        return dense
    router = layer.router
    spec = read_experts(
        layer.experts.switch_glu, layer.config.top_k_experts, Activation.GEGLU, scales=router.per_expert_scale
    )
    sparse = SparseMLP(
        norm=read_norm(layer.pre_feedforward_layernorm_2, backend),
        router_norm=backend.norm(router.scale.astype(backend.dtype) * router.scale.size**-0.5, router.eps),
        router=read_linear(router, backend, "proj", may_pad=True),
        experts=backend.experts(spec),
    )
    dense_norm = read_norm(layer.post_feedforward_layernorm_1, backend)
    return DenseAndSparseMLP(backend, dense, dense_norm, sparse, read_norm(layer.post_feedforward_layernorm_2, backend))


def complete(target: NativeTarget, text_model: nn.Module) -> GemmaTarget:
    body = text_model.model
    backend = target.backend
    per_layer_inputs = None
    if body.hidden_size_per_layer_input:
        per_layer_inputs = PerLayerInputs(
            backend,
            embedding=backend.embedding_table(read_matrix(body.pop("embed_tokens_per_layer"))),
            projection=read_linear(body, backend, "per_layer_model_projection"),
            norm=read_norm(body.per_layer_projection_norm, backend),
            pad_token=text_model.args.pad_token_id,
        )
    target.embedding_scale = body.embed_scale  # Gemma 4's drafters were trained on what its first layer gets.
    return GemmaTarget(
        **vars(target),
        input_scale=body.embed_scale,
        cache_indices=list(body.previous_kvs),
        per_layer_inputs=per_layer_inputs,
        soft_cap=text_model.final_logit_softcapping,
    )
