"""Gives each tool call in a conversation an id of the form that the chat template needs."""

import re
from collections.abc import Callable

from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.tools import function_of

# Returns the id to show, given the client's id (or ""), the tool's name and the call's number in the conversation.
IdForm = Callable[[str, str, int], str]


def any_id(given: str, name: str, number: int) -> str:
    return given or nine_characters(given, name, number)


def nine_characters(given: str, name: str, number: int) -> str:
    """Return an id that Mistral's templates accept."""
    return given if re.fullmatch(r"[a-zA-Z0-9]{9}", given) else f"call{number:05}"


def with_tool_name(given: str, name: str, number: int) -> str:
    """Return an id as Kimi writes it. Its templates show the tool's name nowhere else."""
    return given if given.startswith(f"functions.{name}:") else f"functions.{name}:{number}"


def with_call_ids(messages: list[Message], form: IdForm) -> list[Message]:
    """Return the messages with such ids. A result without a known id belongs to the first call that still lacks one."""
    result = []
    number = 0
    calls: list[tuple[object, Message]] = []  # the client's id, and the new call, for each that awaits its result
    for message in messages:
        if message["role"] == "tool":
            given = message.get("tool_call_id")
            if calls:
                _, call = calls.pop(next((index for index, (own, _) in enumerate(calls) if own == given), 0))
                message = {"name": function_of(call)["name"], **message, "tool_call_id": call["id"]}
        elif message["role"] != "system":
            calls = []
            for call in message.get("tool_calls", ()):
                shown = form(str(call.get("id") or ""), function_of(call)["name"], number)
                calls.append((call.get("id"), {**call, "id": shown}))
                number += 1
            if calls:
                message = {**message, "tool_calls": [call for _, call in calls]}
        result.append(message)
    return result
