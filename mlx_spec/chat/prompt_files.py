"""Prompt files: JSON Lines with `prompt` or `messages`, a JSON array of the same, or one prompt a line."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import read_text
from mlx_spec.formats.reply_format import Message
from mlx_spec.generation.chat_template import is_message, user_turn

JSON_ARRAY_START = re.compile(r'\s*\[\s*[{"\]]')
JSON_OBJECT_START = re.compile(r'\s*\{\s*"')


class ChatPrompt(NamedTuple):
    """The messages of one prompt, and the category under which a benchmark reports it."""

    messages: list[Message]
    category: str


def read_prompts(path: Path) -> list[ChatPrompt]:
    """Return the prompts in a file, or raise an error that names the line or entry at fault."""
    entries = _entries(read_text(path, "the prompts"), path)
    if not entries:
        raise MlxSpecError(f"{path} holds no prompts. Write one on each line.")
    return [_prompt(entry, path, place) for place, entry in entries]


def _entries(text: str, path: Path) -> list[tuple[str, object]]:
    """Return each prompt as it stands in the file, after a description of its place."""
    if JSON_ARRAY_START.match(text):
        return [(f"entry {number}", entry) for number, entry in enumerate(_parse(text, path), start=1)]
    is_json_lines = path.suffix.lower() in (".json", ".jsonl") or JSON_OBJECT_START.match(text) is not None
    entries = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        line = line.strip()
        if not line:
            continue
        place = f"line {number}"
        entries.append((place, _parse(line, path, place) if is_json_lines else line))
    return entries


def _parse(text: str, path: Path, place: str | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = place or f"line {error.lineno}"
        raise MlxSpecError(f"{path}, {place}: not valid JSON ({error.msg}). Correct or remove it.") from error
    except RecursionError:
        raise MlxSpecError(f"{path}, {place or 'line 1'}: nested too deeply. Correct or remove it.") from None


def _prompt(entry: object, path: Path, place: str) -> ChatPrompt:
    fields: dict[str, Any] = entry if isinstance(entry, dict) else {"prompt": entry}
    messages = user_turn(fields["prompt"]) if "prompt" in fields else fields.get("messages")
    if isinstance(messages, list) and all(map(is_message, messages)):
        while messages and messages[-1]["role"] == "assistant":  # A dataset's own answer is not part of the prompt.
            messages = messages[:-1]
        if messages and messages[-1]["content"].strip():
            return ChatPrompt(messages, str(fields.get("category") or path.stem))
    raise MlxSpecError(f'{path}, {place}: expected a "prompt" with text, or "messages" with roles and contents.')
