"""Harmony, the format of gpt-oss. A reply is a run of messages, each with a header that names its channel.

    <|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

A call is a message whose header names a recipient, before or after the channel:

    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
"""

from mlx_spec.formats.cursor import Cursor, Reading
from mlx_spec.formats.history import join_texts, one_call_per_message
from mlx_spec.formats.inlining import with_inlined_schema
from mlx_spec.formats.json_text import dump_json, read_object_json
from mlx_spec.formats.lark import GrammarWriter
from mlx_spec.formats.parts import PendingCall
from mlx_spec.formats.reply_format import (
    ANSWER,
    REASONING,
    TOOL,
    Message,
    Opening,
    ReplyFormat,
    ReplyRules,
    Transition,
)
from mlx_spec.formats.tools import Tool, ToolSchema

CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"
RECIPIENT = " to=functions."

# These are further states of the parser.
HEADER = "header"
REASONING_HEADER = "reasoning header"


class HarmonyFormat(ReplyFormat):
    call_start = RECIPIENT
    end_tokens = ("<|call|>",)
    allows_parallel_calls = False

    def fit_history(self, messages: list[Message], tools: list[ToolSchema] | None) -> list[Message]:
        return [_with_one_text(message) for message in one_call_per_message(messages)]

    def fit_tool(self, tool: ToolSchema) -> ToolSchema:
        # The template fails without a description, and on the default of an enum or a union that is not a string.
        tool = with_inlined_schema(tool)
        tool["function"].setdefault("description", "")
        properties = tool["function"]["parameters"].get("properties", {})
        for schema in properties.values():
            if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
                schema["default"] = dump_json(schema["default"])
        return tool

    def transitions(self, rules: ReplyRules) -> dict[str, list[Transition]]:
        analysis = Transition(CHANNEL + "analysis", REASONING_HEADER)
        call = Transition(RECIPIENT, TOOL)
        # Under a grammar, a header can follow only the end of a message.
        header_starts = [analysis, Transition(CHANNEL, HEADER), Transition("<|start|>", HEADER)]
        return {
            ANSWER: [
                *[start._replace(opens_reply=rules.has_grammar) for start in header_starts],
                call._replace(opens_reply=True),
                Transition(RECIPIENT.lstrip(), TOOL, opens_reply=True),  # A reply may have lost its first space.
                Transition(NEXT_MESSAGE, HEADER),
                *([] if rules.has_grammar else [Transition("<|end|>", ANSWER)]),
            ],
            HEADER: [analysis, call, Transition(MESSAGE, ANSWER)],
            REASONING_HEADER: [call, Transition(MESSAGE, REASONING)],
            REASONING: [Transition("<|end|>", HEADER)],
        }

    def read_call(self, cursor: Cursor, call: PendingCall) -> Reading[None]:
        yield from cursor.expect(RECIPIENT.lstrip())
        call.start((yield from cursor.text_until(" ", "<|")))
        yield from cursor.text_until(MESSAGE)
        cursor.take(len(MESSAGE))
        call.finish((yield from read_object_json(cursor)))
        yield from cursor.accept("<|call|>")

    def call_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        channel = writer.literal(CHANNEL + "commentary")
        recipient = writer.literal(RECIPIENT + tool.name)
        header = f"({channel} {recipient} | {recipient} {channel}) {_content_type(writer)}"
        return f"{header} {writer.literal(MESSAGE)} {writer.json(tool.parameters)}"

    def reply_grammar(self, writer: GrammarWriter, rules: ReplyRules, call: str | None) -> str:
        next_message = writer.literal(NEXT_MESSAGE)
        text = writer.free_text
        answer = text if rules.schema is None else writer.json(rules.schema)
        if call is not None and rules.schema is None:  # Free text would let the model write a call unconstrained.
            answer = f"{text} ({next_message} {call})?"
        if rules.opening is not Opening.MAY_THINK:  # The prompt has begun the final message, or is no chat at all.
            return f"{next_message} {call}" if rules.must_call else answer

        def header(channel: str) -> str:
            return f"{writer.literal(CHANNEL + channel)} {_content_type(writer)} {writer.literal(MESSAGE)}"

        last_messages = [] if call is None else [call]
        if not rules.must_call:
            last_messages.append(f"{header('final')} {answer}")
        if call is not None and rules.schema is None and not rules.must_call:
            # The model may tell the user what it is about to do.
            last_messages.append(f"{header('commentary')} {text} {next_message} {call}")
        return f"({header('analysis')} {text} {next_message})* {writer.either(last_messages)}"


def _content_type(writer: GrammarWriter) -> str:
    return f'(" json" | " "? {writer.literal("<|constrain|>json")})?'


def _with_one_text(message: Message) -> Message:
    """Join the reasoning and the content beside a call. The template takes only one, and shows either alike."""
    if "tool_calls" not in message or not message.get("reasoning_content"):
        return message
    text = join_texts(message["reasoning_content"], message["content"])
    return {**message, "content": "", "reasoning_content": text, "thinking": text}
