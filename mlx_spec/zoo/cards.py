"""Reads the cards in `models/`. A card is a TOML file that names a target and its drafters: see docs/adding.md."""

import re
import tomllib
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from mlx_spec.checkpoints.target import text_config
from mlx_spec.kernels.select import on_gpu
from mlx_spec.zoo.hub import Source
from mlx_spec.zoo.machine import GB, memory_bytes

CARDS_FOLDER = Path(str(files("mlx_spec.models")))


@dataclass(frozen=True)
class Pairing:
    """One choice of drafter for a target."""

    name: str
    drafter: Source
    weaver: Source | None = None  # If None, the Weaver that comes with the drafter is used, if there is one.
    download_gb: float = 0.0
    memory_gb: float = 0.0
    # The pairing must reach this in the probe at its first use. A drafter for another model gives about 1.
    least_tokens_per_pass: float = 1.8


@dataclass(frozen=True)
class RecommendedSampling:
    """Sampling keywords for `stream_generate`, for a reply that answers at once and for one that thinks first."""

    non_thinking: dict[str, Any]
    thinking: dict[str, Any]

    def for_mode(self, is_thinking: bool) -> dict[str, Any]:
        return self.thinking if is_thinking else self.non_thinking


@dataclass(frozen=True)
class Capabilities:
    """What a model can do."""

    context_length: int | None
    tools: bool  # whether its chat template has a format for tool calls
    thinking: bool
    images: bool


@dataclass(frozen=True)
class Card:
    """A model in the zoo: where its target is, which drafters suit it, and how to sample from it."""

    name: str
    checked: str  # how it has been tested, as `mlx-spec models` shows it
    target: Source
    aliases: tuple[str, ...]  # other hub ids of the same model
    quantize: int | None  # the bits to quantize the download to, or None if it is quantized already
    download_gb: float  # without a drafter
    memory_gb: float  # without a drafter
    capabilities: Capabilities
    trust_remote_code: bool  # whether it can be loaded only by running Python code from its repository
    packages: tuple[str, ...]  # the Python packages that it needs besides our own dependencies, as pip names them
    structure: dict[str, Any]  # the config values that another model must have to use this card's drafters
    pairings: tuple[Pairing, ...]  # in order of preference
    drafts_for: dict[str, list[Any]]  # the config values of the larger relatives that it drafts for, or empty
    default: dict[str, Any]  # the `device` and the least `memory_gb` for which it is the default model, or empty
    sampling: RecommendedSampling | None

    def is_named(self, name: str) -> bool:
        """Return whether `name` is the target's hub id or one of its aliases, in any case."""
        hub_ids = [hub_id.lower() for hub_id in (self.target.location, *self.aliases)]
        return name.lower() in hub_ids

    def has_structure(self, config: dict[str, Any]) -> bool:
        """Return whether the model with this parsed `config.json` has the structure of the card's target."""
        settings = _settings(config)
        return all(settings.get(key) == value for key, value in self.structure.items())


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    # A copy of a vision model without its vision tower may have "_text" added to its model type.
    return {**text_config(config), "model_type": str(config.get("model_type")).removesuffix("_text")}


def read_card(path: Path) -> Card:
    content = tomllib.loads(path.read_text(encoding="utf-8"))
    target = content["target"]
    return Card(
        name=path.stem,
        checked=content["checked"],
        target=_parse_source(target, path.parent),
        aliases=tuple(target.get("aliases", ())),
        quantize=target.get("quantize"),
        download_gb=target["download_gb"],
        memory_gb=target["memory_gb"],
        capabilities=Capabilities(
            target["context_length"], target["tools"], target["thinking"], target.get("images", False)
        ),
        trust_remote_code=target.get("trust_remote_code", False),
        packages=tuple(target.get("packages", ())),
        structure=content["structure"],
        pairings=tuple(_parse_pairing(table, path.parent) for table in content.get("drafters", ())),
        drafts_for=content.get("drafts_for", {}),
        default=content.get("default", {}),
        sampling=_parse_sampling(content["sampling"]) if "sampling" in content else None,
    )


def _parse_pairing(table: dict[str, Any], folder: Path) -> Pairing:
    optional = {key: table[key] for key in ("download_gb", "memory_gb", "least_tokens_per_pass") if key in table}
    return Pairing(
        name=table.get("repo") or f"{table['bundled']} (bundled)",
        drafter=_parse_drafter_source(table, folder),
        weaver=_parse_drafter_source(table["weaver"], folder) if "weaver" in table else None,
        **optional,
    )


def _parse_source(table: dict[str, Any], folder: Path) -> Source:
    """Return the repository that the table names, or the bundled folder, which is relative to `folder`."""
    if "bundled" in table:
        return Source(str(folder / table["bundled"]))
    return Source(table["repo"], revision=table.get("revision"), path=table.get("path", ""))


def _parse_drafter_source(table: dict[str, Any], folder: Path) -> Source:
    # Another revision of a drafter can change the speed but not the text, so it is better than no drafter.
    return replace(_parse_source(table, folder), is_revision_required=False)


def _parse_sampling(table: dict[str, Any]) -> RecommendedSampling:
    non_thinking = {name: value for name, value in table.items() if name != "thinking"}
    # The nested table `thinking` holds only the settings that differ.
    thinking = {**non_thinking, **table.get("thinking", {})}
    return RecommendedSampling(non_thinking, thinking)


@cache
def all_cards() -> dict[str, Card]:
    """Return the zoo's cards by name."""
    return {path.stem: read_card(path) for path in sorted(CARDS_FOLDER.glob("*.toml"))}


def card_named(name: str) -> Card | None:
    """Return the card that has `name` as its zoo name, as its target's hub id or as an alias, if there is one."""
    return next((card for card in all_cards().values() if card.name == name.lower() or card.is_named(name)), None)


def canonical_name(name: str) -> str:
    """Return one spelling for all the names of a model: its zoo name in lowercase, its hub id, or its absolute path."""
    return name.lower() if name.lower() in all_cards() else Source(name).origin


def default_card() -> Card:
    """Return the default model for this machine: the largest default for its kind of device that its memory allows."""
    device = "gpu" if on_gpu() else "cpu"
    defaults = [card for card in all_cards().values() if card.default.get("device") == device]
    allowed = [card for card in defaults if card.default["memory_gb"] * GB <= memory_bytes()]
    return max(allowed, key=lambda card: card.default["memory_gb"])


def matching_cards(name: str, config: dict[str, Any]) -> list[Card]:
    """Return the cards whose drafters may suit a model that was not given by its zoo name.

    These are the cards with the model's structure. Several generations of a model can share one, so if the model's
    name points to some of those cards, only they are returned.

    Args:
        name: The model's hub id or folder.
        config: Its parsed `config.json`.
    """
    cards = [card for card in all_cards().values() if card.has_structure(config)]
    with_same_hub_id = [card for card in cards if card.is_named(name)]
    if with_same_hub_id:
        return with_same_hub_id
    model_names = _letters_and_digits(f"{name} {config.get('_name_or_path', '')}")
    with_similar_name = [card for card in cards if _letters_and_digits(card.name) in model_names]
    if with_similar_name:
        return with_similar_name
    return cards


def small_relative(config: dict[str, Any]) -> Card | None:
    """Return the card of the small model that can draft for the model with this parsed `config.json`, if any."""
    settings = _settings(config)
    for card in all_cards().values():
        if card.drafts_for and all(settings.get(key) in values for key, values in card.drafts_for.items()):
            return card
    return None


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
