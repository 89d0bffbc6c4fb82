"""The chat's slash commands."""

import glob
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from mlx_spec.chat.saved import messages_in
from mlx_spec.cli.attachments import is_image_path, read_attachment
from mlx_spec.cli.loading import describe_model, note_speed_hint
from mlx_spec.cli.output.terminal import note
from mlx_spec.cli.repl.history import Autosave, is_start_of, note_last_turn
from mlx_spec.cli.repl.line_editor import ask, is_in_terminal
from mlx_spec.cli.repl.replies import Replies
from mlx_spec.cli.repl.settings import SETTING_NAMES, setting_name
from mlx_spec.cli.repl.state import ChatState
from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.thinking import is_thinking
from mlx_spec.formats.tools import ToolSchema
from mlx_spec.prompting.chat_template import check_text, has_thinking_switch
from mlx_spec.user_input import user_path

HELP = """\
/file PATH       Put a text file or an image before your next message. PATH may have * and ?.
/undo            Take back the last turn, or the last /file, /clear or /load.
/retry           Answer the last message again.
/clear           Start a new conversation. So does /reset.
/model NAME      Go on with another model.
/system TEXT     Set the system prompt. /system - removes it.
/think on|off    Let the model think before it answers, or not.
/set NAME VALUE  Set temperature, top_p, max_tokens or another. /set lists them.
/raw on|off      Show replies as they are written, and not as Markdown.
/save FILE       Save the conversation.
/load FILE       Continue a saved conversation.
/bye             Leave the chat. So do /quit and Ctrl-D.
Ctrl-C stops a reply. Alt-Enter, or \\ and Enter, starts a new line. Tab completes a command."""
COMMAND = re.compile(r"(?P<name>/[A-Za-z][\w-]*)(?:\s+(?P<argument>.*))?", re.DOTALL)
SETTING = re.compile(r"(?P<name>[^\s=]*)[\s=]*(?P<value>.*)", re.DOTALL)
WILDCARD = re.compile(r"[*?[]")
MAX_DROPPED_CHARACTERS = 20_000
SWITCH_POSITIONS = {"on": True, "true": True, "off": False, "false": False}


def parse_command(line: str) -> tuple[str, str] | None:
    """Return the command's name and the text after it, or None if the line is a message."""
    match = COMMAND.fullmatch(line)
    if match is not None:
        return match["name"].lower(), match["argument"] or ""
    # An image that was dropped on an empty line is attached. As text, it would make the model invent an answer.
    paths = dropped_files(line) if line.lstrip("'\"").startswith("/") else []
    return ("/file", line) if paths and all(map(is_image_path, paths)) else None


def dropped_files(text: str) -> list[Path]:
    """Return the files that a terminal has written as `text`, with quotes or backslashes. Other text has none."""
    if len(text) > MAX_DROPPED_CHARACTERS or "\0" in text or os.path.exists(text):
        return [Path(text)] if os.path.isfile(text) else []
    with suppress(ValueError):
        paths = [user_path(word) for word in shlex.split(text)]
        if all(map(os.path.isfile, paths)):
            return paths
    return []


class _Replaced(NamedTuple):
    """The conversation that /clear or /load has replaced, with its file, and the messages that took its place."""

    messages: list[Message]
    tools: list[ToolSchema] | None
    autosave_path: Path
    successor: list[Message]


class Commands:
    """Runs the commands of one chat. A command that fails changes nothing."""

    def __init__(self, state: ChatState, replies: Replies, autosave: Autosave) -> None:
        self.has_quit = False
        self._state = state
        self._replies = replies
        self._autosave = autosave
        self._replaced: _Replaced | None = None
        # What each conversation has left in the files that it was saved to or loaded from. Its own file is its key.
        self._own_files: dict[tuple[Path, Path], object] = {}
        self._without_argument: dict[str, Callable[[], None]] = {
            "/help": lambda: note(HELP),
            "/undo": self._undo,
            "/retry": replies.retry,
            **dict.fromkeys(("/clear", "/reset"), self._clear),
            **dict.fromkeys(("/bye", "/quit"), self._quit),
        }
        # Each of these receives the text after the command's name, which may be empty.
        self._with_argument: dict[str, Callable[[str], None]] = {
            "/file": self._attach,
            "/model": self._switch_model,
            "/system": self._set_system_prompt,
            "/think": self._set_thinking,
            "/set": self._set,
            "/temp": lambda text: self._set(f"temperature {text}"),
            "/raw": self._set_raw,
            "/save": self._save,
            "/load": self._load,
        }
        self.names = [*self._without_argument, *self._with_argument]

    def run(self, name: str, argument: str) -> None:
        if name in self._with_argument:
            self._with_argument[name](argument)
        elif name not in self._without_argument:
            similar = get_close_matches(name, self.names, n=1, cutoff=0.7)
            advice = f"Did you mean {similar[0]}?" if similar else "/help lists them."
            raise ArgumentError(f"There is no command {name}. {advice}")
        elif argument and name != "/help":
            raise ArgumentError(f"{name} takes nothing after it. To send this as a message, put a word before it.")
        else:
            self._without_argument[name]()

    def _quit(self) -> None:
        self.has_quit = True

    def _clear(self) -> None:
        state = self._state
        before = state.chat.messages
        state.chat.messages = [] if state.system_message is None else [state.system_message]
        state.attachments = []
        if before != state.chat.messages:
            self._note_replacement(before, state.chat.tools)
        note("The conversation starts again. /undo brings it back.")

    def _note_replacement(self, messages: list[Message], tools: list[ToolSchema] | None) -> None:
        self._replaced = _Replaced(messages, tools, self._autosave.path, list(self._state.chat.messages))
        self._autosave.start_new()

    def _undo(self) -> None:
        state = self._state
        chat = state.chat
        turn_starts = [index for index, message in enumerate(chat.messages) if message["role"] == "user"]
        if state.attachments:
            state.attachments.pop()
            note("The file is no longer attached.")
        elif self._replaced is not None and chat.messages == self._replaced.successor:
            chat.messages, chat.tools, self._autosave.path, _ = self._replaced
            self._replaced = None
            note(f"The earlier conversation is back, with {len(chat.messages)} messages.")
        elif turn_starts:
            chat.messages = chat.messages[: turn_starts[-1]]
            note(f"The last turn is removed, and {len(chat.messages)} messages are left.")
        else:
            raise ArgumentError("There is nothing to undo. Write a message first.")

    def _attach(self, argument: str) -> None:
        state = self._state
        paths = dropped_files(argument) or _matching_files(_path_argument("/file", argument, example="notes.txt"))
        before = state.attachments
        try:
            lengths = [state.attach(path.name, read_attachment(path)) for path in paths]
        except MlxSpecError:
            state.attachments = before
            raise
        for path, length in zip(paths, lengths, strict=True):
            note(f"{path.name} is attached to your next message, which has {length:,} tokens so far.")

    def _switch_model(self, name: str) -> None:
        if name:
            self._replies.wait()
            self._state.switch_model(_unquoted(name))
        note(f"{describe_model(self._state.model)}.")
        note_speed_hint(self._state.model, self._state.load_options)

    def _set_system_prompt(self, text: str) -> None:
        if text:
            self._state.set_system_prompt(None if text == "-" else check_text(text))
        system = self._state.system_message
        note("There is no system prompt." if system is None else f"System prompt: {system['content']}")

    def _set_thinking(self, text: str) -> None:
        state = self._state
        thinks = _switch_position("/think", text, is_thinking(state.tokenizer, state.settings.variables))
        if not has_thinking_switch(state.tokenizer):
            raise ArgumentError(f"The chat template of {state.model.name} has no switch for thinking.")
        state.settings.set_thinking(thinks)
        note(f"Thinking is {'on' if thinks else 'off'}.")

    def _set_raw(self, text: str) -> None:
        settings = self._state.settings
        settings.renders_markdown = not _switch_position("/raw", text, not settings.renders_markdown)
        note(f"Replies are shown as {'Markdown' if settings.renders_markdown else 'they are written'}.")

    def _set(self, argument: str) -> None:
        """Change a setting, or show one or all."""
        match = SETTING.fullmatch(argument)
        assert match is not None  # Every part of the pattern is optional.
        typed_name, text = match.groups()
        names = [setting_name(typed_name)] if typed_name else SETTING_NAMES
        if text:
            self._state.settings.change(names[0], text)
        options = self._state.turn_options()
        note("\n".join(f"{name}: {options.get(name, 'default')}" for name in names))

    def _save(self, argument: str) -> None:
        path = _path_argument("/save", argument, example="chat.json")
        folder = "" if os.path.isdir(path.parent) else ", in a new folder"
        if self._holds_other_conversation(path):
            if not is_in_terminal():
                raise ArgumentError(f"{path} holds another conversation. Choose another name, or delete it first.")
            note(f"{path} holds another conversation.", "yellow")
            if (ask("Replace it? [y/N] ") or "").lower() not in ("y", "yes"):
                note("Nothing was saved.")
                return
        self._state.chat.save(path)
        self._own_files[self._autosave.path, path.resolve()] = messages_in(path)
        note(f"Saved {len(self._state.chat.messages)} messages to {path}{folder}.")

    def _holds_other_conversation(self, path: Path) -> bool:
        saved = messages_in(path)
        if not saved or saved == self._own_files.get((self._autosave.path, path.resolve())):
            return False
        return not is_start_of(saved, self._state.chat.messages)

    def _load(self, argument: str) -> None:
        chat = self._state.chat
        before = (chat.messages, chat.tools)
        path = _path_argument("/load", argument, example="chat.json")
        chat.load(path)
        self._note_replacement(*before)
        self._own_files[self._autosave.path, path.resolve()] = messages_in(path)
        note(f"Loaded {len(chat.messages)} messages.")
        note_last_turn(chat.messages)


def _switch_position(command: str, text: str, is_on: bool) -> bool:
    """Return the position that `text` asks for. Without any text, it is the other one."""
    if text and text.lower() not in SWITCH_POSITIONS:
        raise ArgumentError(f"{command} takes on or off, not {text[:40]!r}.")
    return SWITCH_POSITIONS.get(text.lower(), not is_on)


def _path_argument(command: str, argument: str, example: str) -> Path:
    typed_path = _unquoted(argument)
    if not typed_path:
        raise ArgumentError(f"{command} needs a file, as in {command} {example}.")
    return user_path(typed_path)


def _matching_files(pattern: Path) -> list[Path]:
    """Return the files that a glob matches. A path that exists, or that has no wildcard, stands for itself."""
    if os.path.exists(pattern) or not WILDCARD.search(str(pattern)):
        return [pattern]
    paths = [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True)) if os.path.isfile(name)]
    if not paths:
        raise ArgumentError(f"No file matches {pattern}. Check the pattern.")
    return paths


def _unquoted(argument: str) -> str:
    """Return a path without the quotes or backslashes that a terminal adds when a file is dropped on it."""
    if not os.path.exists(user_path(argument)):
        with suppress(ValueError):  # The path has a lone quote, or it has spaces and was not quoted.
            (argument,) = shlex.split(argument)
    return argument
