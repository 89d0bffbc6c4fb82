"""Turns a loaded mlx-lm model into a target, once our layers have been checked against its own."""

import logging
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from mlx_spec.engine.protocols import Target
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.targets.native.from_mlx_lm import (
    NotNative,
    language_model,
    read_attention,
    read_layer,
    read_matrix,
    read_norm,
    read_parts,
)
from mlx_spec.targets.wrapped.detect import wrap

logger = logging.getLogger(__name__)

# Relative to a layer's largest change to its input. Some GPUs multiply float32 with ten bits of mantissa.
TOLERANCE = 0.01


def build_target(model: Any, backend: Backend) -> Target:
    """`model` may be lazy. It is emptied layer by layer, so that its weights are never held twice."""
    try:
        text = language_model(model)
        layers = text.model.layers
        tables = [
            read_matrix(module) for module in (text.model.embed_tokens, text.get("lm_head")) if module is not None
        ]
        backend = backend.for_target(list(read_parts(text, backend)))
        for layer in {_kind(layer): layer for layer in reversed(layers)}.values():
            # A second input, in case the first meets a near tie between two experts.
            if not any(_matches(layer, backend.for_check(), seed) for seed in range(2)):
                logger.warning("Our layers failed their check against mlx-lm's, so this model runs on those.")
                raise NotNative("the check failed")
    except NotNative as reason:
        logger.debug(f"This model runs on mlx-lm's own layers: {reason}.")
        return wrap(model, backend.for_wrapped_target())

    del text.model["embed_tokens"]
    text.pop("lm_head", None)
    embedding = backend.embedding_table(tables.pop(0))
    head = backend.embedding_table(tables.pop()) if tables else embedding
    mx.clear_cache()
    tuned = [read_layer(layers.pop(0), backend) for _ in range(len(layers))]
    mx.clear_cache()
    return NativeTarget(backend, embedding, tuned, read_norm(text.model.norm, backend), head, text.args.vocab_size)


def _kind(layer: Any) -> tuple[object, ...]:
    return *((name, type(module)) for name, module in layer.named_modules()), getattr(layer, "use_sliding", False)


def _matches(stock: Any, backend: Backend, seed: int) -> bool:
    """Verify a fork, commit its second branch and go on, beside the stock layer on each whole path."""
    layer = read_layer(stock, backend)
    x = mx.random.normal((4, stock.input_layernorm.weight.size), key=mx.random.key(seed))
    state = layer.mixer.new_state()
    fork = layer(x[:3], [state], [TreeLayout.tree(0, [-1, 0, 0])])
    state.commit([0, 2])
    ours = mx.concatenate([fork, layer(x[3:], [state], [TreeLayout.chain(2, 1)])])

    def run_stock(path: list[int]) -> mx.array:
        if "self_attn" not in stock:
            return stock(x[mx.array([path])])[0]
        mask = create_causal_mask(len(path), window_size=read_attention(stock, backend).window or None)
        return stock(x[mx.array([path])], mask)[0]

    expected = mx.concatenate([run_stock([0, 1]), run_stock([0, 2, 3])[1:]])
    return bool(mx.abs(ours - expected).max() <= TOLERANCE * mx.abs(expected - x).max())
