"""Finds out which values a part of a JSON schema allows. Formats that are not JSON need that to type an argument."""

from typing import Any
from urllib.parse import unquote

from mlx_spec.formats.tools import JsonSchema

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = frozenset(TYPE_NAMES.values())
PYTHON_SPELLINGS = {python_type.__name__: name for python_type, name in TYPE_NAMES.items()}  # People write these too.
MAX_EXPANSIONS = 1000  # A schema may refer to itself without end.


def alternatives(schema: object, root: JsonSchema) -> list[JsonSchema]:
    """Return simple schemas, one of which a value must follow.

    Each has an `enum`, or a single `type`, or neither if it allows any value.

    Args:
        schema: A part of `root`. Its references, unions and lists of types are resolved.
        root: The schema to which references point.
    """
    simple = []
    pending = [schema]
    for _ in range(MAX_EXPANSIONS):
        current = pending.pop()
        current = current if isinstance(current, dict) else {}
        options = _expand(current, root)
        if options is None:
            simple.append(_with_known_type(current))
        else:
            pending.extend(reversed(options))
        if not pending:
            return simple
    return [{}]


def _expand(schema: JsonSchema, root: JsonSchema) -> list[JsonSchema] | None:
    """Resolve one keyword of `schema`, and return the schemas that result. Return None if there is none to resolve."""

    def replacing(keyword: str, options: list[Any]) -> list[JsonSchema]:
        rest = {key: value for key, value in schema.items() if key != keyword}
        return [{**option, **rest} if isinstance(option, dict) else rest for option in options]

    if "$ref" in schema:
        return replacing("$ref", [_follow(str(schema["$ref"]), root)])
    for keyword in ("anyOf", "oneOf", "allOf"):
        options = schema.get(keyword)
        if isinstance(options, list) and options and (keyword != "allOf" or len(options) == 1):
            return replacing(keyword, options)
    if schema.get("nullable") is True:
        return [*replacing("nullable", [{}]), {"type": "null"}]
    if "const" in schema:
        return replacing("const", [{"enum": [schema["const"]]}])
    if isinstance(schema.get("type"), list) and schema["type"]:
        return replacing("type", [{"type": name} for name in schema["type"]])
    return None


def _follow(reference: str, root: JsonSchema) -> object:
    """Return the part of `root` that a reference such as "#/$defs/Pet" points to, or None."""
    target: object = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target if reference.startswith("#") else None


def _with_known_type(schema: JsonSchema) -> JsonSchema:
    simple = dict(schema)
    if not isinstance(simple.get("enum"), list):
        simple.pop("enum", None)
    name = str(simple.pop("type", "object" if "properties" in simple else "")).lower()
    name = PYTHON_SPELLINGS.get(name, name)
    if name in ALL_TYPES:
        simple["type"] = name
    return simple


def allowed_types(options: list[JsonSchema]) -> frozenset[str]:
    """Return the JSON types that a result of `alternatives` allows. "number" implies "integer"."""
    types = set()
    for option in options:
        if "enum" in option:
            types |= {TYPE_NAMES.get(type(value), "string") for value in option["enum"]}
        else:
            types |= {option["type"]} if "type" in option else ALL_TYPES
    if "number" in types:
        types.add("integer")
    return frozenset(types)


def listed_properties(schema: JsonSchema) -> dict[str, object]:
    """Return the schemas of the properties that a simple schema lists, or requires without listing them."""
    properties = schema.get("properties")
    listed = dict(properties) if isinstance(properties, dict) else {}
    for name in required_names(schema):
        listed.setdefault(name, schema.get("additionalProperties"))
    return listed


def required_names(schema: JsonSchema) -> list[str]:
    required = schema.get("required")
    return [str(name) for name in required] if isinstance(required, list) else []


def is_free_form(schema: JsonSchema) -> bool:
    """Return whether a simple schema of an object lets the writer choose the names of its properties."""
    if listed_properties(schema):
        return False
    return schema.get("additionalProperties", "properties" not in schema) is not False


def inlined(schema: object, root: JsonSchema, levels: int = 4) -> JsonSchema:
    """Return `schema` without references, and with `nullable` in place of a union with null.

    The chat templates of some models show nothing of a type that is written in those ways.
    """
    options = alternatives(schema, root)
    others = [option for option in options if option.get("type") != "null"]
    if len(others) != 1 or levels == 0:
        return dict(schema) if isinstance(schema, dict) else {}
    result = others[0]
    if len(options) > 1:
        result["nullable"] = True
    if "items" in result:
        result["items"] = inlined(result["items"], root, levels - 1)
    if "properties" in result:
        properties = listed_properties(result)
        result["properties"] = {name: inlined(part, root, levels - 1) for name, part in properties.items()}
    return result
