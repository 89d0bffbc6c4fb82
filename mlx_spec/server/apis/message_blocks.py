"""The messages, content blocks and tools of Anthropic's API, and what the library takes in their place."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import model_validator

from mlx_spec.formats.history import join_texts
from mlx_spec.formats.reply_format import Message
from mlx_spec.server.apis.base import (
    Effort,
    Items,
    JsonObject,
    NamedSchema,
    Schema,
    content_of,
    function_tool,
    past_call,
)

OMITTED = "omitted:"  # Thinking that a client does not want shown follows this in the signature, and so comes back.
TOOL_CHANGES = ("tool_addition", "tool_removal")


class InputTool(Schema):
    name: str = ""
    description: str | None = None
    input_schema: JsonObject | None = None  # A tool without one would run on Anthropic's servers.
    input_examples: Items[JsonObject] = []
    strict: bool | None = None
    defer_loading: bool = False

    def as_function(self) -> JsonObject:
        examples = [f"An example of its input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        description = join_texts(self.description or "", *examples) or self.description
        return function_tool(self.name, description, self.input_schema, self.strict)


class ChangedTool(Schema):
    name: str = ""
    definition: InputTool | None = None


class BlockSource(Schema):
    type: str = ""
    data: str = ""
    content: "str | Items[ContentBlock]" = ""


class ContentBlock(Schema):
    """A block of any type. Which fields it has depends on that type."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | Items[ContentBlock]" = ""
    is_error: bool = False
    status: str = ""
    tool_name: str = ""
    tool: ChangedTool = ChangedTool()
    source: BlockSource | str = ""  # That of a search result is a string.
    title: str = ""
    context: str = ""

    def as_parts(self) -> list[JsonObject]:
        """Return the block as parts in OpenAI's format."""
        source = self.source
        if self.type == "tool_reference":
            return [{"type": "text", "text": self.tool_name}]
        if self.type == "search_result" and isinstance(source, str):
            return [*_labels(Title=self.title, Source=source), *parts_of(blocks_of(self.content))]
        if self.type == "document" and isinstance(source, BlockSource) and source.type in ("text", "content"):
            return [
                *_labels(Title=self.title, Context=self.context),
                *parts_of(blocks_of(source.data or source.content)),
            ]
        if self.type == "image" and isinstance(source, BlockSource) and source.type == "base64":
            return [{"type": "image_url", "image_url": f"data:;base64,{source.data}"}]
        return [{"type": self.type, "text": self.text}]


def _labels(**values: str) -> list[JsonObject]:
    return [{"type": "text", "text": f"{label}: {value}"} for label, value in values.items() if value]


def parts_of(blocks: Iterable[ContentBlock]) -> list[JsonObject]:
    return [part for block in blocks for part in block.as_parts()]


def blocks_of(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock(type="text", text=content)] if isinstance(content, str) else content


def _content(blocks: list[ContentBlock]) -> str | list[JsonObject]:
    return content_of(parts_of(blocks), "messages")


def _result_content(block: ContentBlock) -> str | list[JsonObject]:
    content = _content(blocks_of(block.content))
    if not block.is_error and block.status != "failed":
        return content
    return f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error:"}, *content]


class OutputConfig(Schema):
    effort: Effort | None = None
    format: NamedSchema | None = None


class InputMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]
    # Only a system message has these.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="before")
    @classmethod
    def _let_a_system_message_have_no_content(cls, given: object) -> object:
        is_empty = isinstance(given, dict) and given.get("role") == "system" and given.get("content") is None
        return {**given, "content": []} if isinstance(given, dict) and is_empty else given

    def for_library(self) -> list[Message]:
        """Return a message for each tool's result, and then one for the other blocks."""
        results = []
        calls = []
        thoughts = []
        texts = []
        for block in blocks_of(self.content):
            if block.type == "tool_result":
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _result_content(block)})
            elif block.type == "tool_use":
                calls.append(past_call(block.id, block.name, block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                is_omitted = block.signature.startswith(OMITTED)
                thoughts.append(block.signature.removeprefix(OMITTED) if is_omitted else block.thinking)
            elif block.type not in TOOL_CHANGES:
                texts.append(block)
        if (results or self.role == "system") and not texts:
            return list(results)
        reasoning = join_texts(*thoughts) or None
        rest = {"role": self.role, "content": _content(texts), "tool_calls": calls, "reasoning_content": reasoning}
        return [*results, rest]


def offered_tools(tools: list[InputTool], messages: list[InputMessage]) -> list[JsonObject]:
    """Return the tools that the client runs itself. A deferred one is left out until a message brings it in."""
    known = {tool.name: tool for tool in tools}
    offered = {tool.name for tool in tools if not tool.defer_loading}
    for block in (block for message in messages for block in blocks_of(message.content)):
        offered |= {inner.tool_name for inner in blocks_of(block.content) if inner.type == "tool_reference"}
        definition = block.tool.definition
        if block.type == "tool_removal":
            offered.discard(block.tool.name)
        elif block.type == "tool_addition" and definition is None:
            offered.add(block.tool.name)
        elif block.type == "tool_addition" and definition is not None:
            known[definition.name] = definition
            offered.add(definition.name)
    return [tool.as_function() for name, tool in known.items() if name in offered and tool.input_schema is not None]
