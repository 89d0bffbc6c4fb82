"""Turns Python's types and functions into JSON schemas, and a model's JSON back into Python values."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any, cast, get_origin

from pydantic import ConfigDict, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from mlx_spec.errors import ArgumentError, MlxSpecError, first_line
from mlx_spec.formats.patterns import decimal_pattern
from mlx_spec.formats.tools import JsonSchema, ToolSchema

Function = Callable[..., object]

TYPE_ERRORS = (PydanticUserError, PydanticUndefinedAnnotation, NameError, TypeError, ValueError)
# Transformers' convention: an argument's description may end in `(choices: ["tea", "coffee"])`.
CHOICES = re.compile(r"\s*\(choices:\s*(\[.*\])\)\s*$", re.IGNORECASE)


class _ExactSchema(GenerateJsonSchema):
    """Adds what Pydantic demands of some values, but leaves out of their schemas."""

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        digits = schema.get("max_digits")
        places = schema.get("decimal_places")
        if not schema.keys() & {"gt", "ge", "lt", "le", "multiple_of"}:
            return {"type": "string", "pattern": decimal_pattern(digits, places)}
        number = super().decimal_schema(schema)["anyOf"][0]  # Only a number can be held within bounds.
        if places is not None:
            number.setdefault("multipleOf", float(f"1e-{places}"))
            if digits is not None:
                limit = 10 ** (digits - places)
                number["exclusiveMinimum"] = max(number.get("exclusiveMinimum", -limit), -limit)
                number["exclusiveMaximum"] = min(number.get("exclusiveMaximum", limit), limit)
        return number

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        is_naive = schema.get("tz_constraint") == "naive"
        return super().datetime_schema(schema) | ({"format": "date-time-local"} if is_naive else {})

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        schemes = "|".join(schema.get("allowed_schemes") or ()).replace("+", r"\+")
        has_host = schemes and "file" not in schemes
        return super().url_schema(schema) | ({"pattern": f"^({schemes})://[a-zA-Z0-9]"} if has_host else {})

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        result = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            result["propertyNames"] = {"pattern": "^(0|-?[1-9][0-9]*)$"}
        return result


class _ArgumentsSchema(_ExactSchema):
    """Writes the schema of a function's arguments as one object, and without titles that only repeat the names."""

    def arguments_schema(self, schema: Any) -> JsonSchemaValue:
        return self.kw_arguments_schema(schema["arguments_schema"], var_kwargs_schema=None)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {"type": "object"}


def is_python_type(schema: object) -> bool:
    """Return whether `schema` is a class, or an annotation such as `list[Item]`."""
    return isinstance(schema, type) or get_origin(schema) is not None


def type_schema(python_type: Any) -> JsonSchema:
    try:
        if not hasattr(python_type, "model_json_schema"):
            return TypeAdapter(python_type).json_schema(schema_generator=_ExactSchema)
        if "schema_generator" in inspect.signature(python_type.model_json_schema).parameters:
            return python_type.model_json_schema(schema_generator=_ExactSchema)
        return python_type.model_json_schema()
    except TYPE_ERRORS as error:
        raise ArgumentError(f"This type has no JSON schema: {first_line(error)}.") from error


def parse_answer(schema: Any, prefill: str, answer: str) -> Any:
    """Return a reply's JSON as a value of the type `schema`, or as plain JSON values if that is not a type."""
    text = prefill + answer
    try:
        return TypeAdapter(schema).validate_json(text) if is_python_type(schema) else json.loads(text)
    except ValueError as error:
        raise MlxSpecError(f"The answer does not fit the schema: {describe_invalid(error)}. Try again.") from error


def describe_invalid(error: Exception) -> str:
    """Return the first problem that Pydantic has found, or else the error's first line."""
    if not isinstance(error, ValidationError):
        return first_line(error)
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg']}" if place else problem["msg"]


def function_name(function: Function) -> str:
    return getattr(function, "__name__", None) or getattr(function, "func", type(function)).__name__


def function_schema(function: Function) -> ToolSchema:
    """Return a function as a tool in OpenAI's format. A docstring, if there is one, gives the descriptions."""
    from transformers.utils.chat_template_utils import parse_google_format_docstring

    name = function_name(function)
    documented = getattr(function, "func", function)  # The docstring of a `partial` describes that class.
    description, described, _ = parse_google_format_docstring(inspect.getdoc(documented) or "")
    try:
        parameters = _arguments_adapter(function).json_schema(schema_generator=_ArgumentsSchema)
        parameters.pop("additionalProperties", None)
        for argument, schema in parameters["properties"].items():
            schema.pop("title", None)
            if choices := CHOICES.search(described.get(argument, "")):
                schema["enum"] = json.loads(choices[1])
            if argument in described:
                schema["description"] = CHOICES.sub("", described[argument])
    except TYPE_ERRORS as error:
        raise ArgumentError(f"The function {name} cannot be a tool: {first_line(error)}.") from error
    parameters = {"type": "object", **parameters}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def bind_arguments(function: Function, arguments: dict[str, Any]) -> inspect.BoundArguments:
    """Return a call's arguments as the types that `function` declares, or raise Pydantic's `ValidationError`."""
    bound = inspect.signature(function).bind_partial()
    bound.arguments.update(_arguments_adapter(function).validate_python(arguments))
    bound.apply_defaults()
    return bound


def _arguments_adapter(function: Function) -> TypeAdapter[dict[str, Any]]:
    """Return an adapter that checks and converts the arguments of `function`, all by name, and does not call it."""
    parameters = []
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.annotation is parameter.empty:
            raise TypeError(f"its argument {parameter.name} has no type hint")
        parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    def collect(**arguments: object) -> dict[str, object]:
        return arguments

    vars(collect)["__signature__"] = inspect.Signature(parameters)
    collect.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return TypeAdapter(cast(type, collect), config=ConfigDict(arbitrary_types_allowed=True))
