"""A saved chat: one JSON file with the model's name, the messages and the tools. Images are in it as inline data."""

import json
from pathlib import Path
from typing import Any

from mlx_spec.checkpoints.earlier_digests import tail_digest
from mlx_spec.checkpoints.identity import weight_files, weights_identity
from mlx_spec.errors import ArgumentError, MlxSpecError, first_line, reporting_os_errors
from mlx_spec.files import write_json
from mlx_spec.formats.attachments import has_outside_images, with_inline_images
from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.tools import ToolSchema
from mlx_spec.model import Model
from mlx_spec.prompting.chat_template import check_messages, tool_schemas
from mlx_spec.user_input import MAX_FILE_CHARACTERS, read_text

FORMAT_VERSION = 1
KIND = "mlx-spec chat"


def saved_form(model: Model, messages: list[Message], tools: list[ToolSchema] | None) -> dict[str, Any]:
    """Return the content of a saved chat's file."""
    return {
        "format_version": FORMAT_VERSION,
        "kind": KIND,
        "model": model.name,
        "weights": _weights(model),
        "messages": with_inline_images(check_messages(messages)),
        "tools": tools,
    }


@reporting_os_errors()
def write_chat(path: Path, content: dict[str, Any]) -> None:
    """Write what `saved_form` has returned. A new file is for its owner only. No other kind of file is replaced."""
    if path.exists() and not _may_replace(path):
        raise MlxSpecError(f"{path} exists, and is not a saved chat. Choose another name.")
    try:
        write_json(path, content, is_private=not path.exists())  # A file that exists keeps its mode.
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"The messages cannot be written as JSON: {first_line(error)}. Use only JSON values in them."
        ) from error


def read_chat(path: Path, model: Model) -> tuple[list[Message], list[ToolSchema] | None]:
    """Return the messages and the tools of a chat that was saved with `model`."""
    content = read_saved_form(path)
    # Either the name or the weights must match, so that neither a new revision nor a moved folder locks a chat out.
    if content.get("model") != model.name and not _has_weights(model, content.get("weights")):
        raise MlxSpecError(f"{path} was saved with another model, {content.get('model')}. Load it with that one.")
    return content["messages"], content["tools"]


def read_saved_form(path: Path) -> dict[str, Any]:
    """Return the checked content of a saved chat, whichever model it was saved with."""
    damaged = MlxSpecError(f"{path} is damaged, or is not a saved chat. Choose another file.")
    content = _read_if_chat(path)
    if content is None or not isinstance(content.get("format_version"), int) or content["format_version"] < 1:
        raise damaged
    if content["format_version"] > FORMAT_VERSION:
        raise MlxSpecError(f"{path} was saved by a later mlx-spec. Upgrade it.")
    try:
        messages = check_messages(content.get("messages"))
        if has_outside_images(messages):  # A chat that someone else has written must not read this user's files.
            raise damaged
        return {**content, "messages": messages, "tools": tool_schemas(content.get("tools"))}
    except ArgumentError:
        raise damaged from None


def _weights(model: Model) -> str | None:
    """Return the identity of the model's weights. Its files may have been deleted since it was loaded."""
    try:
        return weights_identity(model.folder) if weight_files(model.folder) else None
    except MlxSpecError:
        return None


def _has_weights(model: Model, digest: str | None) -> bool:
    own = _weights(model)
    return own is not None and digest in (own, tail_digest([model.folder]))


def messages_in(path: Path) -> object:
    """Return the messages in the file at `path`, or None if there is no saved chat."""
    content = _read_if_chat(path) if path.is_file() else None
    return None if content is None else content.get("messages")


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    return path.stat().st_size == 0 or _read_if_chat(path) is not None


def _read_if_chat(path: Path) -> dict[str, Any] | None:
    """Return the file's content, or None if it is not a saved chat. A file that cannot be opened raises."""
    try:
        content = json.loads(read_text(path, "the chat", MAX_FILE_CHARACTERS))
    except (MlxSpecError, ValueError, RecursionError) as error:
        if isinstance(error.__cause__, OSError):
            raise
        return None
    return content if isinstance(content, dict) and content.get("kind") == KIND else None
