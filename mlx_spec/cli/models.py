"""The `mlx-spec models` command, which lists the zoo."""

import json
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from mlx_spec.cli.flags import JsonFlag
from mlx_spec.cli.terminal import note

if TYPE_CHECKING:
    from mlx_spec.zoo.cards import Card, Pairing

CHECKED_LEGEND = '"tiny stand-ins only" means tested with small random checkpoints, and never with the real weights.'


def models(as_json: JsonFlag = False) -> None:
    """List the models that can be loaded by a short name, which of them are on disk, and which fit this machine."""
    from mlx_spec.zoo.cards import all_cards
    from mlx_spec.zoo.machine import GB, memory_bytes

    cards = sorted(all_cards().values(), key=lambda card: card.memory_gb)
    entries = [_model_entry(card) for card in cards]
    memory_gb = memory_bytes() / GB
    if as_json:
        print(json.dumps({"memory_gb": round(memory_gb, 1), "models": entries}))
        return
    Console().print(_table(entries))
    note(f"* The default on this machine, which has {memory_gb:.0f} GB. Sizes include the first drafter.")
    note(CHECKED_LEGEND)


def _table(entries: list[dict[str, Any]]) -> Table:
    table = Table("name", "download", "memory", "on disk", "fits", "checked", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for entry in entries:
        table.add_row(
            f"{entry['name']} *" if entry["default"] else entry["name"],
            f"{entry['download_gb']:.1f} GB",
            f"{entry['memory_gb']:.1f} GB",
            _on_disk_cell(entry),
            "yes" if entry["fits"] else "no",
            entry["checked"],
        )
    return table


def _on_disk_cell(entry: dict[str, Any]) -> str:
    """Return "yes", "no", or "target" if the target is on disk and its first drafter is not."""
    if not entry["on_disk"]:
        return "no"
    drafters = entry["drafters"]
    if drafters and not drafters[0]["on_disk"]:
        return "target"
    return "yes"


def _model_entry(card: "Card") -> dict[str, Any]:
    """Return the JSON object for a card. Its sizes include the first drafter, which is the one that is tried first."""
    from mlx_spec.zoo.cards import default_card
    from mlx_spec.zoo.machine import GB, fits_comfortably
    from mlx_spec.zoo.targets import is_on_disk

    download_gb = card.download_gb
    memory_gb = card.memory_gb
    if card.pairings:
        download_gb += card.pairings[0].download_gb
        memory_gb += card.pairings[0].memory_gb
    return {
        "name": card.name,
        "default": card.name == default_card().name,
        "target": card.target.location,
        "revision": card.target.revision,
        "drafters": [_drafter_entry(pairing) for pairing in card.pairings],
        "download_gb": round(download_gb, 2),
        "memory_gb": round(memory_gb, 2),
        "on_disk": is_on_disk(card),
        "fits": fits_comfortably(memory_gb * GB),
        "checked": card.checked,
    }


def _drafter_entry(pairing: "Pairing") -> dict[str, Any]:
    from mlx_spec.checkpoints.drafters import DRAFTER_FILES, WEAVER_FILES
    from mlx_spec.zoo.hub import find_on_disk

    is_on_disk = find_on_disk(pairing.drafter, DRAFTER_FILES) is not None
    if is_on_disk and pairing.weaver is not None:
        is_on_disk = find_on_disk(pairing.weaver, WEAVER_FILES) is not None
    return {
        "drafter": pairing.name,
        "weaver": None if pairing.weaver is None else str(pairing.weaver),
        "on_disk": is_on_disk,
    }
