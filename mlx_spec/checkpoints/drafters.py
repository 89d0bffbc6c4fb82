"""Recognises a drafter's layout from its files, and checks it against the target."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mlx_spec.checkpoints import speculators, uzu, zlab
from mlx_spec.checkpoints.heads import with_heads
from mlx_spec.checkpoints.tensors import Fields, Tensors
from mlx_spec.checkpoints.vocabulary import VOCABULARY_FILE
from mlx_spec.checkpoints.weaver import read_weaver_file
from mlx_spec.drafters.dflash import DFlashCheckpoint, DFlashConfig
from mlx_spec.drafters.weaver import WeaverCheckpoint
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import read_json

# In a folder of its own, since other engines take every safetensors file beside a DFlash for a part of it.
WEAVER_FILE = "weaver/weaver.safetensors"
WEAVER_PLACES = (WEAVER_FILE, "weaver.safetensors")
BUNDLE_FOLDER = "speculator"  # the rest of such a repository is a target in uzu's own format
DRAFTER_FILES = ("config.json", "model*.safetensors", *WEAVER_PLACES, VOCABULARY_FILE)
WEAVER_FILES = ("*.pth", *WEAVER_PLACES, VOCABULARY_FILE)


class TargetShape(NamedTuple):
    hidden_size: int
    vocab_size: int
    layers: int
    embedding_scale: float = 1.0

    @classmethod
    def of(cls, target: TreeTarget) -> "TargetShape":
        return cls(target.hidden_size, target.vocab_size, target.depth, target.embedding_scale)


def is_language_model(content: dict[str, Any]) -> bool:
    """Whether a config is that of a model, and not of a block drafter, whose `model_type` means nothing."""
    is_marked = any(key in content for key in (speculators.KIND, "dflash_config", "markov_rank", "target_layer_ids"))
    is_named = any(name in str(content.get("architectures")) for name in ("DFlash", "DSpark"))
    return "model_type" in content and not (is_marked or is_named or uzu.is_bundle(content))


def parse_drafter_config(content: dict[str, Any], source: Path) -> DFlashConfig:
    """The order matters: several layouts call their architecture DFlashDraftModel."""
    if uzu.is_bundle(content):
        return uzu.parse_config(content, source)
    return (speculators if speculators.KIND in content else zlab).parse_config(content, source)


def read_drafter(folder: Path, target: TargetShape, bits: int | None) -> DFlashCheckpoint:
    if not (folder / "config.json").is_file():
        raise MlxSpecError(f"{folder} has no config.json, so it is not a drafter. Give a drafter's folder or hub id.")
    content = read_json(folder / "config.json")
    config = parse_drafter_config(content, folder / "config.json")
    _check_against(target, config, folder)
    if uzu.is_bundle(content):
        return uzu.read_drafter(config, folder, bits)
    if not (files := sorted(folder.glob("model*.safetensors"))):
        raise MlxSpecError(f"{folder} has no model.safetensors. Fetch the drafter again.")
    fields = Fields(folder, content.get("dflash_config"), content.get("transformer_layer_config"), content)
    if speculators.KIND not in content and fields.get("input_embedding_scale", float, None) is None:
        config = replace(config, embedding_scale=target.embedding_scale)
    tensors = Tensors.read(files, bits)
    checkpoint = with_heads(zlab.read_weights(config, fields.get("attention_bias", bool, False), tensors), tensors)
    tensors.finish()
    return checkpoint


def _check_against(target: TargetShape, config: DFlashConfig, folder: Path) -> None:
    made_for = TargetShape(config.hidden_size, config.vocab_size, config.target_layers or target.layers)
    for name, wanted, actual in zip(TargetShape._fields, made_for[:3], target, strict=False):
        if wanted != actual:
            raise for_another_model(folder, f"its target has {name} {wanted}, and this one {actual}")
    if not all(isinstance(tap, int) and 0 <= tap < target.layers for tap in config.target_layer_ids):
        raise for_another_model(folder, f"it reads layers {list(config.target_layer_ids)} of {target.layers}")
    if not 0 <= config.mask_token < target.vocab_size:
        raise for_another_model(folder, f"its mask token {config.mask_token} is outside the vocabulary")
    if (
        config.block_size < 2
        or any(layer.heads % layer.kv_heads or layer.head_dim % 2 for layer in config.layers)
        or any(layer.conv_taps and config.hidden_size % layer.conv_group for layer in config.layers)
    ):
        raise MlxSpecError(f"{folder} has an impossible block size or head shape. Fetch the drafter again.")


def for_another_model(path: Path, difference: str) -> MlxSpecError:
    return MlxSpecError(f"{path} was made for another model: {difference}. Use one that was made for this model.")


def _our_weaver(folder: Path) -> Path | None:
    return next((folder / place for place in WEAVER_PLACES if (folder / place).is_file()), None)


def has_weaver(folder: Path) -> bool:
    """Whether a Weaver comes with the drafter in `folder`."""
    config = folder / "config.json"
    return _our_weaver(folder) is not None or (config.is_file() and uzu.has_weaver(read_json(config)))


def _find_and_read_weaver(path: Path, bits: int | None) -> WeaverCheckpoint:
    if not path.is_dir():
        return read_weaver_file(path, bits)
    if (ours := _our_weaver(path)) is not None:
        return read_weaver_file(ours, bits)
    if has_weaver(path):
        return uzu.read_weaver(read_json(path / "config.json"), path, bits)
    if len(found := list(path.rglob("*.pth"))) != 1:
        raise MlxSpecError(f"{path} holds {len(found)} Weavers. Give the path of one .pth or .safetensors file.")
    return read_weaver_file(found[0], bits)


def read_weaver(path: Path, target: TargetShape, bits: int | None) -> WeaverCheckpoint:
    checkpoint = _find_and_read_weaver(path, bits)
    config = checkpoint.config
    if config.hidden_size != target.hidden_size:
        raise for_another_model(
            path, f"its target has hidden_size {config.hidden_size}, and this one {target.hidden_size}"
        )
    if config.rank % (2 * config.heads):
        raise MlxSpecError(f"{path} has an impossible head shape. Fetch the Weaver again.")
    return checkpoint
