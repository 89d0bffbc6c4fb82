"""Qwen3.5's multi-token-prediction head, which mlx-lm drops when it loads the model.

A head lies among a model's tensors, under a prefix that ends in `mtp.`, or in a standalone folder with no prefix.
"""

import re
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5
from mlx_lm.utils import infer_quant_config

from mlx_spec.checkpoints.drafters import for_another_model
from mlx_spec.checkpoints.target import LOADER_ERRORS, STANDALONE_MTP, text_config
from mlx_spec.checkpoints.tensors import Fields, Tensors
from mlx_spec.drafters.mtp import MtpHead
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import check_safetensors, read_json, tensor_names
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.targets.native.from_mlx_lm import read_layer

PREFIX = "mtp."
ANY_PREFIX = re.compile(r"^(.*?\.)??mtp\.")
MTP_FILE = "mtp.safetensors"  # where our conversions keep the head
FIRST_NORM = "pre_fc_norm_embedding.weight"
# The norms are stored as `w` and applied as `1 + w`. A repackaged head may have had the 1 added: this one's mean tells.
LARGEST_STORED_MEAN = 0.25
EXPERTS = "layers.0.mlp.experts."
STACKED_EXPERTS = "layers.0.mlp.switch_mlp."


class _HeadModules(nn.Module):
    """The attributes match the names of the head's tensors."""

    def __init__(self, settings: qwen3_5.TextModelArgs) -> None:
        super().__init__()
        hidden = settings.hidden_size
        self.pre_fc_norm_embedding = nn.RMSNorm(hidden, settings.rms_norm_eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(hidden, settings.rms_norm_eps)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)
        self.layers = [qwen3_5.DecoderLayer(settings, settings.full_attention_interval - 1)]
        self.norm = nn.RMSNorm(hidden, settings.rms_norm_eps)


def is_mtp_tensor(name: str) -> bool:
    """Return whether a model's tensor belongs to its head, as `mtp.fc.weight` and `language_model.mtp.fc.weight` do."""
    return ANY_PREFIX.match(name) is not None


def _is_standalone(content: dict[str, Any]) -> bool:
    return content.get("model_type") == STANDALONE_MTP


def mtp_files(folder: Path) -> list[Path]:
    """Return a model's files that hold its head. `MTP_FILE` wins over the shards, so that two heads are never mixed."""
    for pattern in (MTP_FILE, "model*.safetensors"):
        if files := [file for file in sorted(folder.glob(pattern)) if any(map(is_mtp_tensor, tensor_names(file)))]:
            return files
    return []


def has_mtp(folder: Path, hidden_size: int) -> bool:
    """Return whether `read_mtp` is the reader for this folder, given a target of that size.

    A model of another size can still draft as a small model. A standalone head cannot, so it counts at any size, and
    `read_mtp` refuses it if it does not fit.
    """
    content = read_json(folder / "config.json")
    if _is_standalone(content):
        return True
    config = text_config(content)
    fits = str(config.get("model_type")).startswith("qwen3_5") and config.get("hidden_size") == hidden_size
    return fits and bool(mtp_files(folder))


def mtp_arrays(folder: Path) -> dict[str, mx.array]:
    """Return the tensors of a model's head as they are stored, with `PREFIX` in place of whichever prefix they had."""
    arrays = _load(mtp_files(folder))
    return {ANY_PREFIX.sub(PREFIX, name): array for name, array in arrays.items() if is_mtp_tensor(name)}


def read_mtp(folder: Path, target: TreeTarget, backend: Backend, bits: int | None) -> MtpHead:
    """Read the head in `folder`. Its dense matrices are quantised to `bits`, if that is given."""
    content = read_json(folder / "config.json")
    fields = Fields(folder / "config.json", content.get("text_config"), content)
    for name, actual in (("hidden_size", target.hidden_size), ("vocab_size", target.vocab_size)):
        if (wanted := fields.size(name)) != actual:
            raise for_another_model(folder, f"its target has {name} {wanted}, and this one {actual}")
    weights = _standalone_weights(folder) if _is_standalone(content) else _prefixed_weights(folder)
    modules = _build(content, weights, folder)
    if bits is not None:
        nn.quantize(modules, 64, bits, class_predicate=_is_worth_rounding)
    return MtpHead(
        backend,
        target.embedding,
        target.head,
        embedding_norm=backend.norm(modules.pre_fc_norm_embedding.weight, modules.pre_fc_norm_embedding.eps),
        hidden_norm=backend.norm(modules.pre_fc_norm_hidden.weight, modules.pre_fc_norm_hidden.eps),
        fc=backend.linear(Matrix.of(modules.fc)),
        layer=read_layer(modules.layers[0], backend),
        norm=backend.norm(modules.norm.weight, modules.norm.eps),
    )


def _load(files: list[Path]) -> dict[str, mx.array]:
    arrays: dict[str, mx.array] = {}
    for file in files:
        check_safetensors(file)
        arrays.update(mx.load(str(file)))  # type: ignore[arg-type]
    return arrays


def _standalone_weights(folder: Path) -> dict[str, mx.array]:
    """The norms of a standalone head always have the 1 added, whatever their mean."""
    if not (files := sorted(folder.glob("model*.safetensors"))):
        raise MlxSpecError(f"{folder} has no model.safetensors. Fetch the drafter again.")
    return _load(files)


def _prefixed_weights(folder: Path) -> dict[str, mx.array]:
    """Return a model's head as a standalone folder would hold it: with no prefix, and with the 1 added to its norms."""
    weights = {name.removeprefix(PREFIX): array for name, array in mtp_arrays(folder).items()}
    if FIRST_NORM in weights and weights[FIRST_NORM].astype(mx.float32).mean() < LARGEST_STORED_MEAN:
        weights |= {name: 1 + array.astype(mx.float32) for name, array in weights.items() if "norm" in name}
    return weights


def _build(content: dict[str, Any], weights: dict[str, mx.array], folder: Path) -> _HeadModules:
    """The tensors tell how each matrix is quantised, since a model's config may describe only the model's own."""

    def stored_format(path: str, module: nn.Module) -> bool | dict[str, Any]:
        return f"{path}.scales" in weights and infer_quant_config(path, module, weights)

    try:
        modules = _HeadModules(qwen3_5.TextModelArgs.from_dict(text_config(content)))
        _split_fused_experts(weights)
        _stack_separate_experts(weights)
        nn.quantize(modules, class_predicate=stored_format)
    except (*LOADER_ERRORS, IndexError, ZeroDivisionError) as error:
        problem = f"has an MTP head that does not fit its config ({first_line(error)})"
        raise Fields(folder).refusal(problem) from error
    tensors = Tensors(weights, folder, None)
    modules.load_weights([(name, tensors.take(name, *like.shape)) for name, like in tree_flatten(modules.parameters())])
    tensors.finish()
    return modules


def _is_worth_rounding(path: str, module: Any) -> bool:
    """The routers are left out, since they are small and sensitive."""
    return hasattr(module, "to_quantized") and not path.endswith("gate") and module.weight.shape[-1] % 64 == 0


def _split_fused_experts(weights: dict[str, mx.array]) -> None:
    """Give mlx-lm's names to experts that come stacked, with the gate and up projections in one tensor."""
    for suffix, part in (("", "weight"), ("_scales", "scales")):
        if (fused := weights.pop(f"{EXPERTS}gate_up_proj{suffix}", None)) is not None:
            gate, up = mx.split(fused, 2, axis=-2)
            weights[f"{STACKED_EXPERTS}gate_proj.{part}"] = gate
            weights[f"{STACKED_EXPERTS}up_proj.{part}"] = up
        if (down := weights.pop(f"{EXPERTS}down_proj{suffix}", None)) is not None:
            weights[f"{STACKED_EXPERTS}down_proj.{part}"] = down


def _stack_separate_experts(weights: dict[str, mx.array]) -> None:
    """Stack each tensor of the first expert, be it a weight, scales or biases, with the same tensor of the others."""
    first = f"{EXPERTS}0."
    for suffix in [name.removeprefix(first) for name in weights if name.startswith(first)]:
        parts: list[mx.array] = []
        while (name := f"{EXPERTS}{len(parts)}.{suffix}") in weights:
            parts.append(weights.pop(name))
        weights[f"{STACKED_EXPERTS}{suffix}"] = mx.stack(parts)
