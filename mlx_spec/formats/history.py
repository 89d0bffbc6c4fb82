"""Rewrites of a conversation that several chat templates need. None changes its arguments."""

from itertools import pairwise

from mlx_spec.formats.json_text import dump_json
from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.tools import function_of

MISSING_TURN = "..."  # This fills a turn that a template demands. Some refuse an empty one.


def join_texts(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    """Return the messages with `text` at the end of the system message. One is added if there is none."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": join_texts(messages[0]["content"], text)}, *messages[1:]]


def as_user_text(messages: list[Message], texts: dict[int, str]) -> list[Message]:
    """Replace the message at each index in `texts` with a user's text.

    It is joined with the user messages next to it, because some chat templates demand that the roles alternate.
    """
    result: list[Message] = []
    for index, message in enumerate(messages):
        if index in texts:
            message = {"role": "user", "content": texts[index]}
        is_next_to_replaced = index in texts or index - 1 in texts
        if is_next_to_replaced and result and result[-1]["role"] == message["role"] == "user":
            result[-1] = {**result[-1], "content": join_texts(result[-1]["content"], message["content"])}
        else:
            result.append(message)
    return result


def result_text(message: Message) -> str:
    """Return what a user would write to report a tool's result."""
    tool = f"The tool {message['name']}" if message.get("name") else "The tool"
    return f"{tool} returned:\n{message['content']}"


def tool_loops_as_text(messages: list[Message]) -> list[Message]:
    """Return the messages with each call as the assistant's JSON, and each result as a user's text."""
    texts = {index: result_text(message) for index, message in enumerate(messages) if message["role"] == "tool"}
    return as_user_text([_calls_as_text(message) for message in messages], texts)


def _calls_as_text(message: Message) -> Message:
    """Return the message with its calls as its content. Other text is left out, since a call must open a reply."""
    if "tool_calls" not in message:
        return message
    lines = []
    for function in map(function_of, message["tool_calls"]):
        lines.append(dump_json({"name": function["name"], "arguments": function["arguments"]}))
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(lines)}


def with_user_first(messages: list[Message]) -> list[Message]:
    """Return the messages with a user's turn before the assistant's, if that would be the first."""
    start = int(messages[0]["role"] == "system")
    if start == len(messages) or messages[start]["role"] != "assistant":
        return messages
    return [*messages[:start], {"role": "user", "content": MISSING_TURN}, *messages[start:]]


def alternating(messages: list[Message]) -> list[Message]:
    """Return the messages with neighbors of one role joined, so that the user begins and the two take turns."""
    first, *others = with_user_first(messages)
    result = [first]
    for message in others:
        last = result[-1]
        if message["role"] != last["role"] or last["role"] == "tool" or "tool_calls" in last:
            result.append(message)
        elif "tool_calls" in message:  # A template may leave out text that stands beside a call.
            result += [{"role": "user", "content": MISSING_TURN}, message]
        else:
            result[-1] = {**message, "content": join_texts(last["content"], message["content"])}
    return result


def with_closed_loops(messages: list[Message]) -> list[Message]:
    """Return the messages with an answer wherever the user speaks straight after a call or its result."""
    result = messages[:1]
    for last, message in pairwise(messages):
        if message["role"] == "user" and (last["role"] == "tool" or "tool_calls" in last):
            result.append({"role": "assistant", "content": MISSING_TURN})
        result.append(message)
    return result


def without_empty_answers(messages: list[Message]) -> list[Message]:
    def is_empty(message: Message) -> bool:
        return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message

    return [{**message, "content": MISSING_TURN} if is_empty(message) else message for message in messages]


def system_in_last_question(messages: list[Message]) -> list[Message]:
    """Move the system text to the start of the user's last message, unless the conversation ends with that one."""
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
    if messages[0]["role"] != "system" or last is None or last == len(messages) - 1:
        return messages
    question = {**messages[last], "content": join_texts(messages[0]["content"], messages[last]["content"])}
    return [*messages[1:last], question, *messages[last + 1 :]]


def one_call_per_message(messages: list[Message]) -> list[Message]:
    """Split each message that has several calls, so that every call is followed by its own result."""
    result = []
    pending = list(reversed(messages))
    while pending:
        message = pending.pop()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            result.append(message)
            continue
        results = []
        while pending and pending[-1]["role"] == "tool":
            results.append(pending.pop())
        call_ids = {call.get("id") for call in calls}
        for call in calls:
            result.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}  # Only the first keeps the text and the reasoning.
            # A result without a known id belongs to the next call in turn.
            own = [item for item in results if item.get("tool_call_id") == call.get("id")]
            own = own or [item for item in results if item.get("tool_call_id") not in call_ids]
            if own:
                result.append(own[0])
                results.remove(own[0])
        result += results
    return result
