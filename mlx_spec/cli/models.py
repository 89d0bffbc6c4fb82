"""`mlx-spec models`."""

import json
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from mlx_spec.cli import options
from mlx_spec.cli.terminal import note

if TYPE_CHECKING:
    from mlx_spec.zoo.cards import Card


def models(as_json: options.Json = False) -> None:
    """List the models that have a card: what is on disk, and what fits this machine."""
    from mlx_spec.zoo.cards import all_cards
    from mlx_spec.zoo.machine import GB, memory_bytes

    entries = [_entry(card) for card in sorted(all_cards().values(), key=lambda card: card.memory_gb)]
    if as_json:
        print(json.dumps({"memory_gb": round(memory_bytes() / GB, 1), "models": entries}))
        return
    table = Table("name", "download", "memory", "on disk", "fits", "checked", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for entry in entries:
        on_disk = [entry["on_disk"], *(drafter["on_disk"] for drafter in entry["drafters"][:1])]
        table.add_row(
            entry["name"] + (" *" if entry["default"] else ""),
            f"{entry['download_gb']:.1f} GB",
            f"{entry['memory_gb']:.1f} GB",
            "yes" if all(on_disk) else "target" if on_disk[0] else "no",
            "yes" if entry["fits"] else "no",
            entry["checked"],
        )
    Console().print(table)
    note(f"* The default on this machine, which has {memory_bytes() / GB:.0f} GB. Sizes include the first drafter.")


def _entry(card: "Card") -> dict[str, Any]:
    from mlx_spec.checkpoints.drafters import DRAFTER_FILES, WEAVER_FILES
    from mlx_spec.zoo.cards import default_card
    from mlx_spec.zoo.hub import on_disk
    from mlx_spec.zoo.machine import GB, fits_comfortably
    from mlx_spec.zoo.targets import is_on_disk

    memory = card.memory_gb + sum(pairing.memory_gb for pairing in card.pairings[:1])
    drafters = [
        {
            "drafter": pairing.name,
            "weaver": pairing.weaver and str(pairing.weaver),
            "on_disk": bool(
                on_disk(pairing.drafter, DRAFTER_FILES)
                and (not pairing.weaver or on_disk(pairing.weaver, WEAVER_FILES))
            ),
        }
        for pairing in card.pairings
    ]
    return {
        "name": card.name,
        "default": card.name == default_card().name,
        "target": card.target.location,
        "revision": card.target.revision,
        "drafters": drafters,
        "download_gb": round(card.download_gb + sum(pairing.download_gb for pairing in card.pairings[:1]), 2),
        "memory_gb": round(memory, 2),
        "on_disk": is_on_disk(card),
        "fits": fits_comfortably(memory * GB),
        "checked": card.checked,
    }
