"""A saved chat: one JSON file with the model's name, the messages and the tools."""

from pathlib import Path
from typing import Any

from mlx_spec.errors import ArgumentError, MlxSpecError, first_line
from mlx_spec.files import read_json, weights_digest, write_record
from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.tools import ToolSchema
from mlx_spec.generation.chat_template import check_messages, tool_schemas
from mlx_spec.model import Model

FORMAT_VERSION = 1
KIND = "mlx-spec chat"


def write_chat(path: Path, model: Model, messages: list[Message], tools: list[ToolSchema] | None) -> None:
    if path.exists() and not _may_replace(path):
        raise MlxSpecError(f"{path} exists, and is not a saved chat. Choose another name.")
    content = {
        "kind": KIND,
        "model": model.name,
        "weights": weights_digest([model.folder]),
        "messages": messages,
        "tools": tools,
    }
    try:
        write_record(path, FORMAT_VERSION, content)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"The messages cannot be written as JSON: {first_line(error)}. Use only JSON values in them."
        ) from error


def read_chat(path: Path, model: Model) -> tuple[list[Message], list[ToolSchema] | None]:
    """Return the messages and the tools of a chat that was saved with `model`."""
    damaged = MlxSpecError(f"{path} is damaged, or is not a saved chat. Choose another file.")
    content = _read_if_chat(path)
    if content is None:
        raise damaged
    if content.get("format_version") != FORMAT_VERSION:
        raise MlxSpecError(f"{path} was saved by a later mlx-spec. Upgrade it.")
    # Either the name or the weights must match, so that neither a new revision nor a moved folder locks a chat out.
    if content.get("model") != model.name and content.get("weights") != weights_digest([model.folder]):
        raise MlxSpecError(f"{path} was saved with another model, {content.get('model')}. Load it with that one.")
    try:
        return check_messages(content.get("messages")), tool_schemas(content.get("tools"))
    except ArgumentError:
        raise damaged from None


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    return path.stat().st_size == 0 or _read_if_chat(path) is not None


def _read_if_chat(path: Path) -> dict[str, Any] | None:
    """Return the file's content, or None if it is not a saved chat. A file that cannot be opened raises."""
    try:
        content = read_json(path)
    except MlxSpecError as error:
        if isinstance(error.__cause__, OSError):
            raise
        return None
    return content if content.get("kind") == KIND else None
