"""The format of Qwen3.5 and its successors, which writes each argument as raw text between tags.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

Nothing is escaped, and nothing is quoted. So the text after a closing tag decides whether that tag ends the value, and
the tool's schema decides the value's type.
"""

import ast
import re
import warnings
from contextlib import suppress

from mlx_spec.formats.cursor import Cursor, MalformedCall, Reading, Write
from mlx_spec.formats.json_text import CONSTANTS, dump_json, escape, parse_json
from mlx_spec.formats.lark import GrammarWriter, quoted, raw_string, refuse_json_only_keywords
from mlx_spec.formats.parts import CallWriter
from mlx_spec.formats.reply_format import ReplyFormat, end_call
from mlx_spec.formats.schema_types import (
    TYPE_NAMES,
    allowed_types,
    alternatives,
    is_free_form,
    listed_properties,
    required_names,
)
from mlx_spec.formats.tools import JsonSchema, Tool, ToolSet

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
FUNCTION_START = "<function="
FUNCTION_END = "</function>"
PARAMETER_START = "<parameter="
PARAMETER_END = "</parameter>"
VALUE_END = f"\n{PARAMETER_END}\n"  # as the chat template writes it
LONGEST_CONSTANT = max(map(len, CONSTANTS))
NUMBER = re.compile(r"[+-]?\d+(?P<fraction>\.\d*)?")


class QwenXmlFormat(ReplyFormat):
    call_start = CALL_START
    other_markers = (CALL_END,)

    def read_call(self, cursor: Cursor, call: CallWriter, tools: ToolSet, has_grammar: bool) -> Reading[None]:
        yield from cursor.expect(CALL_START)
        yield from cursor.expect(FUNCTION_START)
        name = yield from _read_name(cursor)
        call.start(name)
        call.write("{")
        yield from _ParameterReader(cursor, tools.parameters_of(name), has_grammar).copy_all(call.write)
        yield from end_call(cursor, CALL_END)
        call.write("}")
        call.finish()

    def call_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        root = tool.parameters
        bodies = [_parameters_grammar(writer, option, root) for option in alternatives(root, root)]
        start = writer.literal(f"\n{FUNCTION_START}{tool.name}>\n")
        end = writer.literal(f"{FUNCTION_END}\n{CALL_END}")
        return f"{start} {writer.either(bodies)} {end}"


def _read_name(cursor: Cursor) -> Reading[str]:
    """Read the rest of an opening tag. Models sometimes leave out its closing bracket."""
    name = yield from cursor.text_until(">", "\n", "<")
    yield from cursor.accept(">")
    return name.strip()


class _ParameterReader:
    """Reads the parameters of one call, and writes them as the members of a JSON object."""

    def __init__(self, cursor: Cursor, root: JsonSchema, has_grammar: bool) -> None:
        self._cursor = cursor
        self._root = root
        self._has_grammar = has_grammar
        self._objects = alternatives(root, root)
        self._given: set[str] = set()

    def copy_all(self, write: Write) -> Reading[None]:
        while (yield from self._cursor.expect(PARAMETER_START, FUNCTION_END)) == PARAMETER_START:
            name = yield from _read_name(self._cursor)
            write((", " if self._given else "") + dump_json(name) + ": ")
            self._given.add(name)
            value = _ValueWriter(self._options_of(name), write)
            yield from self._copy_value(value)
            value.finish()

    def _is_listed(self, name: str) -> bool:
        return any(name in listed_properties(schema) for schema in self._objects)

    def _options_of(self, name: str) -> list[JsonSchema]:
        schemas = [listed_properties(schema)[name] for schema in self._objects if name in listed_properties(schema)]
        schemas = schemas or [schema.get("additionalProperties") for schema in self._objects]
        return alternatives({"anyOf": schemas}, self._root)

    def _copy_value(self, value: "_ValueWriter") -> Reading[None]:
        cursor = self._cursor
        is_inline = (yield from cursor.accept("\n")) is None
        end_tags = (VALUE_END,) if self._has_grammar else (PARAMETER_END, "\n" + PARAMETER_END)
        while (tag := (yield from cursor.stream_until(end_tags, value.write))) is not None:
            cursor.take(len(tag))
            if self._has_grammar:
                return
            mark = cursor.mark()
            is_end = yield from self._ends_value(value.text(), is_inline, starts_line=tag.startswith("\n"))
            cursor.rewind(mark)
            if is_end:
                return
            value.write(tag)
        raise MalformedCall

    def _ends_value(self, value: str, is_inline: bool, starts_line: bool) -> Reading[bool]:
        """Read on from a closing tag, and return whether what follows shows it to be the end of `value`.

        Args:
            value: The value so far.
            is_inline: Whether the value began on the line of its opening tag.
            starts_line: Whether the closing tag is at the start of a line.
        """
        cursor = self._cursor
        space = yield from cursor.skip_space()
        if not is_inline and "\n" not in space:
            return False
        is_in_quoted_call = PARAMETER_START in value and value.count(FUNCTION_START) > value.count(FUNCTION_END)
        try:
            if (yield from cursor.expect(PARAMETER_START, FUNCTION_END)) == PARAMETER_START:
                name = yield from _read_name(cursor)
                is_well_placed = (starts_line or is_inline) and not is_in_quoted_call
                return name not in self._given and (is_well_placed or self._is_listed(name))
            yield from end_call(cursor, CALL_END)
        except MalformedCall:
            return False
        # The call seems to end here. But the value goes on if a later closing tag can only be its own.
        if is_in_quoted_call:
            return not (yield from _finds_unopened_end(cursor))
        return (yield from cursor.look_ahead_for(PARAMETER_END, CALL_START)) != PARAMETER_END


def _finds_unopened_end(cursor: Cursor) -> Reading[bool]:
    """Read on until a parameter is closed that has not been opened, and return whether there is one."""
    open_count = 0
    while open_count >= 0:
        tag = yield from cursor.stream_until((PARAMETER_START, PARAMETER_END), lambda _: None)
        if tag is None:
            return False
        cursor.take(len(tag))
        open_count += 1 if tag == PARAMETER_START else -1
    return True


class _ValueWriter:
    """Writes one value as JSON. It streams the value as soon as that is certain to be a string."""

    def __init__(self, options: list[JsonSchema], write: Write) -> None:
        self._options = options
        self._write = write
        self._pieces: list[str] = []
        self._is_streaming = False
        types = allowed_types(options)
        self._may_stream = "string" in types and types <= {"string", "null", "boolean"}

    def text(self) -> str:
        return "".join(self._pieces)

    def write(self, piece: str) -> None:
        self._pieces.append(piece)
        if self._is_streaming:
            self._write(escape(piece))
        elif self._may_stream and len(self.text()) > LONGEST_CONSTANT:
            self._is_streaming = True
            self._write('"' + escape(self.text()))

    def finish(self) -> None:
        self._write('"' if self._is_streaming else _as_json(self.text(), self._options))


def _as_json(text: str, options: list[JsonSchema]) -> str:
    """Return the JSON text of a value. A text that fits none of the allowed types stays a string."""
    types = allowed_types(options)
    if any(text in option.get("enum", ()) for option in options):
        return dump_json(text)
    with suppress(MalformedCall):
        if "string" not in types:
            return _non_string_as_json(text.strip(), types)
        # The text is taken for another type only if a chat template writes that value in just this way.
        value = parse_json(CONSTANTS.get(text.lower(), text))
        is_other_type = not isinstance(value, str) and TYPE_NAMES[type(value)] in types
        if is_other_type and (isinstance(value, dict | list) or text in (dump_json(value), str(value))):
            return dump_json(value)
    return dump_json(text)


def _non_string_as_json(text: str, types: frozenset[str]) -> str:
    """Return the JSON text of a value that is written in JSON or in Python, or raise `MalformedCall`."""
    number = NUMBER.fullmatch(text)
    if number is not None and "number" not in types and (number["fraction"] or "").strip(".0") == "":
        text = text.partition(".")[0]  # The text "3.0" is the integer 3.
    text = CONSTANTS.get(text.lower(), text)
    with suppress(MalformedCall):
        parse_json(text)
        return text
    if number is None and not text.startswith(("[", "{")):
        raise MalformedCall
    try:
        with warnings.catch_warnings(action="ignore"):  # Python would warn of a stray backslash.
            return dump_json(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise MalformedCall from error


def _parameters_grammar(writer: GrammarWriter, schema: JsonSchema, root: JsonSchema) -> str:
    """Return the expression for the parameters of a call, in the order in which `schema` lists them."""
    refuse_json_only_keywords(schema)
    if is_free_form(schema):
        value = _value_grammar(writer, schema.get("additionalProperties"), root)
        return f'({quoted(PARAMETER_START)} /[^<>\\s]+/ ">\\n" {value})*'
    expressions = ['""']
    for name, part in listed_properties(schema).items():
        tag = quoted(f"{PARAMETER_START}{name}>\n")
        optional = "" if name in required_names(schema) else "?"
        expressions.append(f"({tag} {_value_grammar(writer, part, root)}){optional}")
    return " ".join(expressions)


def _value_grammar(writer: GrammarWriter, schema: object, root: JsonSchema) -> str:
    """Return the expression for a value and its closing tag."""
    end = quoted(VALUE_END)
    expressions = []
    for option in alternatives(schema, root):
        if "enum" in option:
            texts = [value if isinstance(value, str) else dump_json(value) for value in option["enum"]]
            expressions += [quoted(text + VALUE_END) for text in texts]
        elif option.get("type", "string") == "string":
            expressions.append(writer.rule(f"{raw_string(option)} {end}", "[lazy]"))
        elif option["type"] == "null":
            expressions.append(f'("null" | "None") {end}')
        elif option["type"] == "boolean":  # Qwen3.5's chat template has Python's spelling.
            expressions.append(f'("true" | "false" | "True" | "False") {end}')
        else:
            expressions.append(f"{writer.json(option, root)} {end}")
    return writer.either(expressions)
