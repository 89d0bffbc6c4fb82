"""Anthropic's Messages API, at `/v1/messages`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from mlx_lm.tokenizer_utils import TokenizerWrapper
from pydantic import Field, model_validator

from mlx_spec.formats.history import join_texts
from mlx_spec.formats.parts import PartKind
from mlx_spec.formats.reply_format import Message
from mlx_spec.server.apis.base import (
    Body,
    Effort,
    Formatter,
    InferenceRequest,
    Items,
    JsonObject,
    MaxTokens,
    NamedSchema,
    Schema,
    StopStrings,
    content_of,
    function_tool,
    named_event,
    past_call,
    text_of,
)
from mlx_spec.server.errors import APIError
from mlx_spec.server.reply import Block, BlockEvent, ServerReply
from mlx_spec.server.worker import TokenEvent

# Claude Code opens its system prompt with this line. It can differ in each request, which would spoil the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"
SIGNATURE = "unsigned"  # Some clients send thinking back only if it has a signature.
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ContentBlock(Schema):
    """A block of any type. Which fields it has depends on that type."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | Items[ContentBlock]" = ""
    is_error: bool = False
    tool_name: str = ""
    source: JsonObject = {}

    def as_part(self) -> JsonObject:
        """Return the block as a part in OpenAI's format."""
        if self.type == "tool_reference":
            return {"type": "text", "text": self.tool_name}
        if self.type == "document" and self.source.get("type") == "text":
            return {"type": "text", "text": self.source.get("data")}
        if self.type == "image" and self.source.get("type") == "base64":
            return {"type": "image_url", "image_url": f"data:;base64,{self.source.get('data')}"}
        return {"type": self.type, "text": self.text}


def _blocks_of(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock(type="text", text=content)] if isinstance(content, str) else content


def _content(blocks: list[ContentBlock]) -> str | list[JsonObject]:
    return content_of([block.as_part() for block in blocks], "messages")


def _result_content(block: ContentBlock) -> str | list[JsonObject]:
    content = _content(_blocks_of(block.content))
    if not block.is_error:
        return content
    return f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error:"}, *content]


class InputMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    def for_library(self) -> list[Message]:
        """Return a message for each tool's result, and then one for the other blocks."""
        results = []
        calls = []
        thoughts = []
        texts = []
        for block in _blocks_of(self.content):
            if block.type == "tool_result":
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _result_content(block)})
            elif block.type == "tool_use":
                calls.append(past_call(block.id, block.name, block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts.append(block.thinking)
            else:
                texts.append(block)
        if results and not texts:
            return list(results)
        reasoning = join_texts(*thoughts) or None
        rest = {"role": self.role, "content": _content(texts), "tool_calls": calls, "reasoning_content": reasoning}
        return [*results, rest]


class InputTool(Schema):
    name: str = ""
    description: str | None = None
    input_schema: JsonObject | None = None  # A tool without one would run on Anthropic's servers, or is built in.
    strict: bool | None = None
    defer_loading: bool = False


class InputToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingSettings(Schema):
    type: str


class OutputConfig(Schema):
    effort: Effort | None = None
    format: NamedSchema | None = None


class MessagesBody(Body):
    messages: Annotated[Items[InputMessage], Field(min_length=1)]
    system: str | Items[ContentBlock] = ""
    max_tokens: MaxTokens | None = None
    stop_sequences: StopStrings | None = None
    tools: Items[InputTool] = []
    tool_choice: InputToolChoice = InputToolChoice()
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: NamedSchema | None = None  # the older place of `output_config.format`

    @model_validator(mode="before")
    @classmethod
    def _refuse_part_of_a_thread(cls, content: object) -> object:
        """Such a body has only the newest messages. The tool runner of Anthropic's SDK tries that by default."""
        thread = content.get("thread") if isinstance(content, dict) else None
        if isinstance(thread, dict) and thread.get("type") != "create":
            error = APIError(404, "This server stores no threads, so send the whole conversation.", param="thread")
            error.anthropic_fields["details"] = {"error_code": "thread_not_found"}  # The SDK then does that.
            raise error
        return content

    def inference(self) -> InferenceRequest:
        parts = [block.as_part() for block in _blocks_of(self.system) if not block.text.startswith(BILLING_HEADER)]
        system = text_of(parts, "system")
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            messages += message.for_library()
        choice = self.tool_choice
        output_format = self.output_config.format or self.output_format
        thinking = None if self.thinking is None else self.thinking.type
        options = self.options(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=self._offered_tools(),
            tool_choice=TOOL_CHOICES.get(choice.type, {"name": choice.name}),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            json_schema=None if output_format is None else output_format.content,
            reasoning_effort=self.output_config.effort,
            enable_thinking={"enabled": True, "disabled": False}.get(str(thinking)),
        )
        # In this API a model thinks only when it is asked to. "adaptive" leaves that to the server.
        return InferenceRequest(options, messages, thinks_by_default=False if thinking is None else None)

    def _offered_tools(self) -> list[JsonObject]:
        """Return the tools that the client runs itself. A deferred one is left out until a result refers to it."""
        referred = set()
        for message in self.messages:
            for block in _blocks_of(message.content):
                referred |= {inner.tool_name for inner in _blocks_of(block.content) if inner.type == "tool_reference"}
        return [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self.tools
            if tool.input_schema is not None and (not tool.defer_loading or tool.name in referred)
        ]

    def formatter(self, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> Formatter:
        return MessagesFormatter(self, model_name, tokenizer, replies)


class MessagesFormatter(Formatter):
    body: MessagesBody

    def whole(self) -> JsonObject:
        (reply,) = self.replies
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [_content_block(block, is_empty=False) for block in reply.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def opening(self) -> str:
        return named_event({"type": "message_start", "message": self.whole()})

    def update(self, index: int, tokens: Sequence[TokenEvent]) -> str:
        return "".join(map(_block_events, self.replies[index].add(tokens)))

    def keep_alive(self) -> str:
        return named_event({"type": "ping"})

    def closing(self) -> str:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return named_event(delta) + named_event({"type": "message_stop"})

    def failure(self, error: APIError) -> str:
        return named_event(error.anthropic_body())

    def _ending(self) -> JsonObject:
        (reply,) = self.replies
        stop_string = reply.tokens[-1].stop_string if reply.finish_reason == "stop" else None
        reason = "stop_sequence" if stop_string else STOP_REASONS.get(str(reply.finish_reason))
        is_within_limit = reply.generation_tokens and reply.generation_tokens != self.body.max_tokens
        if reason == "max_tokens" and is_within_limit and reply.tokens[-1].has_filled_context:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stop_string}

    def _usage(self) -> JsonObject:
        (reply,) = self.replies
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.generation_tokens,
        }


def _content_block(block: Block, is_empty: bool) -> JsonObject:
    """Return a block, or with `is_empty` the block that starts it in a stream."""
    text = "" if is_empty else block.text
    if block.kind is PartKind.ANSWER:
        return {"type": "text", "text": text}
    if block.kind is PartKind.REASONING:
        return {"type": "thinking", "thinking": text, "signature": "" if is_empty else SIGNATURE}
    arguments = {} if is_empty else block.call.arguments
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _block_events(event: BlockEvent) -> str:
    block = event.block

    def delta_event(kind: str, **fields: str) -> str:
        return named_event({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}})

    if event.step == "start":
        start = _content_block(block, is_empty=True)
        return named_event({"type": "content_block_start", "index": block.index, "content_block": start})
    if event.step == "end":
        signature = delta_event("signature_delta", signature=SIGNATURE) if block.kind is PartKind.REASONING else ""
        return signature + named_event({"type": "content_block_stop", "index": block.index})
    if block.kind is PartKind.ANSWER:
        return delta_event("text_delta", text=event.text)
    if block.kind is PartKind.REASONING:
        return delta_event("thinking_delta", thinking=event.text)
    return delta_event("input_json_delta", partial_json=event.text)
