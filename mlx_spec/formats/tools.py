"""The tools that a request offers, and what it demands of their calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mlx_spec.errors import ArgumentError

ToolSchema = dict[str, Any]  # a JSON object in OpenAI's format
JsonSchema = dict[str, Any]
ToolChoice = str | Mapping[str, Any]


class ToolCall(NamedTuple):
    """A call that the model wants made. Its result goes back in a message whose `tool_call_id` is this `id`."""

    name: str
    arguments: dict[str, Any]
    id: str


class Tool(NamedTuple):
    """A function that the model may call. If it `is_strict`, its arguments must follow the schema `parameters`."""

    name: str
    parameters: JsonSchema
    is_strict: bool


@dataclass(frozen=True)
class ToolSet:
    """The checked tools of one request.

    Attributes:
        schemas: All tools as the caller gave them. The prompt offers these.
        allowed: The tools that the reply may call, by name.
        is_required: Whether the reply must call one.
        allows_parallel: Whether it may make several calls.
    """

    schemas: list[ToolSchema]
    allowed: dict[str, Tool]
    is_required: bool
    allows_parallel: bool

    @property
    def has_strict(self) -> bool:
        return any(tool.is_strict for tool in self.allowed.values())

    def without_strict(self) -> "ToolSet":
        return replace(self, allowed={name: tool for name, tool in self.allowed.items() if not tool.is_strict})

    def parameters_of(self, name: str) -> JsonSchema:
        """Return the schema of a tool's arguments. It is empty if the model has made the name up."""
        return self.allowed[name].parameters if name in self.allowed else {}


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """Return the object that has the name. OpenAI's format nests it, and some chat templates also take it bare."""
    nested = tool_or_call.get("function")
    return nested if isinstance(nested, dict) else tool_or_call


def checked_tools(schemas: Sequence[ToolSchema] | None, choice: ToolChoice | None, parallel: object) -> ToolSet | None:
    """Return the tools for the keywords `tools`, `tool_choice` and `parallel_tool_calls`, or None if none is usable."""
    if choice == "none" or (not schemas and choice in (None, "auto")):
        return None
    if not schemas:
        raise ArgumentError("tool_choice demands a call, but there are no tools. Give tools, or leave it out.")
    tools = {tool.name: tool for tool in map(_read_tool, schemas)}
    if choice in (None, "auto", "required"):
        return ToolSet(list(schemas), tools, is_required=choice == "required", allows_parallel=parallel is not False)

    name = function_of(dict(choice)).get("name") if isinstance(choice, Mapping) else choice
    if not isinstance(name, str) or name not in tools:
        raise ArgumentError(f"tool_choice must be 'auto', 'none', 'required' or one of the tools, not {name!r}.")
    return ToolSet(list(schemas), {name: tools[name]}, is_required=True, allows_parallel=False)


def _read_tool(schema: ToolSchema) -> Tool:
    function = function_of(schema)
    name = function.get("name")
    if not isinstance(name, str) or not name:
        raise ArgumentError('A tool has no name. Give it as {"type": "function", "function": {"name": ...}}.')
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, dict):
        raise ArgumentError(f"The parameters of the tool {name!r} must be a JSON schema, which is a dict.")
    return Tool(name, parameters, is_strict=function.get("strict") is True)
