"""What Tab completes in the chat: the name of a command, and then its argument."""

import os
import re
from collections.abc import Iterable, Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from mlx_spec.cli.repl.settings import SETTING_NAMES
from mlx_spec.zoo.cards import all_cards
from mlx_spec.zoo.inventory import stored_items

COMMAND_START = re.compile(r"(?P<name>/[\w-]*)(?: +(?P<argument>[^\n\0]*))?")
PATH_COMMANDS = ("/file", "/save", "/load")
WORDS = {"/set": SETTING_NAMES, "/think": ("on", "off"), "/raw": ("on", "off")}


class CommandCompleter(Completer):
    def __init__(self, commands: Iterable[str]) -> None:
        self._commands = list(commands)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        match = COMMAND_START.fullmatch(document.text_before_cursor)
        if match is None:
            return
        name, argument = match.groups()
        typed = name if argument is None else argument
        for candidate in self._commands if argument is None else _arguments(name.lower(), argument):
            if candidate.startswith(typed):
                yield Completion(candidate, -len(typed))


def _arguments(command: str, typed: str) -> Iterable[str]:
    if command in PATH_COMMANDS:
        return _paths(typed)
    if command == "/model":
        return _paths(typed) if typed.startswith((".", "/", "~")) else _model_names()
    return WORDS.get(command, ())


def _paths(typed: str) -> list[str]:
    """Return the entries of the folder that has been typed so far. Hidden ones need their dot, as in a shell."""
    start = os.path.basename(typed)
    folder = typed.removesuffix(start)
    try:
        with os.scandir(os.path.expanduser(folder) or ".") as entries:
            names = [entry.name + ("/" if os.path.isdir(entry) else "") for entry in entries]
    except OSError:
        return []
    return [folder + name for name in sorted(names) if name.isprintable() and (start or not name.startswith("."))]


def _model_names() -> Iterable[str]:
    """Return the models on disk, and then the rest of the zoo."""
    return dict.fromkeys([*(item.name for item in stored_items() if item.kind == "model"), *all_cards()])
