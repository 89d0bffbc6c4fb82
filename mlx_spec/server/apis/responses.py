"""OpenAI's Responses API, at `/v1/responses`. Nothing is stored, so a body holds the whole conversation."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from mlx_lm.tokenizer_utils import TokenizerWrapper
from pydantic import Field

from mlx_spec.formats.history import join_texts
from mlx_spec.formats.parts import PartKind
from mlx_spec.formats.reply_format import Message
from mlx_spec.server.apis.base import (
    Formatter,
    InferenceRequest,
    Items,
    JsonObject,
    MaxTokens,
    Schema,
    content_of,
    function_tool,
    named_event,
    past_call,
    text_of,
)
from mlx_spec.server.apis.chat_completions import ResponseFormat, apply_tool_choice
from mlx_spec.server.apis.conversation import ConversationBody, Verbosity, with_verbosity
from mlx_spec.server.errors import APIError
from mlx_spec.server.reply import Block, BlockEvent, ServerReply
from mlx_spec.server.worker import TokenEvent

ID_PREFIXES = {PartKind.REASONING: "rs", PartKind.ANSWER: "msg", PartKind.CALL: "fc"}
CUSTOM_ARGUMENT = "input"  # The model knows a custom tool as a function with this one argument.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
}


def _flat_name(namespace: str | None, name: str) -> str:
    """Return the name under which the model knows a tool. No chat template has namespaces."""
    return name if namespace in (None, "functions") else f"{namespace}__{name}"


class ResponsesTool(Schema):
    """A function, a custom tool that takes free text, a namespace of such tools, or a tool that OpenAI would run."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: JsonObject = {}
    tools: "Items[ResponsesTool]" = []

    def as_function(self, flat_name: str) -> JsonObject:
        if self.type == "function":
            return function_tool(flat_name, self.description, self.parameters, self.strict)
        description = self.description or ""
        if "definition" in self.format:
            description = join_texts(description, "The input must follow this grammar:", str(self.format["definition"]))
        return function_tool(flat_name, description, CUSTOM_PARAMETERS, strict=None)


class ReasoningText(Schema):
    text: str = ""


class InputItem(Schema):
    """An item of any type. Which fields it has depends on that type."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Any = None
    status: str = "completed"
    summary: Items[ReasoningText] = []
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = ""
    input: str = ""
    output: Any = ""
    tools: Items[ResponsesTool] = []

    def add_to(self, messages: list[Message]) -> None:
        """Add the item to a conversation. A run of reasoning, text and calls becomes one message of the assistant."""
        match self.type:
            case "message" if self.role == "assistant":
                message = _assistant_message(messages)
                message["content"] = join_texts(message["content"], text_of(self.content, "input"))
                message["prefix"] = self.status in ("in_progress", "incomplete")  # Only then is it continued.
            case "message" if self.role is not None:
                messages.append({"role": self.role, "content": content_of(self.content, "input")})
            case "reasoning":
                message = _assistant_message(messages)
                message["reasoning_content"] = join_texts(message.get("reasoning_content", ""), self._reasoning())
            case "function_call" | "custom_tool_call":
                arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
                call = past_call(self.call_id, _flat_name(self.namespace, self.name), arguments)
                _assistant_message(messages).setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = content_of(self.output, "input")
                messages.append({"role": "tool", "tool_call_id": self.call_id, "content": result})
            case "additional_tools":
                pass  # `ResponsesBody` offers these with the others.
            case "message":
                reason = "A message has no role. This server stores nothing, so send the message whole."
                raise APIError(400, reason, param="input")
            case _:
                reason = f"Items of the type {self.type!r} are not supported. Send messages, reasoning and calls."
                raise APIError(400, reason, param="input")

    def _reasoning(self) -> str:
        if isinstance(self.content, list) and self.content:
            return text_of([{**part, "type": "text"} for part in self.content if isinstance(part, dict)], "input")
        return "\n".join(part.text for part in self.summary)


def _assistant_message(messages: list[Message]) -> Message:
    """Return the last message, after adding one if that is not the assistant's."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


class TextSettings(Schema):
    format: ResponseFormat = ResponseFormat.model_validate({})
    verbosity: Verbosity = "medium"


class PromptCacheOptions(Schema):
    prewarm: bool = False


class ResponsesBody(ConversationBody):
    input: str | Annotated[Items[InputItem], Field(min_length=1)]
    instructions: str = ""
    max_output_tokens: MaxTokens | None = None
    tools: Items[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    metadata: JsonObject = {}
    prompt: Any = None

    def inference(self) -> InferenceRequest:
        if self.prompt is not None:
            raise APIError(400, "This server stores no prompts. Send the text as instructions.", param="prompt")
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self._items():
            item.add_to(messages)
        tools = [tool.as_function(name) for name, (_, tool) in self.client_tools.items()]
        options = self.options(
            **apply_tool_choice(tools, self.tool_choice),
            max_tokens=0 if self.prompt_cache_options.prewarm else self.max_output_tokens,
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=self.text.format.reply_schema("text.format"),
            **self.template_options(),
        )
        messages = with_verbosity(self.with_kept_reasoning(messages), self.text.verbosity)
        return InferenceRequest(options, messages, truncates=self.truncation == "auto")

    def _items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def client_tools(self) -> dict[str, tuple[str | None, ResponsesTool]]:
        """Each tool that the client runs, after its namespace, by the name that the model knows.

        The others that are not refused are left out, such as the web search that Codex offers by default.
        """
        found = {}
        for entry in [*self.tools, *(tool for item in self._items() for tool in item.tools)]:
            namespace = entry.name if entry.type == "namespace" else None
            for index, tool in enumerate([entry] if namespace is None else entry.tools):
                if namespace is not None and entry.description and index == 0:  # Once is enough for the model.
                    description = join_texts(entry.description, tool.description or "")
                    tool = tool.model_copy(update={"description": description})
                if tool.type in ("function", "custom"):
                    found[_flat_name(namespace, tool.name)] = (namespace, tool)
        return found

    def formatter(self, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> Formatter:
        return ResponsesFormatter(self, model_name, tokenizer, replies)


class ResponsesFormatter(Formatter):
    """Each block of the reply is one output item."""

    body: ResponsesBody
    _sequence_number = -1  # that of the last event

    @cached_property
    def _settings(self) -> JsonObject:
        """The fields of the request that a response repeats."""
        body = self.body
        names = {"tool_choice", "parallel_tool_calls", "max_output_tokens", "metadata", "temperature", "top_p"}
        tools = [tool.model_dump(exclude_defaults=True) for tool in body.tools]
        return {**body.model_dump(include=names), "instructions": body.instructions or None, "tools": tools}

    def opening(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def update(self, index: int, tokens: Sequence[TokenEvent]) -> str:
        return "".join(map(self._block_events, self.replies[index].add(tokens)))

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response("in_progress"))  # Codex ignores comments.

    def closing(self) -> str:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: APIError) -> str:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        return self._event("failed", response=self._response("failed", error={"code": code, "message": error.message}))

    def _event(self, name: str, /, **fields: object) -> str:
        self._sequence_number += 1
        return named_event({"type": f"response.{name}", "sequence_number": self._sequence_number, **fields})

    def _response(self, status: str, **fields: object) -> JsonObject:
        names = {"id": f"resp_{self.id}", "object": "response", "created_at": self.created, "model": self.model_name}
        empty: JsonObject = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**names, "status": status, **empty, **fields, **self._settings, "store": False}

    def whole(self) -> JsonObject:
        (reply,) = self.replies
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.generation_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.generation_tokens,
        }
        output = [self._item(block, is_empty=False) for block in reply.blocks]
        if reply.finish_reason != "length":
            return self._response("completed", output=output, usage=usage)
        details = {"reason": "max_output_tokens"}
        return self._response("incomplete", output=output, usage=usage, incomplete_details=details)

    def _tool_of(self, block: Block) -> tuple[str | None, ResponsesTool]:
        made_up = ResponsesTool(type="function", name=block.call.name)
        return self.body.client_tools.get(block.call.name, (None, made_up))

    def _item(self, block: Block, is_empty: bool) -> JsonObject:
        """Return a block's item, or with `is_empty` the item that starts it in a stream."""
        (reply,) = self.replies
        is_cut = block.kind is not PartKind.CALL and reply.finish_reason == "length" and block is reply.blocks[-1]
        status = "incomplete" if is_cut else "completed"
        item: JsonObject = {"id": _item_id(block), "status": "in_progress" if is_empty else status}
        content = [] if is_empty else [_content_part(block, block.text)]
        if block.kind is PartKind.ANSWER:
            return {"type": "message", **item, "role": "assistant", "content": content}
        if block.kind is PartKind.REASONING:
            return {"type": "reasoning", **item, "summary": [], "content": content}
        namespace, tool = self._tool_of(block)
        item |= {"call_id": block.call.id, "name": tool.name}
        if namespace is not None:
            item["namespace"] = namespace
        if tool.type == "custom":
            return {"type": "custom_tool_call", **item, "input": "" if is_empty else _custom_input(block)}
        return {"type": "function_call", **item, "arguments": "" if is_empty else block.text}

    def _block_events(self, event: BlockEvent) -> str:
        block = event.block
        if event.step == "start":
            added = self._event("output_item.added", output_index=block.index, item=self._item(block, is_empty=True))
            return added + self._content_events(event)
        events = self._content_events(event)
        if event.step == "end":
            events += self._event("output_item.done", output_index=block.index, item=self._item(block, is_empty=False))
        return events

    def _content_events(self, event: BlockEvent) -> str:
        block = event.block
        place: JsonObject = {"item_id": _item_id(block), "output_index": block.index}
        if block.kind is PartKind.CALL:
            _, tool = self._tool_of(block)
            if event.step == "start" or tool.type == "custom":  # Its input comes whole, with the finished item.
                return ""
            if event.step == "delta":
                return self._event("function_call_arguments.delta", **place, delta=event.text)
            return self._event("function_call_arguments.done", **place, name=tool.name, arguments=block.text)

        place["content_index"] = 0
        if event.step == "start":
            return self._event("content_part.added", **place, part=_content_part(block, ""))
        kind = _content_part(block, "")["type"]
        logprobs: JsonObject = {"logprobs": []} if block.kind is PartKind.ANSWER else {}
        if event.step == "delta":
            return self._event(f"{kind}.delta", **place, delta=event.text, **logprobs)
        text_done = self._event(f"{kind}.done", **place, text=block.text, **logprobs)
        return text_done + self._event("content_part.done", **place, part=_content_part(block, block.text))


def _custom_input(block: Block) -> str:
    """Return the text for a custom tool. The model may have given its one argument another name, or written several."""
    values = list(block.call.arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else block.text


def _item_id(block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.id}"


def _content_part(block: Block, text: str) -> JsonObject:
    if block.kind is PartKind.REASONING:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
