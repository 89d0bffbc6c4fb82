"""Writes Qwen3.5-9B and its uzu bundle at their real sizes and in their real layouts, with random weights."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
HIDDEN, INNER, VOCABULARY, RANK, DRAFT_LAYERS, TAPS = 4096, 12288, 248320, 2048, 6, list(range(1, 30, 4))
RNG = np.random.default_rng(0)


def _words(*shape: int) -> mx.array:
    return mx.array(RNG.integers(0, 2**32, shape, np.uint32))


def _write_target(folder: Path) -> None:
    config = json.loads((FIXTURES / "target_qwen3_5/config.json").read_text())
    config["text_config"] |= {
        **{"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY, "num_hidden_layers": 32},
        **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        "layer_types": config["text_config"]["layer_types"] * 4,
    }
    config["quantization"] = {"bits": 4, "group_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(FIXTURES / "target_qwen3_5" / name, folder / name)

    model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
    nn.quantize(model, **config["quantization"])  # never evaluated: it gives the names and the shapes

    def random_like(name: str, array: mx.array) -> mx.array:
        if array.dtype == mx.uint32:
            return _words(*array.shape)
        if name.endswith(("scales", "biases")):
            scale = 0.2 / (64 * array.shape[-1]) ** 0.5
            return mx.full(array.shape, scale if name.endswith("scales") else -7.5 * scale, mx.bfloat16)
        return array.astype(mx.bfloat16)

    parameters = tree_flatten(model.parameters())
    for first in range(0, len(parameters), 100):
        shard = {name: random_like(name, array) for name, array in parameters[first : first + 100]}
        mx.save_safetensors(str(folder / f"model-{first:05}.safetensors"), shard)


def _bundle_shapes() -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each norm and matrix, and whether it has biases."""
    draft, weaver = "speculator.draft_model.", "speculator.weaver."
    parts = {"context_projection": (HIDDEN, len(TAPS) * HIDDEN), "state_kv_projection": (DRAFT_LAYERS * 2048, HIDDEN)}
    parts |= dict.fromkeys(("context_norm", "output_norm"), (HIDDEN,))
    layer = {"mixer.qkvg_projection": (6144, HIDDEN), "mixer.out_projection": (HIDDEN, 4096)}
    layer |= {"mlp.up_projection": (2 * INNER, HIDDEN), "mlp.down_projection": (HIDDEN, INNER)}
    layer |= {
        "pre_mixer_norm": (HIDDEN,),
        "pre_mlp_norm": (HIDDEN,),
        "mixer.query_norm": (128,),
        "mixer.key_norm": (128,),
    }
    parts |= {f"layers.{i}.{name}": shape for i in range(DRAFT_LAYERS) for name, shape in layer.items()}
    yield from ((draft + name, shape, False) for name, shape in parts.items())
    for name in ("embedding", "hidden_state"):
        yield f"{weaver}{name}_norm", (HIDDEN,), True
        yield f"{weaver}{name}_projection", (RANK, HIDDEN), True
    for name in ("output_norm", "blocks.0.pre_attention_norm", "blocks.0.pre_mlp_norm"):
        yield weaver + name, (RANK,), True
    yield weaver + "query_projection", (HIDDEN, RANK), False
    for name, count in {
        "qkv_projection": 3,
        "out_projection": 1,
        "mlp.up_projection": 2,
        "mlp.down_projection": 1,
    }.items():
        yield f"{weaver}blocks.0.{name}", (count * RANK, RANK), "mlp" in name


def _write_bundle(folder: Path) -> None:
    config = json.loads((FIXTURES / "uzu_bundle/speculator/config.json").read_text())
    draft, weaver = (config["speculator_config"][name] for name in ("draft_config", "weaver_config"))
    layer = draft["layer_configs"][0]
    heads = {**layer["mixer_config"], "num_heads": 32, "num_groups": 8, "head_dim": 128, "scale": None}
    mixers = [{**heads, "sliding_window_size": 4096}] * 5 + [{**heads, "sliding_window_size": None, "is_causal": False}]
    draft |= {"model_dim": HIDDEN, "hidden_dim": INNER, "vocab_size": VOCABULARY, "block_size": 16}
    draft |= {"num_target_layers": 32, "target_layer_ids": TAPS, "mask_token_id": 248077}
    draft["layer_configs"] = [{**layer, "mixer_config": mixer} for mixer in mixers]
    weaver |= {"model_dim": RANK, "hidden_dim": RANK, "num_heads": 16, "max_depth": 15, "candidate_pool_size": 512}
    (folder / "config.json").write_text(json.dumps(config))

    codes = {"type": "IntSpec", "bits": 4, "group_size": 64, "is_symmetric": False}
    spec = {"type": "HybridSpec", "quantization_spec": codes}
    spec |= {"incoherence_block_size": 32, "incoherence_processing_mode": "input_output"}
    arrays, metadata = {}, {}
    for name, shape, biased in _bundle_shapes():
        if biased:
            arrays[f"{name}.biases"] = mx.zeros(shape[0], mx.bfloat16)
        if len(shape) == 1:
            arrays[f"{name}.scales"] = mx.ones(shape)
            continue
        outputs, inputs = shape
        metadata[f"{name}.weights.spec"] = json.dumps(spec)
        parts = {
            "quantized.weights": _words(outputs, inputs // 8).view(mx.uint8),
            "quantized.scales": mx.full((inputs // 64, outputs), 0.2 / inputs**0.5, mx.bfloat16),
            "quantized.zero_points": mx.full((inputs // 64, outputs // 2), 0x87, mx.uint8),
            "incoherence_signs.input_signs": mx.array(RNG.choice([-1, 1], inputs), mx.int32),
            "incoherence_signs.output_signs": mx.array(RNG.choice([-1, 1], outputs), mx.int32),
        }
        arrays |= {f"{name}.weights.{part}": array for part, array in parts.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, metadata)


def write(folder: Path) -> tuple[Path, Path]:
    """The folders of the target and of the bundle, which take 5.8 GB. They are kept for the next run."""
    target, bundle = folder / "target", folder / "speculator"
    if not (folder / "complete").exists():
        for part, write_part in ((target, _write_target), (bundle, _write_bundle)):
            part.mkdir(parents=True, exist_ok=True)
            write_part(part)
        (folder / "complete").touch()
    return target, bundle
