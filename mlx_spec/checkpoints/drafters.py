"""Recognizes the layout of a block drafter or a Weaver from its files, reads it, and checks it against the target."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mlx_spec.checkpoints import dspine, speculators, uzu, variants, zlab
from mlx_spec.checkpoints.fields import Fields
from mlx_spec.checkpoints.heads import with_heads
from mlx_spec.checkpoints.kinds import SPECULATORS_KEY, UZU_KEY
from mlx_spec.checkpoints.tensors import Tensors, weight_files
from mlx_spec.checkpoints.vocabulary import VOCABULARY_FILE
from mlx_spec.checkpoints.weaver import read_weaver_file
from mlx_spec.drafters.dflash import DFlashCheckpoint, DFlashConfig
from mlx_spec.drafters.weaver import WeaverCheckpoint
from mlx_spec.engine.protocols import TreeTarget
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import read_json

# We write the Weaver to a subfolder, because other engines load every safetensors file beside a DFlash as part of it.
WEAVER_FILE = "weaver/weaver.safetensors"
WEAVER_PLACES = (WEAVER_FILE, "weaver.safetensors")
# An uzu bundle is in this folder of its repository. The rest of the repository is a target in uzu's own format.
BUNDLE_FOLDER = "speculator"
# Some drafters have a trained embedding of the mask token in this file. It is downloaded so that they can be refused.
MASK_EMBEDDING_FILE = "mask_embedding.pt"
# A target may have added this share of tokens to the drafter's vocabulary, as SmolVLM has to SmolLM2's.
MAX_ADDED_SHARE = 0.005

# The patterns of the files to download.
DRAFTER_FILES = ("config.json", "model*.safetensors", *WEAVER_PLACES, VOCABULARY_FILE, MASK_EMBEDDING_FILE)
WEAVER_FILES = ("*.pth", *WEAVER_PLACES, VOCABULARY_FILE)


class TargetShape(NamedTuple):
    """The properties of a target that a drafter has to agree with."""

    hidden_size: int
    vocab_size: int
    layers: int
    embedding_scale: float = 1.0

    @classmethod
    def of(cls, target: TreeTarget) -> "TargetShape":
        return cls(target.hidden_size, target.vocab_size, target.num_layers, target.embedding_scale)


def parse_drafter_config(content: dict[str, Any], source: Path) -> DFlashConfig:
    """Return the config of a block drafter in any layout, given the parsed `config.json` and its path."""
    # z-lab's layout comes last, because other layouts also call their architecture DFlashDraftModel.
    if UZU_KEY in content:
        return uzu.parse_config(content, source)
    if SPECULATORS_KEY in content:
        return speculators.parse_config(content, source)
    return zlab.parse_config(content, source)


def read_drafter(folder: Path, target: TargetShape, bits: int | None) -> DFlashCheckpoint:
    """Read a block drafter (DFlash, DFlash 2, DSpark, DSpine or JetSpec) in any layout.

    Args:
        folder: The folder with the drafter's `config.json` and weights.
        target: The model that it will draft for.
        bits: The width to quantize dense matrices to, or None to leave them dense.

    Returns:
        The drafter's config and weights. The weights are not evaluated yet.
    """
    config_path = folder / "config.json"
    content = read_json(config_path)
    config = parse_drafter_config(content, config_path)
    if 0 < target.vocab_size - config.vocab_size <= MAX_ADDED_SHARE * config.vocab_size:
        config = replace(config, vocab_size=target.vocab_size)  # A drafter with a table of its own is refused below.
    _check_made_for(target, config, folder)
    _check_shapes_are_possible(config, folder)
    if UZU_KEY in content:
        return uzu.read_drafter(config, folder, bits)

    if (folder / MASK_EMBEDDING_FILE).exists():
        raise MlxSpecError(
            f"{folder} has a {MASK_EMBEDDING_FILE}, which mlx-spec does not support. Use another drafter."
        )
    files = weight_files(folder)
    fields = Fields(folder, content.get("dflash_config"), content.get("transformer_layer_config"), content)
    if SPECULATORS_KEY not in content and fields.get("input_embedding_scale", float, default=None) is None:
        # z-lab's drafters for Gemma were trained on the target's scaled embedding, though no key in the config says so.
        config = replace(config, embedding_scale=target.embedding_scale)
    tensors = Tensors.read(files, bits)
    has_attention_bias = fields.get("attention_bias", bool, default=False)
    checkpoint = zlab.read_weights(config, tensors, has_attention_bias)
    checkpoint = with_heads(checkpoint, tensors, zlab.config_fields(content, config_path))
    if config.bridge is not None:
        checkpoint = checkpoint._replace(bridge=dspine.read_bridge(config, tensors, is_quantized=bits is not None))
    tensors.check_all_used()
    variants.warn_of_unknown_settings(content, config_path)
    return checkpoint


def _check_made_for(target: TargetShape, config: DFlashConfig, folder: Path) -> None:
    check_target_size(folder, "hidden_size", config.hidden_size, target.hidden_size)
    check_target_size(folder, "vocab_size", config.vocab_size, target.vocab_size)
    if config.target_layers is not None:
        check_target_size(folder, "layers", config.target_layers, target.layers)
    check_target_layers(folder, config.target_layer_ids, target.layers)
    if not 0 <= config.mask_token < target.vocab_size:
        raise _wrong_target_error(folder, f"its mask token {config.mask_token} is outside the vocabulary")


def check_target_size(path: Path, name: str, expected: int, actual: int) -> None:
    """Refuse the drafter at `path` if the size `name` that it expects of its target is not the actual one."""
    if expected != actual:
        raise _wrong_target_error(path, f"its target has {name} {expected}, and this one {actual}")


def check_target_layers(path: Path, layer_ids: Sequence[object], layers: int) -> None:
    """Refuse the drafter at `path` if it reads a layer that a target with so many layers does not have."""
    if not all(isinstance(layer_id, int) and 0 <= layer_id < layers for layer_id in layer_ids):
        raise _wrong_target_error(path, f"it reads layers {list(layer_ids)} of {layers}")


def _wrong_target_error(path: Path, difference: str) -> MlxSpecError:
    return MlxSpecError(f"{path} was made for another model: {difference}. Use one that was made for this model.")


def _check_shapes_are_possible(config: DFlashConfig, folder: Path) -> None:
    error = MlxSpecError(f"{folder} has an impossible block size or head shape. Fetch the drafter again.")
    if config.block_size < 2:
        raise error
    for layer in config.layers:
        if layer.heads % layer.kv_heads != 0:
            raise error
        if layer.head_dim % 2 != 0:  # RoPE rotates pairs of channels.
            raise error
        if layer.conv_kernel_size and config.hidden_size % layer.conv_group_size != 0:
            raise error


def has_weaver(folder: Path) -> bool:
    """Return whether a Weaver comes with the drafter in `folder`, in a file that we wrote or in an uzu bundle."""
    if _find_our_weaver_file(folder) is not None:
        return True
    config_path = folder / "config.json"
    return config_path.is_file() and uzu.has_weaver(read_json(config_path))


def read_weaver(path: Path, target: TargetShape, bits: int | None) -> WeaverCheckpoint:
    """Read a Weaver in any layout.

    Args:
        path: A `.pth` or `.safetensors` file, a folder that `mlx-spec train` wrote, an uzu bundle, or a folder with
            exactly one `.pth` file somewhere in it.
        target: The model that it will draft for.
        bits: The width to quantize dense matrices to, or None to leave them dense.

    Returns:
        The Weaver's config and weights.
    """
    checkpoint = _find_and_read_weaver(path, bits)
    config = checkpoint.config
    check_target_size(path, "hidden_size", config.hidden_size, target.hidden_size)
    if config.rank % (2 * config.heads) != 0:  # Each head needs an even number of channels.
        raise MlxSpecError(f"{path} has an impossible head shape. Fetch the Weaver again.")
    return checkpoint


def _find_and_read_weaver(path: Path, bits: int | None) -> WeaverCheckpoint:
    if not path.is_dir():
        return read_weaver_file(path, bits)
    our_file = _find_our_weaver_file(path)
    if our_file is not None:
        return read_weaver_file(our_file, bits)
    if has_weaver(path):
        return uzu.read_weaver(read_json(path / "config.json"), path, bits)
    pth_files = list(path.rglob("*.pth"))
    if len(pth_files) != 1:
        raise MlxSpecError(f"{path} holds {len(pth_files)} Weavers. Give the path of one .pth or .safetensors file.")
    return read_weaver_file(pth_files[0], bits)


def _find_our_weaver_file(folder: Path) -> Path | None:
    for place in WEAVER_PLACES:
        if (folder / place).is_file():
            return folder / place
    return None
