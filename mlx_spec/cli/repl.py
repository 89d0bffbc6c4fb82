"""The chat's loop and its commands."""

import re
import signal
from collections.abc import Callable
from contextlib import closing
from typing import Any

from mlx_spec.chat.conversation import Chat
from mlx_spec.cli.display import PrefillBar, choose_display, show_reply
from mlx_spec.cli.ending import Ending
from mlx_spec.cli.line_editor import line_reader
from mlx_spec.cli.terminal import describe, note, raise_on_interrupt
from mlx_spec.distributed.ranks import RankLost
from mlx_spec.engine.checks import real_number
from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.model import Model

HELP = """\
/reset        start again
/retry        answer the last message again
/system TEXT  set the system prompt; - removes it
/temp NUMBER  set the temperature
/save FILE    save the conversation
/load FILE    go on from a saved one
/quit         leave, as Ctrl-D does
Ctrl-C stops a reply. Alt-Enter, or \\ and Enter, starts a new line."""
SHORT_FORMS = {"q": "/quit", "r": "/reset", "h": "/help"}  # mlx-lm's


class _Stopped(Exception):
    """Raised between two steps of a reply, where the caches are whole."""


class Repl:
    def __init__(
        self, model: Model, tokenizer: Any, system: str | None, settings: dict[str, Any], flags: dict[str, Any]
    ) -> None:
        self._model, self._tokenizer, self._settings, self._flags = model, tokenizer, settings, flags
        self._chat, self._is_stopping = Chat(model, tokenizer, system), False
        self._commands: dict[str, Callable[[str], None]] = {
            "/help": lambda _: note(HELP),
            **{f"/{name}": getattr(self, f"_{name}") for name in ("reset", "retry", "system", "temp", "save", "load")},
        }

    def run(self) -> None:
        read = line_reader([*self._commands, "/quit"])
        note(f"{describe(self._model)}. /help lists the commands.")
        raise_on_interrupt()
        while (line := read()) is not None:
            line = SHORT_FORMS.get(line.strip(), line.strip())
            command = re.fullmatch(r"(/[a-z]+)(?:\s+(.*))?", line, re.DOTALL)
            try:
                if command is None:
                    self._reply(line)
                elif command[1] in ("/quit", "/exit"):
                    return
                elif command[1] not in self._commands:
                    raise ArgumentError(f"There is no command {command[1]}. /help lists them.")
                else:
                    self._commands[command[1]](command[2] or "")
            except RankLost:
                raise
            except MlxSpecError as error:
                note(f"Error: {error}", "red")

    def _reply(self, content: str | None) -> None:
        if content == "":
            return
        bar = PrefillBar(self._model.name)

        def report_prefill(processed: int, total: int) -> None:
            self._check()
            bar(processed, total)

        ending = Ending(self._flags["max_tokens"], is_chat=True)
        responses = ending.follow(self._chat.stream(content, prompt_progress_callback=report_prefill, **self._settings))
        self._is_stopping = False
        signal.signal(signal.SIGINT, self._interrupt)
        try:
            with bar, closing(responses):
                last = show_reply(responses, choose_display(self._tokenizer, self._flags, is_chat=True), self._check)
        except (_Stopped, KeyboardInterrupt):
            note("Stopped.")
            return
        finally:
            raise_on_interrupt()
        if last is not None:
            note(f"{last.generation_tps:.1f} tok/s, {last.stats.tokens_per_pass:.2f} tokens per pass")
        ending.explain()

    def _interrupt(self, *_: Any) -> None:
        """A second Ctrl-C does not wait."""
        if self._is_stopping:
            raise KeyboardInterrupt
        self._is_stopping = True

    def _check(self) -> None:
        if self._is_stopping:
            raise _Stopped

    def _opening(self) -> list[Any]:
        return [message for message in self._chat.messages[:1] if message["role"] == "system"]

    def _reset(self, _: str) -> None:
        self._chat.messages = self._opening()
        note("The conversation starts again.")

    def _retry(self, _: str) -> None:
        messages = self._chat.messages
        if not messages or messages[-1]["role"] != "assistant":
            raise ArgumentError("There is no reply to retry. Write a message first.")
        self._chat.messages = messages[:-1]
        try:
            self._reply(None)
        finally:
            if len(self._chat.messages) < len(messages):  # no new reply was begun
                self._chat.messages = messages

    def _system(self, text: str) -> None:
        if text:
            self._chat.messages[: len(self._opening())] = [] if text == "-" else [{"role": "system", "content": text}]
        note(
            next((f"System prompt: {message['content']}" for message in self._opening()), "There is no system prompt.")
        )

    def _temp(self, text: str) -> None:
        if text:
            number = float(text) if re.fullmatch(r"\d*\.?\d+|\d+\.", text) else text
            self._settings["temperature"] = real_number("The temperature", number, 0)
        note(f"Temperature: {self._settings['temperature']:g}")

    def _save(self, name: str) -> None:
        self._chat.save(_file(name, "/save"))
        note(f"Saved {len(self._chat.messages)} messages.")

    def _load(self, name: str) -> None:
        self._chat.load(_file(name, "/load"))
        note(f"Loaded {len(self._chat.messages)} messages.")


def _file(name: str, command: str) -> str:
    if not name:
        raise ArgumentError(f"{command} needs a file, as in {command} chat.json.")
    return name.strip("'\"")
