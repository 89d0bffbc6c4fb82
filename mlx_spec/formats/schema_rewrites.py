"""Says with the keywords that llguidance knows what a schema says with others, and names a part that it cannot.

A rewrite never loosens a constraint. A keyword that cannot be rewritten stays, and is refused.
"""

import json
import re
from collections.abc import Iterator

from mlx_spec.files import repr_digest
from mlx_spec.formats.lark import JSON_ONLY_KEYWORDS
from mlx_spec.formats.patterns import LOOKAROUND, OTHER_FORMATS, STANDARD_FORMATS, without_lookaheads
from mlx_spec.formats.schema_types import ANNOTATIONS, INEXACT, alternatives, listed_properties, patterns_of
from mlx_spec.formats.tools import JsonSchema

NAMED_PARTS = ("properties", "$defs", "definitions")
OTHER_PARTS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
MAX_LISTED_NAMES = 20_000  # A large enum may name the keys of many objects.
LONGEST_REPEATED = 100  # A schema with more characters than this is referred to, and not repeated for each key.


def rewrite_for_grammar(root: JsonSchema) -> None:
    """Change `root` in place."""
    parts = [part for _, part in _parts(root)]
    names_left = MAX_LISTED_NAMES
    for part in reversed(parts):
        if "propertyNames" in part and names_left > 0:
            _rewrite_property_names(part, root)
            names_left -= len(listed_properties(part))
    for part in parts:
        _rewrite_string(part)
        if part.get("uniqueItems") is False or part.get("maxItems") in (0, 1):
            part.pop("uniqueItems", None)
        if part.get("not") in ({}, True):  # Zod writes this for a value that must be missing.
            del part["not"]
            part["allOf"] = [False]


def locate_refusal(root: JsonSchema, reason: str) -> str:
    """Return `reason`, for which a grammar was refused, with the property that it concerns if that can be found."""
    for path, part in _parts(root):
        place = f"in {'.'.join(path)!r}, " if path else ""
        of_names = part.get("patternProperties")
        patterns = [*patterns_of(part), *(of_names if isinstance(of_names, dict) else ())]
        if "regex" in reason and any(map(LOOKAROUND.search, patterns)):
            return f"{place}the pattern has a lookaround, a word boundary or a backreference that no grammar supports"
        if any(re.search(rf'(support |"){re.escape(key)}("|$)', reason) for key in JSON_ONLY_KEYWORDS & part.keys()):
            return place + reason
    return reason


def _parts(schema: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], JsonSchema]]:
    """Yield each schema within `schema`, with the names of the definitions and properties that lead to it."""
    if not isinstance(schema, dict):
        return
    yield path, schema
    for keyword, value in schema.items():
        if keyword in (*NAMED_PARTS, "patternProperties") and isinstance(value, dict):
            for name, part in value.items():
                yield from _parts(part, (*path, name) if keyword in NAMED_PARTS else path)
        elif keyword in OTHER_PARTS:
            for part in value if isinstance(value, list) else [value]:
                yield from _parts(part, path)


def _rewrite_string(schema: JsonSchema) -> None:
    name = str(schema.get("format"))
    if name not in STANDARD_FORMATS:
        schema.pop("format", None)  # JSON Schema makes it a mere annotation.
        if name in OTHER_FORMATS:
            schema.setdefault("pattern", f"^({OTHER_FORMATS[name]})$")
    if isinstance(schema.get("pattern"), str) and isinstance(schema.get("allOf", []), list):
        *others, schema["pattern"] = without_lookaheads(schema["pattern"])
        if others:
            schema["allOf"] = [*schema.get("allOf", []), *({"pattern": other} for other in others)]


def _rewrite_property_names(schema: JsonSchema, root: JsonSchema) -> None:
    """Replace `propertyNames` by a list of properties, or by a pattern for them."""
    options = alternatives(schema["propertyNames"], root)
    values = schema.get("additionalProperties", True)
    if all("enum" in option and INEXACT not in option for option in options) and "patternProperties" not in schema:
        listed = listed_properties({"properties": schema.get("properties")})
        # Pydantic lists the numbers of an IntEnum, and means their text.
        names = [str(name) for option in options for name in option["enum"] if type(name) in (str, int)]
        if len(json.dumps(values)) > LONGEST_REPEATED and isinstance(definitions := root.setdefault("$defs", {}), dict):
            label = f"values-{repr_digest(values)}"
            definitions[label] = values
            values = {"$ref": f"#/$defs/{label}"}
        schema["properties"] = {name: listed.get(name, values) for name in names}
        schema["additionalProperties"] = False
    elif len(options) != 1 or (pattern := _name_pattern(options[0])) is None:
        return
    elif pattern:
        if schema.keys() & {"properties", "patternProperties"}:
            return
        schema["patternProperties"] = {pattern: values}
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _name_pattern(names: JsonSchema) -> str | None:
    """Return the one pattern that a simple schema of names amounts to, or None. It is empty if any name will do."""
    keywords = names.keys() - ANNOTATIONS - {"type", "format"}
    format_pattern = (STANDARD_FORMATS | OTHER_FORMATS).get(str(names.get("format")))
    if names.get("type", "string") != "string" or INEXACT in names:
        return None
    if keywords == {"pattern"} and isinstance(names["pattern"], str):
        return names["pattern"]
    if not keywords:
        return "" if format_pattern is None else f"^({format_pattern})$"
    if keywords <= {"minLength", "maxLength"} and format_pattern is None:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None
