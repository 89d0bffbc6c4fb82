"""The `mlx-spec rm` command, which deletes a model's downloads and quantized copies."""

import difflib
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from mlx_spec.cli.terminal import note, printable
from mlx_spec.errors import ArgumentError
from mlx_spec.progress import spinner

if TYPE_CHECKING:
    from mlx_spec.zoo.inventory import StoredPart

DECLINED_EXIT_STATUS = 1


def rm(
    names: Annotated[list[str], Argument(help="Models or drafters that `mlx-spec models` lists as on disk.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete a model's download, its quantized copies and its drafters. A folder of your own is never deleted."""
    with spinner("Looking for models"):
        from mlx_spec.zoo.disk import delete_stored, format_size, freed_bytes
        from mlx_spec.zoo.usage import forget_use

        parts = {part.path: part for name in names for part in _deletable_parts(name)}
    sizes = {path: freed_bytes(path) for path in parts}
    total = format_size(sum(sizes.values()))
    for path, part in parts.items():
        note(f"{format_size(sizes[path])}, {part.description}: {path}", style="none", wraps=False)
    if any(part.origin for part in parts.values()):
        note("Other programs, such as mlx-lm, use the same downloads.")
    if not yes and not _is_confirmed(f"Delete these, and free {total}?"):
        note("Nothing was deleted." + ("" if sys.stdin.isatty() else " In a script, add --yes."), "yellow")
        raise Exit(DECLINED_EXIT_STATUS)
    for path, part in parts.items():
        delete_stored(path)
        if part.origin is not None:
            forget_use(part.origin)
    print(printable(f"Deleted the stored files of {', '.join(names)}, which freed {total}."))


def _deletable_parts(name: str) -> list["StoredPart"]:
    from mlx_spec.zoo.cards import all_cards
    from mlx_spec.zoo.hub import Source
    from mlx_spec.zoo.inventory import find_stored, stored_items

    stored = find_stored(name)
    parts = [] if stored is None else [part for part in stored.parts if not part.is_users_own]
    is_users_own = name.lower() not in all_cards() and Source(name).local is not None
    if parts:
        if is_users_own:
            note(f"{name} is your own folder, so it stays.")
        return parts
    if is_users_own:
        raise ArgumentError(f"{name} is your own folder or file, and mlx-spec never deletes those. Delete it yourself.")
    similar = difflib.get_close_matches(name, [item.name for item in stored_items()], n=1)
    advice = f"Did you mean {similar[0]}?" if similar else "`mlx-spec models` lists what is."
    raise ArgumentError(f"{name} is not on disk. {advice}")


def _is_confirmed(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline(100)
    if not sys.stdin.isatty() or not answer:  # No terminal has echoed the end of the line.
        print(file=sys.stderr)
    return answer.strip().lower() in (b"y", b"yes")
