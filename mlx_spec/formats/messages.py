"""Checks messages as clients write them, and fits them to a chat template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mlx_spec.errors import ArgumentError
from mlx_spec.formats.attachments import IMAGE_MARK, ShowPart, describe_part
from mlx_spec.formats.cursor import MalformedCall
from mlx_spec.formats.history import (
    alternating,
    as_user_text,
    join_texts,
    result_text,
    system_in_last_question,
    with_closed_loops,
    without_empty_answers,
)
from mlx_spec.formats.json_text import parse_json
from mlx_spec.formats.reply_format import Message, ReplyFormat
from mlx_spec.formats.template_profile import TemplateProfile
from mlx_spec.formats.tools import ToolSchema, function_of

TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # the key, by type
ROLES = ("system", "user", "assistant", "tool")
# Other APIs and data sets have these names for them.
OTHER_ROLE_NAMES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("model", "gpt", "ai", "bot"), "assistant"),
    **dict.fromkeys(("function", "ipython"), "tool"),
}
NOT_MESSAGES = 'Messages must be a list of dicts, each with a "role" and a "content" that is text or a list of parts.'


def normalize_messages(messages: object, show_part: ShowPart = describe_part) -> list[Message]:
    """Return copies of the messages in one form, or raise an `ArgumentError` if they are not messages.

    In that form the content is a string, and the role is in lower case and has our name. A list of
    `tool_calls` is never empty, their arguments are dicts, and a tool's result has the tool's `name`.
    `show_part` gives the text for each part that is not text.
    """
    if not isinstance(messages, list | tuple):
        raise ArgumentError(NOT_MESSAGES)
    if not all(isinstance(given, dict) and isinstance(given.get("role"), str) for given in messages):
        raise ArgumentError(NOT_MESSAGES)
    question = _open_question(messages)
    normalized = []
    names_by_call_id = {}
    for index, given in enumerate(messages):
        role = role_name(given["role"])
        if "content" not in given and role != "assistant":
            raise ArgumentError(NOT_MESSAGES)
        message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
        message["content"] = content_text(given.get("content"), show_part, is_just_attached=index == question)
        message["role"] = role
        if given.get("tool_calls"):
            message["tool_calls"] = _normalize_calls(given["tool_calls"])
            names_by_call_id.update({str(call.get("id")): function_of(call)["name"] for call in message["tool_calls"]})
        if message["role"] == "tool" and str(message.get("tool_call_id")) in names_by_call_id:
            message.setdefault("name", names_by_call_id[str(message.get("tool_call_id"))])
        normalized.append(message)
    return normalized


def _open_question(messages: Sequence[Message]) -> int | None:
    """Return the index of the user's last message, unless the assistant has replied to it. A prefill is no reply."""
    for index in reversed(range(len(messages))):
        role = role_name(messages[index]["role"])
        if role == "user":
            return index
        if role == "tool" or (role == "assistant" and index < len(messages) - 1):
            break
    return None


def check_places_of_images(messages: Sequence[Message]) -> None:
    """Refuse normalized messages that have an image where a template would drop it."""
    for message in messages:
        if message.get("images"):  # This is Ollama's place for them.
            raise ArgumentError('A message has the key "images". Give each image as a part of its content instead.')
        if message["role"] not in ("user", "tool") and IMAGE_MARK.search(message["content"]):
            raise ArgumentError(f"A message of the role {message['role'][:40]!r} has an image. Give it as the user's.")


def role_name(given: str) -> str:
    role = given.strip().lower()
    return OTHER_ROLE_NAMES.get(role, role)


def content_text(content: object, show_part: ShowPart = describe_part, is_just_attached: bool = False) -> str:
    """Return the text of a content that is a string, None, or a list of parts.

    Each part starts a new line, except beside an image. `show_part` gives the text for a part that is not text.
    """
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise ArgumentError(NOT_MESSAGES)
    pieces = []
    was_image = True
    for part in content:
        text = part_text(part)
        if text is None:
            text = show_part(part, is_just_attached)
        is_image = IMAGE_MARK.fullmatch(text) is not None
        pieces.append(text if is_image or was_image else f"\n{text}")
        was_image = is_image
    return "".join(pieces)


def part_text(part: object) -> str | None:
    """Return the text of a part of a content, or None if it is another kind of part."""
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise ArgumentError(NOT_MESSAGES)
    kind = str(part.get("type", "text"))
    if kind not in TEXT_PARTS:
        return None
    text = part.get(TEXT_PARTS[kind])
    if not isinstance(text, str):
        raise ArgumentError(NOT_MESSAGES)
    return text


def _normalize_calls(calls: object) -> list[dict[str, Any]]:
    if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
        raise ArgumentError('tool_calls must be a list of dicts, each with a "function" that has a "name".')
    normalized = []
    for call in calls:
        function = function_of(call)
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            with suppress(MalformedCall):
                arguments = parse_json(arguments)
        # Clients send back arguments that were cut off. Refusing those would end the conversation for good.
        function = {**function, "arguments": arguments if isinstance(arguments, dict) else {}}
        normalized.append({"type": "function", **call, "function": function})
    return normalized


def _is_call(call: object) -> bool:
    return isinstance(call, dict) and isinstance(function_of(call).get("name"), str)


def is_prefill(message: Message) -> bool:
    """Return whether the reply continues `message`, if that is the last one. `"prefix": False` marks it as finished."""
    return _is_assistants_text(message) and bool(message["content"].strip()) and message.get("prefix") is not False


def _is_assistants_text(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


class PrefilledThought(NamedTuple):
    """A prefill that begins with the think tag, and has no answer yet.

    Attributes:
        text: The reasoning so far.
        closing: The tag that ends it, with the whitespace after that. It is empty if the reply goes on thinking.
    """

    text: str
    closing: str


def prefilled_thought(messages: list[Message], reply_format: ReplyFormat) -> PrefilledThought | None:
    """Return the thought that the last message holds, if that message is a prefill and holds nothing else."""
    start = reply_format.think_start
    end = reply_format.think_end
    content = messages[-1]["content"].lstrip()
    if start is None or end is None or len(messages) < 2 or not is_prefill(messages[-1]):
        return None
    text, tag, answer = content.removeprefix(start).partition(end)
    if not content.startswith(start) or answer.strip():
        return None
    return PrefilledThought(text, tag + answer)


def fit_messages(
    messages: list[Message], tools: list[ToolSchema] | None, profile: TemplateProfile, reply_format: ReplyFormat
) -> list[Message]:
    """Return normalized messages as the template needs them, so that it neither refuses nor drops any."""
    last = messages[-1]
    if len(messages) > 1 and _is_assistants_text(last) and not last["content"].strip():
        messages = messages[:-1]  # An empty reply has nothing to continue.
    messages = _results_first(_one_leading_system(messages))
    messages = [_split_reasoning(message, reply_format) for message in messages]
    messages = _hidden_as_user_text(profile.tool_loops.fit(messages, tools, reply_format), profile)
    if profile.alternates:
        messages = alternating(messages)
    if profile.tool_loops.needs_answer:
        messages = with_closed_loops(messages)
    if not profile.takes_empty_answer:
        messages = without_empty_answers(messages)
    return messages if profile.keeps_system else system_in_last_question(messages)


def _hidden_as_user_text(messages: list[Message], profile: TemplateProfile) -> list[Message]:
    """Turn each system message and each result that the template would not show into a user's text."""
    has_user = any(message["role"] == "user" for message in messages)
    texts = {}
    open_calls = 0
    for index, message in enumerate(messages):
        if message["role"] == "system":
            is_shown = profile.shows_system if index == 0 else profile.shows_late_system
            if not is_shown or not has_user:
                texts[index] = message["content"]
        open_calls = open_calls - 1 if message["role"] == "tool" else len(message.get("tool_calls", ()))
        if open_calls < 0 and not profile.shows_lone_result:
            texts[index] = result_text(message)
    return as_user_text(messages, texts)


def _one_leading_system(messages: list[Message]) -> list[Message]:
    """Join the system messages at the start. Later ones stay where they are, so the prompt's prefix stays the same."""
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if count < 2:
        return messages
    text = join_texts(*[message["content"] for message in messages[:count]])
    return [{**messages[0], "content": text}, *messages[count:]]


def _results_first(messages: list[Message]) -> list[Message]:
    """Move each system message that stands between a call and its result to after that result."""
    ordered: list[Message] = []
    for message in messages:
        position = len(ordered)
        while message["role"] == "tool" and position > 1 and ordered[position - 1]["role"] == "system":
            position -= 1
        ordered.insert(position, message)
    return ordered


def _split_reasoning(message: Message, reply_format: ReplyFormat) -> Message:
    """Move reasoning that a client has left in an answer to its own field. A template would cut at any think tag."""
    start = reply_format.think_start
    end = reply_format.think_end
    content = message["content"]
    if message["role"] != "assistant" or start is None or end is None or end not in content:
        return message
    reasoning, _, answer = content.partition(end)
    is_reasoning = reasoning.lstrip().startswith(start) or reasoning.endswith("\n")
    if "reasoning_content" in message or not is_reasoning or not (answer.strip() or "tool_calls" in message):
        return {"reasoning_content": "", **message}
    reasoning = reasoning.lstrip().removeprefix(start).strip("\n")
    return {**message, "reasoning_content": reasoning, "content": answer.lstrip("\n")}
