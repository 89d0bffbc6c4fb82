"""A saved chat: one JSON file with the model, the messages and the tools."""

from pathlib import Path
from typing import Any

from mlx_spec.errors import ArgumentError, MlxSpecError, first_line
from mlx_spec.files import read_json, weights_digest, write_record
from mlx_spec.generation.chat_template import Message, check_messages, tool_schemas
from mlx_spec.model import Model

FORMAT_VERSION = 1
KIND = "mlx-spec chat"


def _read(path: Path) -> dict[str, Any]:
    try:
        content = read_json(path)
    except MlxSpecError as error:
        if isinstance(error.__cause__, OSError):
            raise
        content = {}
    return content if content.get("kind") == KIND else {}


def write_chat(path: Path, model: Model, messages: list[Message], tools: list[Any] | None) -> None:
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or _read(path))):
        raise MlxSpecError(f"{path} exists, and is not a saved chat. Choose another name.")
    content = {"kind": KIND, "model": model.name, "weights": weights_digest([model.folder])}
    try:
        write_record(path, FORMAT_VERSION, {**content, "messages": messages, "tools": tools})
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"The messages cannot be written as JSON: {first_line(error)}. Mend them.") from error


def read_chat(path: Path, model: Model) -> tuple[list[Message], list[Any] | None]:
    content, damaged = _read(path), MlxSpecError(f"{path} is damaged, or is not a saved chat. Choose another file.")
    if not content:
        raise damaged
    if content.get("format_version") != FORMAT_VERSION:
        raise MlxSpecError(f"{path} was saved by a later mlx-spec. Upgrade it.")
    # By name or by weights, so that neither a new revision nor a moved folder locks a chat out.
    if content.get("model") != model.name and content.get("weights") != weights_digest([model.folder]):
        raise MlxSpecError(f"{path} was saved with another model, {content.get('model')}. Load it with that one.")
    try:
        return check_messages(content.get("messages")), tool_schemas(content.get("tools"))
    except ArgumentError:
        raise damaged from None
