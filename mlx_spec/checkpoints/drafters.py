"""Recognises a drafter's layout from its files, and checks it against the target."""

from pathlib import Path
from typing import Any, NamedTuple

from mlx_spec.checkpoints import uzu, zlab
from mlx_spec.checkpoints.tensors import Tensors
from mlx_spec.checkpoints.vocabulary import VOCABULARY_FILE
from mlx_spec.checkpoints.weaver import read_weaver_file
from mlx_spec.drafters.dflash import DFlashCheckpoint, DFlashConfig
from mlx_spec.drafters.weaver import WeaverCheckpoint
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import read_json

WEAVER_FILE = "weaver.safetensors"
BUNDLE_FOLDER = "speculator"  # the rest of such a repository is a target in uzu's own format
DRAFTER_FILES = ("config.json", "model*.safetensors", WEAVER_FILE, VOCABULARY_FILE)
WEAVER_FILES = ("*.pth", WEAVER_FILE, VOCABULARY_FILE)


class TargetShape(NamedTuple):
    hidden_size: int
    vocab_size: int
    layers: int

    @classmethod
    def of(cls, target: TreeTarget) -> "TargetShape":
        return cls(target.hidden_size, target.vocab_size, target.depth)


def parse_drafter_config(content: dict[str, Any], source: Path) -> DFlashConfig:
    """The order matters: several layouts call their architecture DFlashDraftModel."""
    architectures = str(content.get("architectures"))
    if uzu.is_bundle(content):
        return uzu.parse_config(content, source)
    if "speculators_model_type" in content:
        raise _unsupported(source, "Red Hat's speculators layout")
    if "markov_rank" in content or "DSpark" in architectures:
        raise _unsupported(source, "DSpark")
    if "DFlash2" in architectures:
        raise _unsupported(source, "DFlash2")
    if "DFlashDraftModel" not in architectures and "dflash_config" not in content:
        raise MlxSpecError(f"{source.parent} is not a DFlash drafter. Give one that was made for this model, or none.")
    return zlab.parse_config(content, source)


def _unsupported(source: Path, kind: str) -> MlxSpecError:
    return MlxSpecError(f"{source.parent} is in {kind}, which this version cannot run. Use a DFlash drafter.")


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
    return zlab.read_weights(config, content, Tensors.read(files, bits))


def _check_against(target: TargetShape, config: DFlashConfig, folder: Path) -> None:
    made_for = TargetShape(config.hidden_size, config.vocab_size, config.target_layers or target.layers)
    for name, wanted, actual in zip(TargetShape._fields, made_for, target, strict=True):
        if wanted != actual:
            raise _for_another_model(folder, f"its target has {name} {wanted}, and this one {actual}")
    if not all(isinstance(tap, int) and 0 <= tap < target.layers for tap in config.taps):
        raise _for_another_model(folder, f"it reads layers {list(config.taps)} of {target.layers}")
    if not 0 <= config.mask_token < target.vocab_size:
        raise _for_another_model(folder, f"its mask token {config.mask_token} is outside the vocabulary")
    if config.block_size < 2 or any(layer.heads % layer.kv_heads or layer.head_dim % 2 for layer in config.layers):
        raise MlxSpecError(f"{folder} has an impossible block size or head shape. Fetch the drafter again.")


def _for_another_model(path: Path, difference: str) -> MlxSpecError:
    return MlxSpecError(f"{path} was made for another model: {difference}. Use one that was made for this model.")


def has_weaver(folder: Path) -> bool:
    """Whether a Weaver comes with the drafter in `folder`."""
    config = folder / "config.json"
    return (folder / WEAVER_FILE).is_file() or (config.is_file() and uzu.has_weaver(read_json(config)))


def _find_and_read_weaver(path: Path, bits: int | None) -> WeaverCheckpoint:
    if not path.is_dir():
        return read_weaver_file(path, bits)
    if (path / WEAVER_FILE).is_file():
        return read_weaver_file(path / WEAVER_FILE, bits)
    if has_weaver(path):
        return uzu.read_weaver(read_json(path / "config.json"), path, bits)
    if len(found := list(path.rglob("*.pth"))) != 1:
        raise MlxSpecError(f"{path} holds {len(found)} Weavers. Give the path of one .pth or {WEAVER_FILE} file.")
    return read_weaver_file(found[0], bits)


def read_weaver(path: Path, target: TargetShape, bits: int | None) -> WeaverCheckpoint:
    checkpoint = _find_and_read_weaver(path, bits)
    config = checkpoint.config
    if config.hidden_size != target.hidden_size:
        raise _for_another_model(
            path, f"its target has hidden_size {config.hidden_size}, and this one {target.hidden_size}"
        )
    if config.rank % (2 * config.heads):
        raise MlxSpecError(f"{path} has an impossible head shape. Fetch the Weaver again.")
    return checkpoint
