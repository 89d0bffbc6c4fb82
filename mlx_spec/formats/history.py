"""Rewrites of a conversation and its tools that several chat templates need. None changes its arguments."""

from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.schema_types import inlined
from mlx_spec.formats.tools import ToolSchema, function_of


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


def results_as_user_text(messages: list[Message]) -> list[Message]:
    texts = {index: result_text(message) for index, message in enumerate(messages) if message["role"] == "tool"}
    return as_user_text(messages, texts)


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


def with_inlined_schema(tool: ToolSchema) -> ToolSchema:
    """Return a tool in OpenAI's format, whose schema has no references and no unions with null."""
    function = function_of(tool)
    parameters = function.get("parameters") or {}
    return {"type": "function", "function": {**function, "parameters": inlined(parameters, parameters)}}
