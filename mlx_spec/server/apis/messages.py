"""Anthropic's Messages API, at `/v1/messages`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from mlx_lm.tokenizer_utils import TokenizerWrapper
from pydantic import Field, model_validator

from mlx_spec.formats.parts import PartKind
from mlx_spec.formats.reply_format import Message
from mlx_spec.server.apis.base import (
    Formatter,
    InferenceRequest,
    Items,
    JsonObject,
    MaxTokens,
    NamedSchema,
    Schema,
    StopStrings,
    named_event,
    text_of,
)
from mlx_spec.server.apis.conversation import ConversationBody, without_old_reasoning
from mlx_spec.server.apis.message_blocks import (
    OMITTED,
    ContentBlock,
    InputMessage,
    InputTool,
    OutputConfig,
    blocks_of,
    offered_tools,
    parts_of,
)
from mlx_spec.server.errors import APIError
from mlx_spec.server.reply import Block, BlockEvent, ServerReply
from mlx_spec.server.worker import TokenEvent

# Claude Code opens its system prompt with this line. It can differ in each request, which would spoil the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"
SIGNATURE = "unsigned"  # Some clients send thinking back only if it has a signature.
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class InputToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class KeptTurns(Schema):
    value: Annotated[int, Field(ge=1)] | None = None


class ClearThinking(Schema):
    """The only edit of the context that is supported."""

    type: Annotated[str, Field(pattern="^clear_thinking_")]
    keep: KeptTurns | Literal["all"] = "all"


class ContextManagement(Schema):
    edits: Annotated[Items[ClearThinking], Field(max_length=8)] = []


class MessagesBody(ConversationBody):
    messages: Annotated[Items[InputMessage], Field(min_length=1)]
    system: str | Items[ContentBlock] = ""
    max_tokens: MaxTokens | None = None
    stop_sequences: StopStrings | None = None
    tools: Items[InputTool] = []
    tool_choice: InputToolChoice = InputToolChoice()
    context_management: ContextManagement = ContextManagement()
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
        choice = self.tool_choice
        output_format = self.output_config.format or self.output_format
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        level = next((config.effort for config in reversed(configs) if config.effort), None)
        options = self.options(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=offered_tools(self.tools, self.messages),
            tool_choice=TOOL_CHOICES.get(choice.type, {"name": choice.name}),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            json_schema=None if output_format is None else output_format.content,
            **self.template_options(level),
        )
        # In this API a model thinks only when it is asked to. "adaptive" leaves that to the server.
        return InferenceRequest(options, self._conversation(), thinks_by_default=None if self.thinking.type else False)

    def _conversation(self) -> list[Message]:
        blocks = (block for block in blocks_of(self.system) if not block.text.startswith(BILLING_HEADER))
        system = text_of(parts_of(blocks), "system")
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        last_user = max((index for index, message in enumerate(self.messages) if message.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or index >= last_user:
                messages += message.for_library()
        for edit in self.context_management.edits:
            if edit.keep != "all" and edit.keep.value is not None and messages:
                # A turn that the user has only just begun does not count.
                messages = without_old_reasoning(messages, edit.keep.value + (messages[-1]["role"] == "user"))
        return messages

    def formatter(self, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> Formatter:
        return MessagesFormatter(self, model_name, tokenizer, replies)


class MessagesFormatter(Formatter):
    body: MessagesBody

    @property
    def _omits_thinking(self) -> bool:
        return self.body.thinking.display == "omitted"

    def whole(self) -> JsonObject:
        (reply,) = self.replies
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [_content_block(block, self._omits_thinking, is_empty=False) for block in reply.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def opening(self) -> str:
        return named_event({"type": "message_start", "message": self.whole()})

    def update(self, index: int, tokens: Sequence[TokenEvent]) -> str:
        return "".join(_block_events(event, self._omits_thinking) for event in self.replies[index].add(tokens))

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


def _signature(block: Block, omits_thinking: bool) -> str:
    return OMITTED + block.text if omits_thinking else SIGNATURE


def _content_block(block: Block, omits_thinking: bool, is_empty: bool) -> JsonObject:
    """Return a block, or with `is_empty` the block that starts it in a stream."""
    text = "" if is_empty else block.text
    if block.kind is PartKind.ANSWER:
        return {"type": "text", "text": text}
    if block.kind is PartKind.REASONING:
        signature = "" if is_empty else _signature(block, omits_thinking)
        return {"type": "thinking", "thinking": "" if omits_thinking else text, "signature": signature}
    arguments = {} if is_empty else block.call.arguments
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _block_events(event: BlockEvent, omits_thinking: bool) -> str:
    block = event.block

    def delta_event(kind: str, **fields: str) -> str:
        return named_event({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}})

    if event.step == "start":
        start = _content_block(block, omits_thinking, is_empty=True)
        return named_event({"type": "content_block_start", "index": block.index, "content_block": start})
    if event.step == "end":
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if block.kind is PartKind.REASONING:
            return delta_event("signature_delta", signature=_signature(block, omits_thinking)) + stop
        return stop
    if block.kind is PartKind.ANSWER:
        return delta_event("text_delta", text=event.text)
    if block.kind is PartKind.REASONING:
        return "" if omits_thinking else delta_event("thinking_delta", thinking=event.text)
    return delta_event("input_json_delta", partial_json=event.text)
