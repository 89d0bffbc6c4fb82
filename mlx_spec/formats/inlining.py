"""Writes a tool's schema without references, for the chat templates that show nothing of a type behind one."""

import json
from contextlib import suppress

from mlx_spec.formats.schema_types import INEXACT, alternatives, listed_properties
from mlx_spec.formats.tools import JsonSchema, ToolSchema, function_of

MAX_LEVELS = 4
# A definition is repeated wherever it is used. Fewer levels are inlined if the schema would grow beyond these limits.
MAX_GROWTH = 3
FREE_CHARACTERS = 2000
NESTING_KEYWORDS = ("properties", "items", "$defs", "definitions")


class _TooLong(Exception):
    """The inlined schema has outgrown its limit."""


def with_inlined_schema(tool: ToolSchema) -> ToolSchema:
    """Return a tool in OpenAI's format, whose schema has no references, and `nullable` for a union with null."""
    function = function_of(tool)
    parameters = function.get("parameters") or {}
    for levels in range(MAX_LEVELS, 0, -1):
        with suppress(_TooLong):
            parameters = _Inliner(parameters).inline(parameters, levels, outer=())
            break
    return {"type": "function", "function": {**function, "parameters": parameters}}


class _Inliner:
    def __init__(self, root: JsonSchema) -> None:
        self._root = root
        self._characters_left = FREE_CHARACTERS + MAX_GROWTH * len(json.dumps(root, default=str))

    def inline(self, schema: object, levels: int, outer: tuple[object, ...]) -> JsonSchema:
        """Return a part of the schema, inlined. `outer` has the `properties` or `items` of the parts around it."""
        options = alternatives(schema, self._root) if levels else []
        others = [option for option in options if option.get("type") != "null"]
        if len(others) != 1 or INEXACT in others[0]:
            return self._counted(dict(schema) if isinstance(schema, dict) else {})
        option = others[0] | ({"nullable": True} if len(options) > 1 else {})
        flat = self._counted({key: value for key, value in option.items() if key not in NESTING_KEYWORDS})
        content = option.get("properties", option.get("items"))
        if any(content is other for other in outer):  # The definition contains itself, and is shown only once.
            return {key: value for key, value in flat.items() if key != "required"}
        outer = (*outer, content)
        if "items" in option:
            option["items"] = self.inline(option["items"], levels - 1, outer)
        if "properties" in option:
            properties = listed_properties(option)
            self._counted(dict.fromkeys(properties))
            option["properties"] = {name: self.inline(part, levels - 1, outer) for name, part in properties.items()}
        return option

    def _counted(self, schema: JsonSchema) -> JsonSchema:
        self._characters_left -= len(json.dumps(schema, default=str))
        if self._characters_left < 0:
            raise _TooLong
        return schema
