"""Saves the conversation as it goes, for `mlx-spec chat --resume`. The file is a saved chat with one more field."""

import copy
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_spec.chat.saved import read_saved_form, saved_form
from mlx_spec.cli.flags import ModelFlags
from mlx_spec.cli.repl.state import ChatState
from mlx_spec.cli.terminal import note
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import cache_folder, write_json
from mlx_spec.formats.messages import content_text
from mlx_spec.formats.reply_format import Message
from mlx_spec.zoo.cards import canonical_name
from mlx_spec.zoo.hub import Source

FLAG_TYPES = {"model": str, "revision": str, "bits": int, "adapter_path": str}  # the flags that select the target
EXCERPT_CHARACTERS = 300


def last_chat_path() -> Path:
    return cache_folder() / "last-chat.json"


class Autosave:
    """Keeps the file up to date. Only its owner can read it."""

    def __init__(self, state: ChatState) -> None:
        self._state = state
        self._saved: object = None
        self._has_warned = False

    def update(self) -> None:
        """Save the conversation if it has changed. An empty one never replaces the last."""
        state = self._state
        if not state.has_model or all(message["role"] == "system" for message in state.chat.messages):
            return
        options = state.load_options
        if (state.chat.messages, options) == self._saved:
            return
        flags = {
            "model": canonical_name(state.model.name),
            "revision": options.revision,
            "bits": options.bits,
            "adapter_path": options.adapter_path and Source(options.adapter_path).origin,
        }
        content = {**saved_form(state.model, state.chat.messages, state.chat.tools), "model_flags": flags}
        try:
            write_json(last_chat_path(), content, is_private=True)
            self._saved = (copy.deepcopy(state.chat.messages), options)
        except MlxSpecError as error:
            if not self._has_warned:
                note(f"This conversation cannot be resumed, unless you /save it. {error}", "yellow")
            self._has_warned = True


def read_last_chat() -> dict[str, Any]:
    if not last_chat_path().exists():
        raise MlxSpecError("There is no earlier conversation. Leave out --resume.")
    try:
        return read_saved_form(last_chat_path())
    except MlxSpecError as error:
        reason = str(error).removesuffix(" Choose another file.")
        raise MlxSpecError(f"{reason} To start a new conversation, leave out --resume.") from error


def with_last_model(flags: ModelFlags, last_chat: dict[str, Any]) -> ModelFlags:
    """Return the flags with the target of the last conversation, unless they name another."""
    saved = last_chat.get("model_flags")
    if not isinstance(saved, dict) or (flags.model is not None and canonical_name(flags.model) != saved.get("model")):
        return flags
    usable = {name: saved[name] for name, kind in FLAG_TYPES.items() if isinstance(saved.get(name), kind)}
    return replace(flags, **{name: value for name, value in usable.items() if getattr(flags, name) is None})


def note_last_turn(messages: list[Message]) -> None:
    """Remind the user of where a conversation has ended."""
    for message in messages[-2:]:
        text = content_text(message.get("content"))[: 2 * EXCERPT_CHARACTERS]
        note(f"{message['role'].capitalize()}: {textwrap.shorten(text, EXCERPT_CHARACTERS, placeholder=' ...')}")
