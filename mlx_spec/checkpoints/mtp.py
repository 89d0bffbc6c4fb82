"""Qwen3.5's multi-token-prediction head, from the `mtp.` tensors of an original checkpoint, which mlx-lm drops."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from mlx_spec.checkpoints.target import LOADER_ERRORS, text_config
from mlx_spec.checkpoints.tensors import Tensors
from mlx_spec.drafters.mtp import MtpHead
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.errors import first_line
from mlx_spec.files import read_json, tensor_names
from mlx_spec.kernels.backend import Backend
from mlx_spec.targets.families import read_layer

PREFIX, LAYER = "mtp.", "mtp.layers.0."
MTP_FILE = "mtp.safetensors"  # where our conversions keep them
FIRST_NORM = "mtp.pre_fc_norm_embedding.weight"
# The norms are stored as `w` and applied as `1 + w`. A repackaged head may have had the 1 added: this one's mean tells.
LARGEST_STORED_MEAN = 0.25


def mtp_files(folder: Path) -> list[Path]:
    files = [*sorted(folder.glob("model*.safetensors")), *folder.glob(MTP_FILE)]
    return [file for file in files if any(name.startswith(PREFIX) for name in tensor_names(file))]


def has_mtp(folder: Path, hidden_size: int) -> bool:
    """Whether the folder has a head for a target of that size."""
    config = text_config(read_json(folder / "config.json"))
    fits = str(config.get("model_type")).startswith("qwen3_5") and config.get("hidden_size") == hidden_size
    return fits and bool(mtp_files(folder))


def mtp_arrays(folder: Path) -> dict[str, mx.array]:
    loaded: list[Any] = [mx.load(str(file)) for file in mtp_files(folder)]
    return {name: array for arrays in loaded for name, array in arrays.items() if name.startswith(PREFIX)}


def read_mtp(folder: Path, target: TreeTarget, backend: Backend, bits: int | None) -> MtpHead:
    arrays, hidden = _with_stacked_experts(mtp_arrays(folder)), target.hidden_size
    if FIRST_NORM in arrays and arrays[FIRST_NORM].astype(mx.float32).mean() < LARGEST_STORED_MEAN:
        arrays |= {name: 1 + array.astype(mx.float32) for name, array in arrays.items() if "norm" in name}
    tensors = Tensors({name: array for name, array in arrays.items() if not name.startswith(LAYER)}, folder, bits)
    try:
        settings = qwen3_5.TextModelArgs.from_dict(text_config(read_json(folder / "config.json")))
        layer = qwen3_5.DecoderLayer(settings, settings.full_attention_interval - 1)
        weights = {name.removeprefix(LAYER): array for name, array in arrays.items() if name.startswith(LAYER)}
        nn.quantize(layer, class_predicate=lambda path, module: _stored_format(weights, path, module))
        layer.load_weights(list(weights.items()))
    except LOADER_ERRORS as error:
        raise tensors.refusal(f"has an mtp layer that does not fit its config ({first_line(error)})") from error
    if bits is not None:
        nn.quantize(layer, 64, bits, class_predicate=_is_worth_rounding)
    first, second, last = (
        backend.norm(tensors.take(f"{PREFIX}{name}.weight", hidden), settings.rms_norm_eps)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    )
    fc = backend.linear(tensors.matrix(f"{PREFIX}fc", hidden, 2 * hidden))
    tensors.finish()
    return MtpHead(backend, target.embedding, target.head, first, second, fc, read_layer(layer, backend), last)


def _stored_format(weights: dict[str, mx.array], path: str, module: Any) -> bool | dict[str, int]:
    if f"{path}.scales" not in weights:
        return False
    inputs = module.weight.shape[-1]
    groups, words = weights[f"{path}.scales"].shape[-1], weights[f"{path}.weight"].shape[-1]
    return {"group_size": inputs // groups, "bits": 32 * words // inputs}


def _is_worth_rounding(path: str, module: Any) -> bool:
    """Not the routers, which are small and sensitive."""
    return hasattr(module, "to_quantized") and not path.endswith("gate") and module.weight.shape[-1] % 64 == 0


def _with_stacked_experts(arrays: dict[str, mx.array]) -> dict[str, mx.array]:
    """Experts come one by one, or fused as in the target's own layers."""
    experts, stacked = f"{LAYER}mlp.experts.", f"{LAYER}mlp.switch_mlp."
    if f"{experts}gate_up_proj" in arrays:
        gate, up = mx.split(arrays.pop(f"{experts}gate_up_proj"), 2, axis=-2)
        arrays |= {f"{stacked}gate_proj.weight": gate, f"{stacked}up_proj.weight": up}
    if f"{experts}down_proj" in arrays:
        arrays[f"{stacked}down_proj.weight"] = arrays.pop(f"{experts}down_proj")
    for kind in ("gate_proj", "up_proj", "down_proj"):
        parts: list[mx.array] = []
        while (name := f"{experts}{len(parts)}.{kind}.weight") in arrays:
            parts.append(arrays.pop(name))
        if parts:
            arrays[f"{stacked}{kind}.weight"] = mx.stack(parts)
    return arrays
