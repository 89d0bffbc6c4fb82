"""Tiny random models, written by mlx-lm's own classes."""

import copy
import importlib
import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_spec.checkpoints.target import read_target
from mlx_spec.targets.build import build_target
from tests.support.architectures import config_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
HYBRID = FIXTURES / "target_qwen3_5"
EOS = 511
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"

_COMMON = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "vocab_size": 512,
    "max_position_embeddings": 400,
    "tie_word_embeddings": False,
    "rope_theta": 1000.0,
    "eos_token_id": EOS,
}
_HYBRID = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
_KINDS = {"qwen3_5": _HYBRID, "qwen3_5_moe": _HYBRID | _EXPERTS}


def random_model(config):
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    # Norms differ from 1, and the rest is large enough for the context to matter.
    weights = [
        (name, 1 + 0.2 * mx.random.normal(w.shape) if "norm" in name else w - 3 if "A_log" in name else 2 * w)
        for name, w in tree_flatten(model.parameters())
    ]
    for name, weight in weights:
        if "lm_head" in name or "embed_tokens" in name:
            weight[EOS] = 0  # so that replies go on
            weight *= config.get("sharpness", 1) if "lm_head" in name else 1
        elif name.endswith(("sinks", "gate.weight")) and not weight.any():
            weight[:] = mx.random.normal(weight.shape)
    return model.load_weights(weights).eval()


def write_model(folder, kind, bits, dtype=mx.float32, mode="affine", **overrides):
    tuned = {"model_type": kind, **_COMMON, **_KINDS.get(kind, {})}
    config = {**(tuned if kind in ("llama", "qwen3", *_KINDS) else config_of(kind)), "eos_token_id": EOS, **overrides}
    model = random_model(config)
    model.set_dtype(dtype)
    if bits:
        config["quantization"] = {"bits": bits, "group_size": {"affine": 64, "nvfp4": 16}.get(mode, 32), "mode": mode}
        nn.quantize(model, **config["quantization"])
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(HYBRID / "tokenizer.json", folder)
    tokenizer_config = json.loads((HYBRID / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({**tokenizer_config, "chat_template": TEMPLATE}))
    return folder


def load_mlx_lm_model(folder):
    """mlx-lm's own, in float32."""
    model, _ = read_target(folder)
    model.set_dtype(mx.float32)
    return model


def native_target(folder, backend):
    return build_target(load_mlx_lm_model(folder), backend)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def assert_close(actual, expected, atol=2e-4):
    actual, expected = (np.array(mx.array(a).astype(mx.float32)) for a in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=0, equal_nan=False)


def assert_same_bits(actual, expected):
    assert_close(actual, expected, atol=0)
