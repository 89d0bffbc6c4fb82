"""The groups of flags that only `mlx-spec generate` has."""

import sys
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlx_spec.cli.attachments import MessageContent, join_message, read_attachments
from mlx_spec.cli.flags.shared import FilesFlag, ImagesFlag
from mlx_spec.cli.output.terminal import note
from mlx_spec.distributed.environment import is_under_launcher
from mlx_spec.errors import ArgumentError
from mlx_spec.prompting.chat_template import check_text
from mlx_spec.user_input import read_stdin

PIPE_REMINDER_SECONDS = 5

_mlx_lm_flag = partial(Option, rich_help_panel="As in mlx-lm")


@dataclass(frozen=True)
class PromptFlags:
    """The argument and the flags that make up the user's message."""

    message: Annotated[
        str | None, Argument(metavar="PROMPT", help="Answer this message. Text that is piped in is put before it.")
    ] = None
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", help="Answer this message, and leave stdin alone. Give - to take it from stdin."),
    ] = None
    files: FilesFlag = None
    images: ImagesFlag = None

    def content(self) -> MessageContent:
        """Return the checked message: the files, any piped text, and then the prompt."""
        if self.message is not None and self.prompt is not None:
            raise ArgumentError("There are two prompts. Give either the argument or --prompt, in quotes.")
        typed = self.prompt if self.message is None else self.message
        parts = [attachment for _, attachment in read_attachments(self.files, self.images)]
        # mlx.launch never closes the stdin of its ranks, so they do not wait for its end unless they are told to.
        if typed == "-" and is_under_launcher():
            note("Waiting for the end of stdin. mlx.launch never sends one, so use -f FILE with it.", "yellow")
        if typed == "-":
            parts.append(read_stdin())
        elif self.prompt is None and not sys.stdin.isatty() and not is_under_launcher():
            parts.append(_read_piped_text())
        if typed is not None and typed != "-":
            parts.append(check_text(typed))
        content = join_message(parts)
        if not content:
            raise ArgumentError('The prompt is empty. Give it as in `mlx-spec generate "Hello"`, or with --prompt.')
        return check_text(content) if isinstance(content, str) else content


@dataclass(frozen=True)
class MlxLmFlags:
    """The further flags of `mlx_lm.generate`."""

    verbose: Annotated[
        str, _mlx_lm_flag(metavar="True|False", help="With False, print the answer alone, and no statistics.")
    ] = "True"
    prefill_response: Annotated[
        str | None, _mlx_lm_flag(help="Let the reply start with this text, which is not printed.")
    ] = None
    extra_eos_token: Annotated[
        list[str] | None, _mlx_lm_flag(help="Also end the reply at this token or token id. May be repeated.")
    ] = None
    prompt_cache_file: Annotated[
        Path | None, _mlx_lm_flag(help="Continue the text in this file from mlx_lm.cache_prompt, and use its model.")
    ] = None

    def is_verbose(self) -> bool:
        if self.verbose.lower() not in ("true", "t", "false", "f"):
            raise ArgumentError(f"--verbose takes True or False, not {self.verbose!r}.")
        return self.verbose.lower().startswith("t")


def _read_piped_text() -> str:
    """Return the text on stdin. A script may have left it open by chance, so a long wait is explained."""
    reminder = threading.Timer(PIPE_REMINDER_SECONDS, note, ["Waiting for the end of stdin. With -p, it is not read."])
    reminder.start()
    try:
        return read_stdin()
    finally:
        reminder.cancel()
