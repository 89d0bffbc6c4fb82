"""OpenAI's Chat Completions API, at `/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from mlx_lm.tokenizer_utils import TokenizerWrapper
from pydantic import Field

from mlx_spec.formats.parts import PartKind
from mlx_spec.formats.reply_format import Message
from mlx_spec.formats.tools import function_of
from mlx_spec.server.apis.base import (
    Formatter,
    InferenceRequest,
    Items,
    JsonObject,
    MaxTokens,
    NamedSchema,
    Schema,
    content_of,
    function_tool,
    past_call,
)
from mlx_spec.server.apis.completions import CompletionBody, CompletionFormatter, TopLogprobsCount
from mlx_spec.server.apis.conversation import ConversationBody, Verbosity, with_verbosity
from mlx_spec.server.apis.dialects import unsupported
from mlx_spec.server.errors import APIError
from mlx_spec.server.reply import BlockEvent, ServerReply
from mlx_spec.server.worker import TokenEvent


class CalledFunction(Schema):
    name: str
    arguments: Any = ""  # a JSON object, or the text of one


class PastToolCall(Schema):
    id: str = ""
    function: CalledFunction


class ChatMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = ""
    refusal: str = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Items[PastToolCall] = []
    reasoning: str | None = None
    reasoning_content: str | None = None
    images: Any = None  # This is Ollama's. The library refuses it by name.

    def for_library(self) -> Message:
        return {
            "role": self.role,
            "content": content_of(self.content or self.refusal, "messages"),
            "images": self.images,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [past_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            "reasoning_content": self.reasoning_content or self.reasoning,
        }


class FunctionDefinition(Schema):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class ToolDefinition(Schema):
    type: Literal["function"]
    function: FunctionDefinition


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    content: JsonObject | None = Field(None, alias="schema")  # The Responses API and llama.cpp have no wrapper.
    description: str | None = None

    def reply_schema(self, param: str) -> JsonObject | None:
        """Return the JSON schema that the reply must follow, or None if it is free text."""
        named = self.json_schema or self
        schema = named.content
        if schema is not None and named.description:  # The model is shown the schema.
            schema = {"description": named.description, **schema}
        if self.type == "json_object":
            return {"type": "object"} if schema is None else schema
        if (self.type == "json_schema") != (schema is not None):
            message = f"Give a schema if the type of {param} is json_schema, and leave it out otherwise."
            raise APIError(400, message, param=param)
        return schema


def apply_tool_choice(tools: list[JsonObject], choice: str | JsonObject) -> JsonObject:
    """Return the library's keywords `tools` and `tool_choice`. OpenAI's choice may list the tools that are allowed."""
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        settings = choice.get("allowed_tools", choice)
        allowed = settings.get("tools") if isinstance(settings, dict) else None
        if not isinstance(allowed, list):
            raise APIError(400, "tool_choice must list the allowed tools.", param="tool_choice")
        names = [function_of(tool).get("name") for tool in allowed if isinstance(tool, dict)]
        tools = [tool for tool in tools if tool["function"]["name"] in names]
        choice = settings.get("mode", "auto")
    return {"tools": tools, "tool_choice": choice}


class ChatCompletionBody(CompletionBody, ConversationBody):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_completion_tokens: MaxTokens | None = None
    verbosity: Verbosity = "medium"
    logprobs: bool = False
    top_logprobs: TopLogprobsCount = 0
    tools: Items[ToolDefinition] = []
    tool_choice: Literal["auto", "none", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat = ResponseFormat.model_validate({})
    include_reasoning: bool = True  # This is vLLM's and OpenRouter's.
    # With vLLM's fields, a client can ask for a new turn after the assistant's message.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def inference(self) -> InferenceRequest:
        if self.top_logprobs > 0 and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise unsupported("add_generation_prompt")
        options = self.completion_options(
            **apply_tool_choice([function_tool(**dict(tool.function)) for tool in self.tools], self.tool_choice),
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=self.response_format.reply_schema("response_format"),
            **self.template_options(),
        )
        messages = [message.for_library() for message in self.messages]
        if self.continue_final_message is False or (self.add_generation_prompt and not self.continue_final_message):
            messages[-1]["prefix"] = False
        top_logprobs = self.top_logprobs if self.logprobs else None
        messages = with_verbosity(self.with_kept_reasoning(messages), self.verbosity)
        return InferenceRequest(options, messages, choices=self.n, top_logprobs=top_logprobs)

    def formatter(self, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> Formatter:
        for reply in replies:
            reply.hides_reasoning = self.reasoning.exclude or not self.include_reasoning
        return ChatCompletionFormatter(self, model_name, tokenizer, replies)


class ChatCompletionFormatter(CompletionFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, reply: ServerReply) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": reply.text_of(PartKind.ANSWER)}
        if reply.blocks_of(PartKind.REASONING):
            message |= _reasoning_fields(reply.text_of(PartKind.REASONING))
        calls = [past_call(block.call.id, block.call.name, block.text) for block in reply.blocks_of(PartKind.CALL)]
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(reply.tokens)}

    def streamed_choices(self, reply: ServerReply, tokens: Sequence[TokenEvent]) -> list[JsonObject]:
        """A chunk holds only one of reasoning, content and a call, because some clients read no more than one."""
        is_first = not reply.tokens
        deltas = [delta for event in reply.add(tokens) if (delta := _delta(reply, event))] or [{"content": ""}]
        if is_first:
            deltas[0] = {"role": "assistant", **deltas[0]}
        choices: list[JsonObject] = [{"delta": delta, "logprobs": None} for delta in deltas]
        choices[-1]["logprobs"] = self._logprobs(tokens)
        return choices

    def _logprobs(self, tokens: Sequence[TokenEvent]) -> JsonObject | None:
        if not tokens[0].logprobs:
            return None
        entries = self.logprob_entries(tokens)
        return {"content": [{**sampled, "top_logprobs": likeliest} for _, (sampled, *likeliest) in entries]}


def _reasoning_fields(text: str) -> JsonObject:
    return {"reasoning": text, "reasoning_content": text}  # Some clients know one of these names, and some the other.


def _delta(reply: ServerReply, event: BlockEvent) -> JsonObject | None:
    block = event.block
    if block.kind is PartKind.CALL and event.step != "end":
        index = sum(earlier.kind is PartKind.CALL for earlier in reply.blocks[: block.index])
        is_start = event.step == "start"
        entry = past_call(block.call.id, block.call.name, "") if is_start else {"function": {"arguments": event.text}}
        return {"content": None, "tool_calls": [{"index": index, **entry}]}
    if event.step != "delta":
        return None
    if block.kind is PartKind.ANSWER:
        return {"content": event.text}
    return {"content": "", **_reasoning_fields(event.text)}
