"""The chat's loop, which reads messages and slash commands and shows the replies."""

import re
import signal
from collections.abc import Callable
from contextlib import closing

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.chat.conversation import Chat
from mlx_spec.chat.turns import ChatOptions
from mlx_spec.cli.display import PrefillBar, choose_display, show_reply
from mlx_spec.cli.ending import ReplyMonitor
from mlx_spec.cli.flags import TraceFlags
from mlx_spec.cli.line_editor import line_reader
from mlx_spec.cli.terminal import describe_model, note, raise_on_interrupt
from mlx_spec.distributed.ranks import RankLost
from mlx_spec.engine.checks import real_number
from mlx_spec.errors import ArgumentError, MlxSpecError
from mlx_spec.formats.reply_format import Message
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.model import Model

HELP = """\
/reset        Start a new conversation.
/retry        Answer the last message again.
/system TEXT  Set the system prompt. /system - removes it.
/temp NUMBER  Set the sampling temperature.
/save FILE    Save the conversation.
/load FILE    Continue a saved conversation.
/quit         Leave the chat, as Ctrl-D does.
Ctrl-C stops a reply. Alt-Enter, or \\ and Enter, starts a new line."""
SHORT_FORMS = {"q": "/quit", "r": "/reset", "h": "/help"}  # mlx-lm's chat has these commands.
COMMAND = re.compile(r"(?P<name>/[a-z]+)(?:\s+(?P<argument>.*))?", re.DOTALL)
DECIMAL_NUMBER = re.compile(r"\d*\.?\d+|\d+\.")


class _ReplyStopped(Exception):
    """Ends a reply after Ctrl-C. It is raised between two steps of the reply, where the caches are consistent."""


class Repl:
    """An interactive conversation with one model."""

    def __init__(
        self,
        model: Model,
        tokenizer: TokenizerWrapper,
        system_prompt: str | None,
        options: ChatOptions,
        trace_flags: TraceFlags,
        max_tokens_flag: int | None,
    ) -> None:
        """`options` apply to each turn, and must set a temperature. Without `max_tokens_flag`, loops are stopped."""
        self._model = model
        self._tokenizer = tokenizer
        self._options = options
        self._trace_flags = trace_flags
        self._max_tokens_flag = max_tokens_flag
        self._chat = Chat(model, tokenizer, system_prompt, truncate=True)
        self._should_stop = False
        # Each of these receives the text after the command's name, which may be empty.
        self._commands: dict[str, Callable[[str], None]] = {
            "/help": self._help,
            "/reset": self._reset,
            "/retry": self._retry,
            "/system": self._set_system_prompt,
            "/temp": self._set_temperature,
            "/save": self._save,
            "/load": self._load,
        }

    def run(self) -> None:
        """Answer messages and commands until the user quits or the input ends."""
        read_line = line_reader([*self._commands, "/quit"])
        note(f"{describe_model(self._model)}. /help lists the commands.")
        raise_on_interrupt()
        for typed in iter(read_line, None):
            line = typed.strip()
            line = SHORT_FORMS.get(line, line)
            if not line:
                continue
            command = COMMAND.fullmatch(line)
            try:
                if command is None:
                    self._reply(line)
                elif command["name"] in ("/quit", "/exit"):
                    return
                else:
                    self._run_command(*command.groups(default=""))
            except RankLost:  # The chat can go on after any other error, but not without a shard of the model.
                raise
            except MlxSpecError as error:
                note(f"Error: {error}", "red")

    def _run_command(self, name: str, argument: str) -> None:
        if name not in self._commands:
            raise ArgumentError(f"There is no command {name}. /help lists them.")
        self._commands[name](argument)

    def _reply(self, content: str | None) -> None:
        """Show the model's reply to the message `content`, or with None to the conversation as it is."""
        bar = PrefillBar(self._model.name)

        def report_prefill(processed: int, total: int) -> None:
            self._stop_if_asked()
            bar(processed, total)

        options: ChatOptions = {**self._options, "prompt_progress_callback": report_prefill}
        monitor = ReplyMonitor(self._max_tokens_flag, is_chat=True)
        responses = monitor.follow(self._chat.stream(content, **options))
        self._should_stop = False
        signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            with bar, closing(responses):
                display = choose_display(self._tokenizer, self._trace_flags, is_chat=True)
                last = show_reply(responses, display, after_each=self._stop_if_asked)
        except (_ReplyStopped, KeyboardInterrupt):
            note("Stopped.")
            return
        finally:
            raise_on_interrupt()
        if last is not None:
            note(self._statistics(last))
        monitor.explain_if_cut()

    def _statistics(self, last: GenerationResponse) -> str:
        """Return the line after a reply, with its speed and how full the context is."""
        speed = f"{last.generation_tps:.1f} tok/s, {last.stats.tokens_per_pass:.2f} tokens per pass"
        limit = self._model.context_length
        if limit is None:
            return speed
        used = last.prompt_tokens + last.generation_tokens
        return f"{speed}, context {used / limit:.0%} full ({used:,} of {limit:,} tokens)"

    def _on_interrupt(self, *_: object) -> None:
        """Ask the reply to stop after its current step. A second Ctrl-C does not wait for that."""
        if self._should_stop:
            raise KeyboardInterrupt
        self._should_stop = True

    def _stop_if_asked(self) -> None:
        if self._should_stop:
            raise _ReplyStopped

    def _system_message(self) -> Message | None:
        messages = self._chat.messages
        if messages and messages[0]["role"] == "system":
            return messages[0]
        return None

    def _help(self, _: str) -> None:
        note(HELP)

    def _reset(self, _: str) -> None:
        system = self._system_message()
        self._chat.messages = [] if system is None else [system]
        note("The conversation starts again.")

    def _retry(self, _: str) -> None:
        messages = self._chat.messages
        if not messages or messages[-1]["role"] != "assistant":
            raise ArgumentError("There is no reply to retry. Write a message first.")
        self._chat.messages = messages[:-1]
        try:
            self._reply(content=None)
        finally:
            if len(self._chat.messages) < len(messages):  # No new reply was begun, so the old one is put back.
                self._chat.messages = messages

    def _set_system_prompt(self, text: str) -> None:
        """Replace the system prompt with `text`, or remove it if `text` is "-". Then show the one that applies."""
        if text:
            if self._system_message() is not None:
                del self._chat.messages[0]
            if text != "-":
                self._chat.messages.insert(0, {"role": "system", "content": text})
        system = self._system_message()
        note("There is no system prompt." if system is None else f"System prompt: {system['content']}")

    def _set_temperature(self, text: str) -> None:
        """Set the temperature if `text` gives one. Then show the one that applies."""
        if text:
            value = float(text) if DECIMAL_NUMBER.fullmatch(text) else text  # The check refuses other text.
            self._options["temperature"] = real_number("The temperature", value, low=0)
        note(f"Temperature: {self._options['temperature']:g}")

    def _save(self, argument: str) -> None:
        self._chat.save(_file_name("/save", argument))
        note(f"Saved {len(self._chat.messages)} messages.")

    def _load(self, argument: str) -> None:
        self._chat.load(_file_name("/load", argument))
        note(f"Loaded {len(self._chat.messages)} messages.")


def _file_name(command: str, argument: str) -> str:
    """Return the file that a command names, without any quotes around it."""
    if not argument:
        raise ArgumentError(f"{command} needs a file, as in {command} chat.json.")
    return argument.strip("'\"")
