"""The formats in which a call is one JSON object: Hermes's, which Qwen3 uses, Llama's, and our own plain one."""

from typing import Any

from mlx_spec.formats.cursor import Cursor, MalformedCall, Reading
from mlx_spec.formats.history import one_call_per_message, tool_loops_as_text, with_system_text, with_user_first
from mlx_spec.formats.json_text import dump_json, parse_json, read_object_json, read_string
from mlx_spec.formats.lark import GrammarWriter
from mlx_spec.formats.parts import PendingCall
from mlx_spec.formats.reply_format import (
    TOOL,
    Message,
    ReplyFormat,
    ReplyRules,
    Transition,
    bare_call_transitions,
    end_call,
)
from mlx_spec.formats.tools import Tool, ToolSchema, function_of

ARGUMENT_KEYS = ("arguments", "parameters")
CODE_FENCE = "```"

HERMES_CALLS = r"""
{%- for call in message.tool_calls -%}
    {%- set members = {"name": call.function.name, "arguments": call.function.arguments} -%}
    {{- "<tool_call>\n" }}{{ members | tojson }}{{ "\n</tool_call>" }}{{ "" if loop.last else "\n" -}}
{%- endfor -%}
"""

PLAIN_INSTRUCTIONS = """\
You can use these tools:

{tools}

To use a tool, reply with nothing but a JSON object of this form, and wait for the result:
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
If you need no tool, answer in plain text."""
# Without an example, a small model answers a tool's result with more JSON. With one, it makes fewer first calls. So the
# example is shown only once the conversation has a result.
PLAIN_EXAMPLE: list[Message] = [
    {"role": "user", "content": "This is only an example. How far is Rome from Milan?"},
    {"role": "assistant", "content": '{"name": "distance", "arguments": {"start": "Rome", "end": "Milan"}}'},
    {"role": "tool", "name": "distance", "content": "574 km"},
    {"role": "assistant", "content": "The distance from Rome to Milan is 574 km."},
]


def _read_json_call(cursor: Cursor, call: PendingCall, is_announced: bool) -> Reading[str]:
    """Read an object with a name and arguments, in either order. Start `call`, and return the text of its arguments.

    Unless the call `is_announced` by a marker, the object must name one of the tools, and have arguments. Any other
    object is an answer that happens to be JSON.
    """
    arguments = None
    separator = yield from cursor.expect("{")
    while separator != "}":
        key = yield from read_string(cursor)
        yield from cursor.expect(":")
        yield from cursor.skip_space()
        if key == "name" and not call.name:
            name = yield from read_string(cursor)
            if not is_announced and name not in call.tools.allowed:
                raise MalformedCall
            call.start(name)
        elif key in ("type", "id"):
            yield from read_string(cursor)
        elif key in ARGUMENT_KEYS and arguments is None:
            arguments = yield from _read_arguments(cursor)
        else:
            raise MalformedCall
        separator = yield from cursor.expect(",", "}")
    if not call.name or (arguments is None and not is_announced):
        raise MalformedCall
    return arguments or "{}"


def _read_arguments(cursor: Cursor) -> Reading[str]:
    """Return the JSON text of arguments that are written as an object, as a string that holds one, or as null."""
    if (yield from cursor.accept("null")):
        return "{}"
    if (yield from cursor.peek('"')):
        text = (yield from read_string(cursor)).strip() or "{}"
        if not isinstance(parse_json(text), dict):
            raise MalformedCall
        return text
    return (yield from read_object_json(cursor))


def _members_grammar(writer: GrammarWriter, tool: Tool, key: str) -> str:
    """Return the expression for a call's object, without its opening brace."""
    start = writer.literal(f'"name": {dump_json(tool.name)}, "{key}": ')
    return f'{start} {writer.json(tool.parameters)} "}}"'


class HermesFormat(ReplyFormat):
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as in Qwen2.5 and Qwen3."""

    call_start = "<tool_call>"
    other_markers = ("</tool_call>",)
    calls_template = HERMES_CALLS

    def call_transitions(self, rules: ReplyRules) -> list[Transition]:
        # Under a schema, such an object is the answer.
        bare = bare_call_transitions('{"name"') if rules.schema is None else []
        return [*super().call_transitions(rules), *bare]

    def read_call(self, cursor: Cursor, call: PendingCall) -> Reading[None]:
        if not call.is_bare:
            yield from cursor.expect(self.call_start)
        arguments = yield from _read_json_call(cursor, call, is_announced=not call.is_bare)
        yield from end_call(cursor, "</tool_call>", [self.call_start], call.is_bare)
        call.finish(arguments)

    def call_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        end = writer.literal("\n</tool_call>")
        return f'"\\n{{" {_members_grammar(writer, tool, "arguments")} {end}'


class SmolLM3Format(HermesFormat):
    """Hermes's format, under a chat template that prints each item of `xml_tools` as Python would."""

    def tool_variables(self, tools: list[ToolSchema]) -> dict[str, Any]:
        # Printing a dict escapes the marks with which Transformers keeps a control token as text. A string keeps them.
        return {"xml_tools": [str(tool) for tool in tools]}


class BareJsonFormat(ReplyFormat):
    """A format in which no marker announces a call. A reply calls a tool if it opens with the call's JSON object."""

    call_start = "{"
    arguments_key = "arguments"

    def call_transitions(self, rules: ReplyRules) -> list[Transition]:
        wrappers = [] if rules.has_grammar else [*self.other_markers, CODE_FENCE]
        return [Transition(marker, TOOL, opens_reply=True) for marker in (self.call_start, *wrappers)]

    def read_call(self, cursor: Cursor, call: PendingCall) -> Reading[None]:
        yield from cursor.accept(*self.other_markers)
        fence = yield from cursor.accept(CODE_FENCE, CODE_FENCE + "json")
        arguments = yield from _read_json_call(cursor, call, is_announced=False)
        if fence:
            yield from end_call(cursor, CODE_FENCE)
        call.finish(arguments)
        yield from cursor.accept(";")  # Llama sometimes separates calls with this.

    def call_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        return _members_grammar(writer, tool, self.arguments_key)

    def text_with_calls(self, writer: GrammarWriter, rules: ReplyRules, call: str) -> str:
        return rf"/\s*([^{{\s](?s:.*))?/ | {self.calls(writer, rules, call)}"


class LlamaFormat(BareJsonFormat):
    """`{"name": ..., "parameters": {...}}`, as in Llama 3.1 to 3.3."""

    arguments_key = "parameters"
    other_markers = ("<|python_tag|>",)
    end_tokens = ("<|eom_id|>",)
    allows_parallel_calls = False

    def fit_history(self, messages: list[Message], tools: list[ToolSchema] | None) -> list[Message]:
        # The template writes the tools into the first turn, and takes that for the user's.
        return one_call_per_message(with_user_first(messages) if tools else messages)


class PlainFormat(BareJsonFormat):
    """Our own convention, for a model whose chat template has no tools. It needs only user and assistant messages."""

    def tool_variables(self, tools: list[ToolSchema]) -> dict[str, Any]:
        return {}

    def fit_history(self, messages: list[Message], tools: list[ToolSchema] | None) -> list[Message]:
        roles = [message["role"] for message in messages]
        if "tool" in roles:
            # It goes before the turn of the first result, so that the earlier turns stay in the prefix cache.
            questions = [index for index in range(roles.index("tool")) if roles[index] == "user"]
            start = max(questions, default=1 if roles[0] == "system" else 0)
            messages = [*messages[:start], *PLAIN_EXAMPLE, *messages[start:]]
        messages = tool_loops_as_text(messages)
        if not tools:
            return messages
        lines = []
        for function in map(function_of, tools):
            lines.append(dump_json({key: value for key, value in function.items() if key != "strict"}))
        return with_system_text(messages, PLAIN_INSTRUCTIONS.format(tools="\n".join(lines)))
