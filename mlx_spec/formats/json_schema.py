"""Checks a caller's JSON schema, and prepares it for the grammar compiler."""

import json
from collections.abc import Iterator
from typing import Any

from mlx_spec.errors import ArgumentError, first_line
from mlx_spec.formats.python_types import is_python_type, type_schema
from mlx_spec.formats.schema_rewrites import rewrite_for_grammar
from mlx_spec.formats.schema_types import ANNOTATIONS, INEXACT, OVERLAP, alternatives

MAX_SCHEMA_BYTES = 10**6
MAX_SCHEMA_DEPTH = 64

OPEN_KEYWORDS = {"allOf", "patternProperties", "minProperties"}  # Under these, an object may need unlisted keys.
EXTENDING_KEYWORDS = {"anyOf", "oneOf", "$ref"}  # These may add properties of their own.
SCHEMA_MAP_KEYWORDS = {"properties", "$defs", "definitions"}  # Each holds schemas by name.
SCHEMA_KEYWORDS = {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}  # Each holds one, or a list.
ADVICE = "Give a dict, or a type such as a Pydantic model or a dataclass."


def prepared_schema(schema: object) -> dict[str, Any]:
    """Return a new dict to compile, for a schema that is a dict, JSON text or a Python type."""
    content = schema_as_given(schema)
    # Closing the branches of a `oneOf` would hide their overlap from llguidance.
    unions = [part for part in _all_parts(content) if "oneOf" in part]
    if not any(option.get(INEXACT) == OVERLAP for union in unions for option in alternatives(union, content)):
        _forbid_unlisted_properties(content)
    if _is_type(schema):
        for part in _all_parts(content):
            part.pop("uniqueItems", None)  # No grammar can enforce it. It comes from a set, which drops the repeats.
    rewrite_for_grammar(content)
    return content


def _is_type(schema: object) -> bool:
    return is_python_type(schema) or hasattr(schema, "model_json_schema")


def schema_as_given(schema: object) -> dict[str, Any]:
    """Return such a schema as a new dict, or raise an `ArgumentError` if it is none or is too large."""
    if _is_type(schema):
        schema = type_schema(schema)
    too_deep = ArgumentError(f"The JSON schema is over the limit of {MAX_SCHEMA_DEPTH} levels. Flatten it with $defs.")
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False, ensure_ascii=False)
        content = json.loads(text)
        size = len(text.encode())
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"The schema is not JSON ({first_line(error)}). {ADVICE}") from error
    if size > MAX_SCHEMA_BYTES:
        raise ArgumentError("The JSON schema is over the limit of 1 MB. Shorten it.")
    if not isinstance(content, dict):
        raise ArgumentError(f"The JSON schema is a {type(content).__name__}. {ADVICE}")
    if _is_deeper_than(content, MAX_SCHEMA_DEPTH):
        raise too_deep
    return content


def _all_parts(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        for part in _subschemas(schema):
            yield from _all_parts(part)


def _is_deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    if levels == 0:
        return True
    parts = value.values() if isinstance(value, dict) else value
    return any(_is_deeper_than(part, levels - 1) for part in parts)


def _forbid_unlisted_properties(schema: object) -> None:
    """Give an object that lists its properties no others, unless it says so. A model would invent keys forever."""
    if not isinstance(schema, dict):
        return
    if schema.get("patternProperties") and schema.keys() <= {"type", "patternProperties", *ANNOTATIONS}:
        schema["additionalProperties"] = False  # Pydantic writes this for a dict whose keys must have a pattern.
    if schema.keys() & OPEN_KEYWORDS:
        return
    properties = schema.get("properties")
    required = schema.get("required", [])
    if isinstance(properties, dict) and properties and isinstance(required, list):
        if schema.keys() & EXTENDING_KEYWORDS:
            return
        if all(str(name) in properties for name in required):
            schema.setdefault("additionalProperties", False)
    for part in _subschemas(schema):
        _forbid_unlisted_properties(part)


def _subschemas(schema: dict[str, Any]) -> list[object]:
    parts: list[object] = []
    for keyword, value in schema.items():
        if keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            parts.extend(value.values())
        elif keyword in SCHEMA_KEYWORDS:
            parts.extend(value if isinstance(value, list) else [value])
    return parts
