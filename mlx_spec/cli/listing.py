"""Gathers what `mlx-spec models` lists, in the form of its JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlx_lm.utils import MODEL_REMAPPING

from mlx_spec.checkpoints.drafters import DRAFTER_FILES, WEAVER_FILES
from mlx_spec.checkpoints.mtp import is_mtp_tensor
from mlx_spec.checkpoints.target import context_length, read_target_config, read_tokenizer
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import cache_folder, read_json
from mlx_spec.formats.harmony import HarmonyFormat
from mlx_spec.formats.json_calls import PlainFormat
from mlx_spec.formats.template_profile import template_profile
from mlx_spec.learning.learned import learned_folder
from mlx_spec.loading.user_config import config_path, default_model_name
from mlx_spec.targets.native.families import FAMILIES
from mlx_spec.vision.families import can_see
from mlx_spec.zoo.cards import Capabilities, Card, Pairing, all_cards, canonical_name, small_relative
from mlx_spec.zoo.convert import conversions_folder, lacks_tower
from mlx_spec.zoo.disk import stored_bytes
from mlx_spec.zoo.hub import INDEX_FILE, Source, find_on_disk, shards_with
from mlx_spec.zoo.inventory import StoredItem, stored_items
from mlx_spec.zoo.machine import GB, fits_comfortably, memory_bytes
from mlx_spec.zoo.targets import is_on_disk

UNKNOWN_CAPABILITIES = {"context_length": None, "tools": None, "thinking": None, "images": None}


def list_models() -> dict[str, Any]:
    default = canonical_name(default_model_name())
    cards = sorted(all_cards().values(), key=lambda card: card.memory_gb)
    return {
        "memory_gb": round(memory_bytes() / GB, 1),
        "default": default,
        "config": str(config_path()),
        "models": [_model_entry(card, default) for card in cards],
        "stored": [_stored_entry(item) for item in stored_items()],
        "learned_bytes": stored_bytes(learned_folder()),
        "other_bytes": sum(stored_bytes(path) for path in cache_folder().glob("*") if path != conversions_folder()),
    }


def _model_entry(card: Card, default: str) -> dict[str, Any]:
    """Return the JSON object for a card. Its sizes include the first drafter, which is the one that is tried first."""
    download_gb = card.download_gb
    memory_gb = card.memory_gb
    if card.pairings:
        download_gb += card.pairings[0].download_gb
        memory_gb += card.pairings[0].memory_gb
    drafters = [_drafter_entry(pairing) for pairing in card.pairings]
    if (small := small_relative(card.structure)) is not None:
        drafters.append({"drafter": small.name, "weaver": None, "on_disk": is_on_disk(small)})
    return {
        "name": card.name,
        "default": card.name == default,
        "target": card.target.location,
        "revision": card.target.revision,
        "drafters": drafters,
        "download_gb": round(download_gb, 2),
        "memory_gb": round(memory_gb, 2),
        "on_disk": is_on_disk(card),
        "fits": fits_comfortably(memory_gb * GB),
        "native": _is_native(card.structure),
        "checked": card.checked,
        "trust_remote_code": card.trust_remote_code,
        "packages": list(card.packages),
        **asdict(card.capabilities),
    }


def _is_drafter_on_disk(source: Source) -> bool:
    """Return whether a drafter is downloaded, without the network. An MTP head needs only its own shards of a model."""
    folder = find_on_disk(source, (INDEX_FILE,))
    has_index = folder is not None and (folder / INDEX_FILE).exists()
    shards = shards_with(source, is_mtp_tensor) if has_index else ()
    return find_on_disk(source, shards or DRAFTER_FILES) is not None


def _drafter_entry(pairing: Pairing) -> dict[str, Any]:
    is_on_disk = _is_drafter_on_disk(pairing.drafter)
    if is_on_disk and pairing.weaver is not None:
        is_on_disk = find_on_disk(pairing.weaver, WEAVER_FILES) is not None
    return {
        "drafter": pairing.name,
        "weaver": None if pairing.weaver is None else str(pairing.weaver),
        "on_disk": is_on_disk,
    }


def _stored_entry(item: StoredItem) -> dict[str, Any]:
    capabilities = None
    config = None
    if item.name in all_cards():
        capabilities = all_cards()[item.name].capabilities
        config = all_cards()[item.name].structure
    elif item.model_folder is not None:
        capabilities = read_capabilities(item.model_folder)
        config = read_json(item.model_folder / "config.json")
    sizes = [stored_bytes(part.path) for part in item.parts]
    return {
        "name": item.name,
        "kind": item.kind,
        "bytes": sum(sizes),
        "parts": [
            {"path": str(part.path), "description": part.description, "bytes": size}
            for part, size in zip(item.parts, sizes, strict=True)
        ],
        "native": None if config is None else _is_native(config),
        **(UNKNOWN_CAPABILITIES if capabilities is None else asdict(capabilities)),
    }


def _is_native(config: dict[str, Any]) -> bool:
    """Return whether the model's family runs on our own layers. The model itself is checked only as it loads."""
    model_type = str(config.get("model_type"))
    has_own_code = config.get("model_file") is not None
    return not has_own_code and MODEL_REMAPPING.get(model_type, model_type) in FAMILIES


def read_capabilities(folder: Path) -> Capabilities | None:
    """Return a model's capabilities, or None if its config or its tokenizer cannot be read. None of its code is run."""
    try:
        config = read_target_config(folder)
        tokenizer = read_tokenizer(folder, config, {"trust_remote_code": False})
    except MlxSpecError:
        return None
    own_format = template_profile(tokenizer).own_format
    return Capabilities(
        context_length=context_length(config),
        tools=type(own_format) is not PlainFormat,
        thinking=bool(tokenizer.has_thinking) or isinstance(own_format, HarmonyFormat),
        images=can_see(config) or lacks_tower(folder),
    )
