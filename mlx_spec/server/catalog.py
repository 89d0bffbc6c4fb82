"""Tells which model a request names, and which models can be served. It never downloads, and opens no new folder."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlx_spec.checkpoints.kinds import is_language_model
from mlx_spec.checkpoints.target import context_length, read_target_config
from mlx_spec.errors import MlxSpecError
from mlx_spec.loading.load import options_for_another_model
from mlx_spec.loading.options import LoadOptions
from mlx_spec.loading.user_config import configured_models
from mlx_spec.server.errors import APIError
from mlx_spec.zoo.cards import all_cards, canonical_name
from mlx_spec.zoo.convert import copies_of
from mlx_spec.zoo.hub import MODEL_FILES, Source, find_on_disk, is_hub_id
from mlx_spec.zoo.inventory import stored_items
from mlx_spec.zoo.targets import is_on_disk

MAX_NAME_LENGTH = 1000
# Gateways put the vendor before the name of its model, which then looks like a hub id.
VENDORS_MODEL = re.compile(r"anthropic/claude.*|openai/(gpt-\d|o\d|codex).*|google/gemini.*", re.IGNORECASE)


class CatalogEntry(NamedTuple):
    """A model that can be served, and how to load it."""

    options: LoadOptions
    context_length: int | None

    @property
    def name(self) -> str:
        return str(self.options.name)


class Catalog:
    """The default model, and those on disk.

    Args:
        default: The model with which the server was started.
        is_loaded: Tells whether the model of this name is in memory. Its files need not be there then.
    """

    def __init__(self, default: CatalogEntry, is_loaded: Callable[[str], bool]) -> None:
        self.default = default
        self._is_loaded = is_loaded
        self._found: dict[str, CatalogEntry] = {}
        origin = canonical_name(default.name)
        self._default_names = {default.name, origin}
        for card in all_cards().values():
            is_download = card.quantize is None and card.target.location.lower() == origin.lower()
            if card.name == origin or is_download:
                self._default_names |= {card.name, card.target.location}

    def entries(self) -> list[CatalogEntry]:
        """Return all the models, the default first."""
        entries = {self.default.name: self.default}
        for name in _known_names():
            with suppress(APIError):
                entry = self.find(name, is_known=True)
                entries.setdefault(entry.name, entry)
        return list(entries.values())

    def find(self, name: str | None, is_known: bool = False) -> CatalogEntry:
        """Return the model that `name` means, or raise an `APIError` with the command that would fetch it.

        A name that is no zoo name, hub id or path means the default, because agents ask for their vendors' models.
        `is_known` saves looking up whether the user has used or configured it.
        """
        if name is None or name in self._default_names or VENDORS_MODEL.fullmatch(name):
            return self.default
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise APIError(404, "That is not the name of a model.", param="model", code="model_not_found")
        candidates = _candidates(name)
        for candidate in candidates:
            if candidate in self._default_names:
                return self.default
            if candidate in self._found and self._is_loaded(candidate):
                return self._found[candidate]
            with suppress(MlxSpecError, OSError):  # Its files are damaged.
                may_open = is_known or not os.path.isabs(candidate) or candidate in _known_names()
                if may_open and (entry := self._on_disk(candidate)) is not None:
                    self._found[candidate] = entry
                    return entry
        if "/" not in name and not any(candidate in all_cards() for candidate in candidates):
            return self.default
        command = f"mlx-spec pull {shlex.quote(name if '/' in name else candidates[0])}"
        message = f"This server does not have {name}. Run `{command}` on its machine, or choose one of GET /v1/models."
        raise APIError(404, message, param="model", code="model_not_found")

    def _on_disk(self, name: str) -> CatalogEntry | None:
        options = options_for_another_model(self.default.options, name)
        if (card := all_cards().get(name)) is not None:
            return CatalogEntry(options, card.capabilities.context_length) if is_on_disk(card) else None
        folder: Path | None = None
        for bits in (4, 8) if options.bits is None else (options.bits,):
            if copies := copies_of(name, bits, revision=None):  # The user has made this copy in order to run it.
                options = replace(options, bits=bits)
                folder = copies[0]
                break
        folder = folder or find_on_disk(Source(name), MODEL_FILES)
        if folder is None or not is_language_model(config := read_target_config(folder)):
            return None
        return CatalogEntry(options, context_length(config))


def _candidates(name: str) -> list[str]:
    """Return the zoo names, hub ids or absolute paths that a name may stand for, the likeliest first."""
    zoo_name = name.lower().replace(":", "-")  # Ollama's names have a colon before the size.
    if zoo_name in all_cards():
        return [zoo_name]
    origin = Source(name).origin
    if os.path.isabs(origin):
        return [origin]
    of_cards = [card.name for card in all_cards().values() if card.target.location.lower() == name.lower()]
    return [*of_cards, name] if is_hub_id(name) else []


def _known_names() -> list[str]:
    """Return the models that the user has used or configured. Some may have been deleted since."""
    stored = [item.name for item in stored_items() if item.kind == "model"]
    return list(dict.fromkeys([*stored, *configured_models()]))
