"""The `mlx-spec models` command, which lists the zoo and all that is on disk."""

import json
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from mlx_spec.cli.flags.shared import JsonFlag
from mlx_spec.cli.output.terminal import format_size, note, printable
from mlx_spec.progress import spinner

CAPABILITY_TITLES = ("context", "tools", "thinks", "images", "native")
LEGEND = (
    'The download and the memory include the first drafter. "tools" says whether the model was trained to call tools. '
    'A model that is not "native" is wrapped: it runs on the layers of mlx-lm, which are much slower on a CPU. '
    '"tested" is "real" for the real weights, and "tiny" if only small random checkpoints have been run.'
)


def models(as_json: JsonFlag = False) -> None:
    """List the models that can be loaded by a short name, and all models and drafters that are on disk."""
    with spinner("Looking for models"):
        from mlx_spec.cli.listing import list_models

        listing = list_models()
    if as_json:
        print(json.dumps(listing))
        return

    console = Console(markup=False, emoji=False, highlight=False)
    console.print(_zoo_table(listing["models"]))
    note(LEGEND)
    for entry in listing["models"]:
        needs = ["--trust-remote-code"] if entry["trust_remote_code"] else []
        needs += [f"the Python package {package}" for package in entry["packages"]]
        if needs:
            note(f"{entry['name']} needs {' and '.join(needs)}.")
    if listing["stored"]:
        console.print("", _stored_table(listing["stored"]))
    total = sum(entry["bytes"] for entry in listing["stored"]) + listing["other_bytes"]
    note(
        f"With the records and the chat's history, {format_size(total)} is on disk. `mlx-spec rm NAME` deletes a model."
    )
    if listing["learned_bytes"]:
        size = format_size(listing["learned_bytes"])
        note(f"Of that, {size} is prompts and replies that --learn has kept. `mlx-spec forget` deletes them.")
    default = listing["default"]
    note(f"* The default is {default}, and this machine has {listing['memory_gb']:.0f} GB of memory.")
    note(f'To choose another default, write model = "NAME" in {listing["config"]}')


def _zoo_table(entries: list[dict[str, Any]]) -> Table:
    table = _table(Column("name", no_wrap=True), "download", "memory", "fits", *CAPABILITY_TITLES, "tested")
    for entry in entries:
        sizes = [f"{size:.{1 if size < 100 else 0}f} GB" for size in (entry["download_gb"], entry["memory_gb"])]
        tested = entry["checked"].split()[0]
        table.add_row(_name_cell(entry), *sizes, _yes_or_no(entry["fits"]), *_capability_cells(entry), tested)
    return table


def _stored_table(entries: list[dict[str, Any]]) -> Table:

    table = _table(Column("on disk", overflow="fold"), Column("size", no_wrap=True), *CAPABILITY_TITLES, "content")
    for entry in entries:
        content = ", ".join(dict.fromkeys(part["description"] for part in entry["parts"]))
        if entry["kind"] == "drafter":
            content = f"drafter: {content}"
        table.add_row(printable(entry["name"]), format_size(entry["bytes"]), *_capability_cells(entry), content)
    return table


def _table(*columns: Column | str) -> Table:
    return Table(*columns, box=None, pad_edge=False, collapse_padding=True)


def _name_cell(entry: dict[str, Any]) -> str:
    return f"{entry['name']} *" if entry["default"] else entry["name"]


def _capability_cells(entry: dict[str, Any]) -> list[str]:
    answers = [_yes_or_no(entry[key]) for key in ("tools", "thinking", "images", "native")]
    return [_context_cell(entry["context_length"]), *answers]


def _context_cell(length: int | None) -> str:
    if length is None:
        return ""
    return f"{length:,}" if length % 1024 else f"{length // 1024}K"


def _yes_or_no(value: bool | None) -> str:
    if value is None:
        return ""
    return "yes" if value else "no"
