"""The format of Gemma 4: `<|tool_call>call:NAME{key:<|"|>text<|"|>,count:3}<tool_call|>`.

The arguments are like JSON, except that keys are bare, and that a string is raw text between two quote tokens.
"""

import json
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from mlx_spec.formats.attachments import images_after_results
from mlx_spec.formats.cursor import Cursor, MalformedCall, Reading
from mlx_spec.formats.inlining import with_inlined_schema
from mlx_spec.formats.json_text import CONSTANTS, JSON_NUMBER, dump_json, parse_json, read_string_json
from mlx_spec.formats.lark import (
    GrammarWriter,
    one_of,
    quoted,
    raw_string,
    refuse_json_only_keywords,
    writable_properties,
)
from mlx_spec.formats.parts import PendingCall
from mlx_spec.formats.reply_format import Message, ReplyFormat, end_call
from mlx_spec.formats.schema_types import (
    ALL_TYPES,
    alternatives,
    is_constrained,
    is_free_form,
    listed_properties,
    required_names,
)
from mlx_spec.formats.tools import JsonSchema, Tool, ToolSchema

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

QUOTE = '<|"|>'
CALL_END = "<tool_call|>"
MAX_NESTING = 64
BARE_KEY = r"/[^:,{}\[\]<\x22\s]+/"
LISTED_KEY = r'[^:<"\s}]([^:<]*[^:<\s])?'
NEXT_STRING = re.compile(rf",\s*[\w.-]+:\s*{re.escape(QUOTE)}")  # a further member, whose value is a string


class GemmaFormat(ReplyFormat):
    call_start = "<|tool_call>"
    other_markers = (QUOTE, CALL_END)
    end_tokens = ("<|tool_response>",)

    def __init__(self, tokenizer: "TokenizerWrapper") -> None:
        super().__init__(tokenizer)
        self._reads_tool_messages = "tool_call_id" in str(tokenizer.chat_template)  # Its first template does not.

    def fit_history(self, messages: list[Message], tools: list[ToolSchema] | None) -> list[Message]:
        fitted: list[Message] = []
        for message in messages if self._reads_tool_messages else images_after_results(messages):
            if "tool_calls" in message and message["content"]:
                # The template would put the text after the results, and would then open no turn for the reply.
                fitted.append({key: value for key, value in message.items() if key != "tool_calls"})
                fitted.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
            elif message["role"] == "tool" and not self._reads_tool_messages and fitted and "tool_calls" in fitted[-1]:
                response = {"name": message.get("name", "unknown"), "response": message["content"]}
                fitted[-1] = {**fitted[-1], "tool_responses": [*fitted[-1].get("tool_responses", ()), response]}
            else:
                fitted.append(message)
        return fitted

    def fit_tool(self, tool: ToolSchema) -> ToolSchema:
        return with_inlined_schema(tool)

    def read_call(self, cursor: Cursor, call: PendingCall) -> Reading[None]:
        yield from cursor.expect(self.call_start)
        yield from cursor.expect("call:")
        call.start((yield from cursor.text_until("{", "\n", "<")).strip())
        if not (yield from cursor.peek("{")):
            raise MalformedCall
        arguments = yield from _read_value(cursor, MAX_NESTING)
        yield from end_call(cursor, CALL_END, next_call=[self.call_start])
        call.finish(arguments)

    def call_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        arguments = _ValueGrammars(writer, tool.parameters).of(tool.parameters)
        return f"{writer.literal(f'call:{tool.name}')} {arguments} {writer.literal(CALL_END)}"


def _read_value(cursor: Cursor, levels: int) -> Reading[str]:
    """Read a value of at most so many `levels`, and return it as JSON text."""
    if levels == 0:
        raise MalformedCall
    yield from cursor.skip_space()
    opening = yield from cursor.accept("{", "[")
    if opening is None:
        return (yield from _read_scalar(cursor, is_key=False))
    closing = "}" if opening == "{" else "]"
    members = []
    yield from cursor.skip_space()
    separator = yield from cursor.accept(closing)
    while separator != closing:
        key = ""
        if opening == "{":
            key = (yield from _read_scalar(cursor, is_key=True)) + ": "
            yield from cursor.expect(":")
        members.append(key + (yield from _read_value(cursor, levels - 1)))
        separator = yield from cursor.expect(",", closing)
    return opening + ", ".join(members) + closing


def _read_scalar(cursor: Cursor, is_key: bool) -> Reading[str]:
    followers = (":",) if is_key else (",", "}", "]")
    yield from cursor.skip_space()
    if (yield from cursor.accept(QUOTE)):
        return dump_json((yield from _read_raw_string(cursor, followers)))
    if (yield from cursor.peek('"')):
        return (yield from read_string_json(cursor))
    text = (yield from cursor.text_until(*followers, QUOTE, CALL_END)).strip()
    return dump_json(text) if is_key else _bare_value_as_json(text)


def _read_raw_string(cursor: Cursor, followers: tuple[str, ...]) -> Reading[str]:
    """Read a string up to the quote token that one of `followers` comes after. Any other quote token is text."""
    text = ""
    while True:
        text += yield from cursor.text_until(QUOTE)
        quote = cursor.take(len(QUOTE)) + (yield from cursor.skip_space())
        if (yield from cursor.peek(*followers)):
            if text.count(QUOTE) % 2 == 1 and NEXT_STRING.search(text):
                raise MalformedCall  # The model has left out the closing quote, and the string has run on.
            return text
        text += quote


def _bare_value_as_json(text: str) -> str:
    literal = CONSTANTS.get(text.lower(), text)
    with suppress(MalformedCall):
        parse_json(literal)
        return literal
    if JSON_NUMBER.fullmatch(text):  # It is too large for a float.
        raise MalformedCall
    return dump_json(text)


class _ValueGrammars:
    """Writes the rules for the parts of one tool's schema. A part gets one rule, even if it contains itself."""

    def __init__(self, writer: GrammarWriter, root: JsonSchema) -> None:
        self._writer = writer
        self._root = root
        self._rules: dict[str, str] = {}  # by the schema's text

    def of(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self._writer.declare()
            options = [self._simple(option) for option in alternatives(schema, self._root)]
            self._writer.define(self._rules[key], one_of(options))
        return self._rules[key]

    def _simple(self, schema: JsonSchema) -> str:
        if "enum" not in schema and (special := self._tuple(schema) or self._patterned_object(schema)):
            return special
        refuse_json_only_keywords(schema)
        writer = self._writer
        if "enum" in schema:
            return writer.either(writer.literal(_written(value)) for value in schema["enum"])
        match schema.get("type"):
            case None:
                keywords = schema if is_constrained(schema) else {}
                by_type = [{**keywords, "type": name} for name in sorted(ALL_TYPES - {"integer"})]
                return writer.either(self.of(typed) for typed in by_type if alternatives(typed, self._root))
            case "string":
                quote = writer.literal(QUOTE)
                return f"{quote} {writer.terminal(raw_string(schema))} {quote}"
            case "array":
                return self._array(schema)
            case "object":
                return self._object(schema)
        return writer.json(schema, self._root)

    def _tuple(self, schema: JsonSchema) -> str | None:
        """Return the expression for an array with a schema for each of its items, or None if it is no such array."""
        keyword = "prefixItems" if "prefixItems" in schema else "items"
        items = schema.get(keyword)
        if schema.get("type") != "array" or not isinstance(items, list):
            return None
        if not schema.get("minItems", 0) <= len(items) <= schema.get("maxItems", len(items)):
            return None
        refuse_json_only_keywords({key: value for key, value in schema.items() if key != keyword})
        return '"[" ' + ' "," '.join(map(self.of, items)) + ' "]"'

    def _patterned_object(self, schema: JsonSchema) -> str | None:
        """Return the expression for an object all of whose keys follow one pattern, or None if it is no such object."""
        patterns = schema.get("patternProperties")
        if schema.get("type") != "object" or not isinstance(patterns, dict) or len(patterns) != 1:
            return None
        if listed_properties(schema) or schema.get("additionalProperties") is not False:
            return None
        refuse_json_only_keywords({key: value for key, value in schema.items() if key != "patternProperties"})
        ((pattern, values),) = patterns.items()
        return self._members(self._writer.terminal(f"{BARE_KEY} & {raw_string({'pattern': pattern})}"), values)

    def _members(self, key: str, values: object) -> str:
        member = f'{key} ":" {self.of(values)}'
        return f'"{{" ({member} ("," {member})*)? "}}"'

    def _array(self, schema: JsonSchema) -> str:
        least = int(schema.get("minItems", 0))
        most = schema.get("maxItems") if alternatives(schema.get("items"), self._root) else 0
        if most is not None and least > most:
            raise ValueError("no array satisfies a part of it")
        if most == 0:
            return '"[" "]"'
        item = self.of(schema.get("items"))
        further = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'"[" ({item} {"" if most == 1 else further}){"" if least else "?"} "]"'

    def _object(self, schema: JsonSchema) -> str:
        """Return the expression for an object. Its keys are in alphabetical order, as in the chat template."""
        if is_free_form(schema):
            return self._members(BARE_KEY, schema.get("additionalProperties"))
        properties = writable_properties(schema, self._root, LISTED_KEY)
        # These two match the members from some key on. The first is for the case that no member has come before.
        members = '""'
        further_members = '""'
        for name in sorted(properties, key=str.lower, reverse=True):
            member = f"{quoted(name + ':')} {self.of(properties[name])}"
            is_required = name in required_names(schema)
            members = self._writer.rule(f"{member} {further_members}" + ("" if is_required else f" | {members}"))
            further_members = self._writer.rule(f'("," {member}){"" if is_required else "?"} {further_members}')
        return f'"{{" {members} "}}"'


def _written(value: object) -> str:
    """Return a JSON value as Gemma writes it."""
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    return dump_json(value)
