"""Prompt files: JSON Lines with `prompt` or `messages`, a JSON array of the same, or one prompt a line."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from mlx_spec.errors import MlxSpecError
from mlx_spec.generation.chat_template import Message, is_message, user_turn


class ChatPrompt(NamedTuple):
    messages: list[Message]
    category: str


def read_prompts(path: Path) -> list[ChatPrompt]:
    text = _read_text(path)
    lines = [(f"line {number}", line.strip()) for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)]
    lines = [(place, line) for place, line in lines if line]
    entries: list[tuple[str, Any]] = lines
    if re.match(r'\s*\[\s*[{"\]]', text):
        entries = [(f"entry {number}", entry) for number, entry in enumerate(_parse(text, path), 1)]
    elif path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*\{\s*"', text):
        entries = [(place, _parse(line, path, place)) for place, line in lines]
    if not entries:
        raise MlxSpecError(f"{path} holds no prompts. Write one on each line.")
    return [_prompt(entry, path, place) for place, entry in entries]


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise MlxSpecError(f"Cannot read the prompts in {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise MlxSpecError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    return text


def _parse(text: str, path: Path, place: str | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = place or f"line {error.lineno}"
        raise MlxSpecError(f"{path}, {place}: not valid JSON ({error.msg}). Mend or remove it.") from error
    except RecursionError:
        raise MlxSpecError(f"{path}, {place or 'line 1'}: nested too deeply. Mend or remove it.") from None


def _prompt(entry: Any, path: Path, place: str) -> ChatPrompt:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    messages = user_turn(fields["prompt"]) if "prompt" in fields else fields.get("messages")
    if isinstance(messages, list) and all(map(is_message, messages)):
        while messages and messages[-1]["role"] == "assistant":  # a data set's own answer is not wanted
            messages = messages[:-1]
        if messages and messages[-1]["content"].strip():
            return ChatPrompt(messages, str(fields.get("category") or path.stem))
    raise MlxSpecError(f'{path}, {place}: expected a "prompt" with text, or "messages" with roles and contents.')
