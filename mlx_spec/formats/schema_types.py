"""Finds out which values a part of a JSON schema allows. Formats that are not JSON need that to type an argument."""

import json
import operator
from collections.abc import Callable, Iterator
from itertools import permutations, product
from typing import Any, TypeGuard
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
MAX_STEPS = 50_000  # A schema may refer to itself without end, and its unions may multiply.
MAX_LEVELS = 64

# A simple schema has this key if it allows more values than the schema that it stands for. The value says why.
INEXACT = "x-inexact"
OVERLAP = "a oneOf whose branches may overlap"
COMBINING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "nullable", "const")
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"}
    | {"$schema", "$id", "$comment", "$defs", "definitions", INEXACT}
)
LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
NUMBER_TESTS: dict[str, Callable[[float, float], bool]] = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}
LENGTH_TESTS: dict[str, Callable[[float, float], bool]] = {"minLength": operator.ge, "maxLength": operator.le}


class _TooLarge(Exception):
    """A schema takes too many steps to resolve."""


def alternatives(schema: object, root: JsonSchema) -> list[JsonSchema]:
    """Return simple schemas, one of which a value must follow. There are none if no value can.

    Each has an `enum`, or a single `type`, or neither if it allows any type. Unless one has the key `INEXACT`, a value
    that follows it also follows `schema`.

    Args:
        schema: A part of `root`. Its references, unions, intersections and lists of types are resolved.
        root: The schema to which references point.
    """
    try:
        options = _Resolver(root).resolve(schema, MAX_LEVELS)
    except _TooLarge:
        return [{INEXACT: "unions or references that go on for so long"}]
    return [{**option, "type": "object"} if _is_untyped_object(option) else option for option in options]


def _is_untyped_object(schema: JsonSchema) -> bool:
    return "properties" in schema and "type" not in schema


class _Resolver:
    """Turns parts of one schema into simple schemas, in a limited number of steps."""

    def __init__(self, root: JsonSchema) -> None:
        self._root = root
        self._steps = 0

    def _count_step(self, levels: int) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS or levels == 0:
            raise _TooLarge

    def resolve(self, schema: object, levels: int) -> list[JsonSchema]:
        self._count_step(levels)
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        options = _by_type({key: value for key, value in schema.items() if key not in COMBINING_KEYWORDS})
        for factor in self._factors(schema, levels - 1):
            merged = []
            for own, other in product(options, factor):
                self._count_step(levels)
                merged.append(_intersection(own, other))
            options = [option for option in merged if option is not None]
        options = [fitted for option in options if (fitted := _with_fitting_enum(option)) is not None]
        return [*options, {"type": "null"}] if schema.get("nullable") is True else options

    def _factors(self, schema: JsonSchema, levels: int) -> Iterator[list[JsonSchema]]:
        """Yield the alternatives of each keyword that a value must satisfy besides the schema's plain keywords."""
        if "$ref" in schema:
            target = _follow(str(schema["$ref"]), self._root)
            yield [{INEXACT: "a $ref that leads nowhere"}] if target is None else self.resolve(target, levels)
        if "const" in schema:
            yield [{"enum": [schema["const"]]}]
        for part in _listed(schema, "allOf"):
            yield self.resolve(part, levels)
        for keyword in ("anyOf", "oneOf"):
            branches = [self.resolve(part, levels) for part in _listed(schema, keyword)]
            options = [option for branch in branches for option in branch]
            if keyword == "oneOf" and self._may_overlap(branches, schema, levels):
                yield [{**option, INEXACT: OVERLAP} for option in options]
            elif branches:
                yield options

    def _may_overlap(self, branches: list[list[JsonSchema]], parent: JsonSchema, levels: int) -> bool:
        """Return whether a value that is written for one branch of the `oneOf` in `parent` may follow another too."""
        if all("enum" in option for branch in branches for option in branch):  # There may be thousands of these.
            values = [{_key(value) for option in branch for value in option["enum"]} for branch in branches]
            return sum(map(len, values)) > len(set().union(*values))
        shared = self.resolve({key: value for key, value in parent.items() if key != "oneOf"}, levels)
        for first, second in permutations(branches, 2):
            for base, own, other in product(shared, first, second):
                written = _intersection(base, own)
                if written is not None and not self._excludes(written, other, levels):
                    return True
        return False

    def _excludes(self, written: JsonSchema, other: JsonSchema, levels: int) -> bool:
        """Return whether no value that is written for one simple schema follows another."""
        self._count_step(levels)
        both = _intersection(written, other)
        if both is None or _with_fitting_enum(both) is None:
            return True
        if "enum" in written or not (written.get("type") == "object" or _is_untyped_object(written)):
            return False
        own = listed_properties(written)
        is_closed = bool(own) and written.get("additionalProperties", False) is False
        if is_closed and not own.keys() >= set(required_names(other)):
            return True
        for name in required_names(written):
            theirs = self.resolve(listed_properties(other).get(name, other.get("additionalProperties")), levels - 1)
            pairs = product(self.resolve(own[name], levels - 1), theirs)
            if all(self._excludes(mine, their, levels - 1) for mine, their in pairs):
                return True
        return False


def _listed(schema: JsonSchema, keyword: str) -> list[Any]:
    values = schema.get(keyword)
    return values if isinstance(values, list) else []


def _key(value: object) -> str:
    """Return a text that is equal for values that JSON Schema finds equal. 1 equals 1.0, and differs from true."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_float=_whole_if_possible), sort_keys=True)


def _whole_if_possible(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def _intersection(own: JsonSchema, other: JsonSchema) -> JsonSchema | None:
    """Return the simple schema of the values that follow two others, or None if their types rule out any."""
    both = {**other, **own}
    for key in own.keys() & other.keys() - ANNOTATIONS - {"properties", "additionalProperties"}:
        pair = [own[key], other[key]]
        if _key(own[key]) == _key(other[key]):
            continue
        if key == "type":
            if set(pair) != {"integer", "number"}:
                return None
            both[key] = "integer"
        elif key == "enum":
            allowed = set(map(_key, other[key]))
            both[key] = [value for value in own[key] if _key(value) in allowed]
        elif key == "required":
            both[key] = list(dict.fromkeys(required_names(own) + required_names(other)))
        elif key == "pattern":
            both[key] = patterns_of(own) + patterns_of(other)
        elif key == "items" and not any(isinstance(items, list) for items in pair):
            both[key] = {"allOf": pair}
        elif key in LOWER_BOUNDS + UPPER_BOUNDS and all(map(_is_number, pair)):
            both[key] = max(pair) if key in LOWER_BOUNDS else min(pair)
        else:
            both[INEXACT] = f"two different values of {key} for one value"
    if all(side.keys() & {"properties", "additionalProperties"} for side in (own, other)):
        both |= _shared_properties(own, other)
    return None if _has_empty_range(both) else both


def _shared_properties(own: JsonSchema, other: JsonSchema) -> JsonSchema:
    """Return the keywords on properties that hold for an object that follows two simple schemas."""

    def all_of(*parts: object) -> object:
        given = [part for part in parts if part is not None and part is not True]
        return False if False in given else {"allOf": given} if len(given) > 1 else next(iter(given), True)

    listed = [listed_properties({"properties": side.get("properties")}) for side in (own, other)]
    others = [side.get("additionalProperties") for side in (own, other)]
    names = listed[0] | listed[1]
    keywords: JsonSchema = {}
    if "properties" in own or "properties" in other:
        keywords["properties"] = {name: all_of(*map(dict.get, listed, [name] * 2, others)) for name in names}
    if others != [None, None]:
        keywords["additionalProperties"] = all_of(*others)
    return keywords


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _has_empty_range(schema: JsonSchema) -> bool:
    bounds = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
    bounds |= dict.fromkeys(("integer", "number"), ("minimum", "maximum"))
    low, high = map(schema.get, bounds.get(schema.get("type", ""), ("", "")))
    return _is_number(low) and _is_number(high) and low > high


def _with_fitting_enum(schema: JsonSchema) -> JsonSchema | None:
    """Return a simple schema whose `enum` has only the values that the other keywords allow, or None if none do."""
    if "enum" not in schema:
        return schema
    values = [value for value in schema["enum"] if _fits_type_and_bounds(value, schema)]
    fitted = {**schema, "enum": values}
    unchecked = {
        str: ["pattern"],
        int: ["multipleOf"],
        float: ["multipleOf"],
        list: ["items", "minItems", "maxItems"],
        dict: ["properties", "required", "additionalProperties"],
    }
    for keyword in {keyword for value in values for keyword in unchecked.get(type(value), ())} & schema.keys():
        fitted[INEXACT] = f"{keyword} beside an enum"
    return fitted if values else None


def _fits_type_and_bounds(value: object, schema: JsonSchema) -> bool:
    own_types = {TYPE_NAMES.get(type(value), "string")}
    if _is_number(value):
        own_types = {"number", "integer"} if isinstance(value, int) or value.is_integer() else {"number"}
    if "type" in schema and schema["type"] not in own_types:
        return False
    size, tests = (len(value), LENGTH_TESTS) if isinstance(value, str) else (value, NUMBER_TESTS)
    bounds = {keyword: schema[keyword] for keyword in tests if _is_number(schema.get(keyword))}
    return not _is_number(size) or all(tests[keyword](size, bound) for keyword, bound in bounds.items())


def _follow(reference: str, root: JsonSchema) -> object:
    """Return the part of `root` that a reference such as "#/$defs/Pet" points to, or None."""
    target: object = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target if reference.startswith("#") else None


def _by_type(schema: JsonSchema) -> list[JsonSchema]:
    """Return a schema for each type that one without combining keywords lists. A type that is unknown is left out."""
    rest = {key: value for key, value in schema.items() if key != "type" and (key != "enum" or isinstance(value, list))}
    options = []
    for given in _listed(schema, "type") or [schema.get("type")]:
        name = PYTHON_SPELLINGS.get(str(given).lower(), str(given).lower())
        options.append({**rest, "type": name} if given is not None and name in ALL_TYPES else rest)
    return options


def is_constrained(schema: JsonSchema) -> bool:
    """Return whether a simple schema may refuse some value of its type."""
    return not schema.keys() <= {"type", *ANNOTATIONS}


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


def patterns_of(schema: JsonSchema) -> list[str]:
    """Return the patterns of a simple schema. One that stands for an intersection may have several."""
    patterns = schema.get("pattern", [])
    return [str(pattern) for pattern in (patterns if isinstance(patterns, list) else [patterns])]


def is_free_form(schema: JsonSchema) -> bool:
    """Return whether a simple schema of an object lets the writer choose the names of its properties."""
    if listed_properties(schema):
        return False
    return schema.get("additionalProperties", "properties" not in schema) is not False
