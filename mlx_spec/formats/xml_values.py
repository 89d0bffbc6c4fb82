"""The values of Qwen's XML format. They have no quotes, so the tool's schema decides the type of each text."""

import ast
import re
import warnings
from contextlib import suppress

from mlx_spec.formats.cursor import MalformedCall
from mlx_spec.formats.json_text import CONSTANTS, JSON_NUMBER, dump_json, parse_json
from mlx_spec.formats.schema_types import TYPE_NAMES, allowed_types, alternatives, is_constrained, listed_properties
from mlx_spec.formats.tools import JsonSchema

NUMBER = re.compile(r"[+-]?\d+(?P<fraction>\.\d*)?")
# For each type, the texts that `value_as_json` may take for a value of it.
LOOK_ALIKES = {
    "boolean": "true|True|false|False",
    "integer": "-?[0-9]+",
    "number": "-?[0-9][0-9.eE+-]*",
    "array": r"\s*\[(?s:.*)",
    "object": r"\s*\{(?s:.*)",
}


def options_of(name: str, objects: list[JsonSchema], root: JsonSchema) -> list[JsonSchema]:
    """Return the simple schemas for a parameter, given those for the whole arguments."""
    schemas = [listed_properties(schema)[name] for schema in objects if name in listed_properties(schema)]
    return alternatives({"anyOf": schemas or [schema.get("additionalProperties") for schema in objects]}, root)


def _allows_any(options: list[JsonSchema], type_name: str) -> bool:
    return type_name in allowed_types([option for option in options if not is_constrained(option)])


def misread_strings(options: list[JsonSchema]) -> list[str]:
    """Return patterns for the strings that would be taken for a value of another type, which might not be allowed."""
    types = allowed_types(options)
    return [pattern for name, pattern in LOOK_ALIKES.items() if name in types and not _allows_any(options, name)]


def value_as_json(text: str, options: list[JsonSchema], has_grammar: bool) -> str:
    """Return the JSON text of a value. Without a grammar, a text that fits none of the allowed types stays a string."""
    types = allowed_types(options)
    if any(text in option.get("enum", ()) for option in options):
        return dump_json(text)
    # A grammar has allowed the text. If it is a number, it need not be a string that the schema allows.
    must_be_number = has_grammar and "integer" in types and not _allows_any(options, "string")
    if must_be_number and JSON_NUMBER.fullmatch(text):
        value = parse_json(text)
        if "number" in types or isinstance(value, int):
            return text
    with suppress(MalformedCall):
        if "string" not in types:
            return _non_string_as_json(text.strip(), types)
        # The text is taken for another type only if a chat template writes that value in just this way.
        value = parse_json(CONSTANTS.get(text.lower(), text))
        is_other_type = not isinstance(value, str) and TYPE_NAMES[type(value)] in types
        if is_other_type and (isinstance(value, dict | list) or text in (dump_json(value), str(value))):
            return dump_json(value)
    if has_grammar and "string" not in types:
        raise MalformedCall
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
