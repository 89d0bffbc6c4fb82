"""The JSON bodies that the two completion routes accept.

A parameter that is not declared here or in `SAMPLING_OPTIONS` is refused, so that none is ignored silently.
"""

import json
import math
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from mlx_spec.chat.turns import ChatOptions
from mlx_spec.engine.sampling_options import SAMPLING_OPTIONS, SamplingOption
from mlx_spec.generation.chat_template import Message
from mlx_spec.generation.prompts import Prompt
from mlx_spec.server.errors import APIError

# The server allows less than the engine in two ways: it keeps to OpenAI's ranges, and it caps counts of tokens.
OPENAI_RANGES = {"presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
MAX_COUNT = 2**31

MaxTokens = Annotated[int, Field(ge=1)]
TopLogprobsCount = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(max_length=1000)]
StopStrings = Annotated[list[StopString], Field(max_length=16)]
LogitBias = Annotated[float, Field(ge=-100, le=100)]


class StrictSchema(BaseModel):
    """A JSON object that may have no unknown field and no infinite number or NaN. A null field counts as left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: object) -> object:
        if not isinstance(content, dict):
            return content
        return {key: value for key, value in content.items() if value is not None}

    @classmethod
    def parse(cls, raw_body: bytes) -> Self:
        """Return the parsed JSON, or raise an `APIError` that describes the first problem with it."""
        try:
            return cls.model_validate_json(raw_body)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = "This parameter is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
            path = ".".join(str(part) for part in problem["loc"])
            if not path:
                raise APIError(400, f"The body: {reason}.") from error
            top_level_field = path.partition(".")[0]
            raise APIError(400, f"{path}: {reason}.", param=top_level_field or None) from error


Schema = TypeVar("Schema", bound=StrictSchema)


def with_sampling_fields(schema: type[Schema]) -> type[Schema]:
    """Return a subclass of `schema` that has an optional field for each of `SAMPLING_OPTIONS`."""
    fields: dict[str, Any] = {}  # Pydantic takes a pair of a type and a `Field` for each name.
    for name, option in SAMPLING_OPTIONS.items():
        low, high = _accepted_range(option)
        field = Field(default=None, ge=_bound_or_none(low), le=_bound_or_none(high))
        fields[name] = (option.number_type | None, field)
    return create_model(schema.__name__, __base__=schema, __module__=schema.__module__, **fields)


def _accepted_range(option: SamplingOption) -> tuple[float, float]:
    """Return the least and the greatest value that a body's field for `option` accepts."""
    low = option.declared.low
    high = option.declared.high
    if option.name in OPENAI_RANGES:
        openai_low, openai_high = OPENAI_RANGES[option.name]
        low = max(low, openai_low)
        high = min(high, openai_high)
    is_count = option.number_type is int and low >= 0  # A seed may be negative, so it is no count, and has no cap.
    if is_count:
        high = min(high, MAX_COUNT)
    return low, high


def _bound_or_none(bound: float) -> float | None:
    return bound if math.isfinite(bound) else None


class StreamOptions(StrictSchema):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


@with_sampling_fields
class CompletionBody(StrictSchema):
    """The fields that the two routes share."""

    model: str | None = None
    max_tokens: MaxTokens | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Literal[1] = 1
    stop: StopString | StopStrings | None = None
    logit_bias: dict[int, LogitBias] | None = None
    # These only label a request. They are accepted, and have no effect.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None

    def options(self) -> ChatOptions:
        """Return the generation keywords that the body sets. Those that it leaves out are absent."""
        keywords = {*SAMPLING_OPTIONS, "max_tokens", "stop", "logit_bias"}
        return cast(ChatOptions, {name: value for name, value in self if name in keywords and value is not None})

    def top_logprobs_count(self) -> int | None:
        """Return how many of the likeliest tokens to report with each token, or None for no log-probabilities."""
        raise NotImplementedError

    def wants_single_tool_call(self) -> bool:
        """Return whether the reply must end at its first tool call."""
        return False


class TextCompletionBody(CompletionBody):
    """The body of `/v1/completions`. Its prompt is text or token ids, or a batch of exactly one such prompt."""

    prompt: str | list[int] | Annotated[list[str | list[int]], Field(min_length=1, max_length=1)]
    logprobs: TopLogprobsCount | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def single_prompt(self) -> Prompt:
        """Return the prompt, taken out of its batch if it is in one."""
        match self.prompt:
            case [str() | list() as only_prompt]:
                return only_prompt
        return cast(Prompt, self.prompt)

    def top_logprobs_count(self) -> int | None:
        return self.logprobs


class TextPart(BaseModel):
    """One part of a message whose content is a list."""

    type: Literal["text"]
    text: str


class CalledFunction(BaseModel):
    """The function of a tool call. Its arguments are a JSON object, or the text of one."""

    name: str
    arguments: str | dict[str, Any] = ""


class PastToolCall(BaseModel):
    """A tool call that the assistant made earlier in the conversation."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(StrictSchema):
    """One message. Unknown fields are ignored here, because clients send back all that their own classes hold."""

    model_config = ConfigDict(extra="ignore")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | str = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[PastToolCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> Message:
        """Return the message in the form that chat templates expect."""
        message = self.model_dump(exclude_none=True, exclude={"reasoning"})
        if self.role == "developer":
            message["role"] = "system"
        if not isinstance(self.content, str):
            message["content"] = "".join(part.text for part in self.content)
        if self.reasoning:
            message.setdefault("reasoning_content", self.reasoning)
        for call in message.get("tool_calls", ()):
            function = call["function"]
            if isinstance(function["arguments"], str):
                function["arguments"] = _parse_arguments(function["arguments"])
        return message


def _parse_arguments(text: str) -> object:
    if not text:
        return {}
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        message = "The arguments of a tool call are not valid JSON. Send them as the text of a JSON object."
        raise APIError(400, message, param="messages") from error


class FunctionDefinition(StrictSchema):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] | None = None  # True is refused, because no grammar constrains a call's arguments.


class ToolDefinition(StrictSchema):
    type: Literal["function"]
    function: FunctionDefinition


class NamedSchema(StrictSchema):
    """The JSON schema that a reply must follow, with OpenAI's labels for it."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is enforced whatever this says.
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(StrictSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def reply_schema(self) -> dict[str, Any] | None:
        """Return the JSON schema that the reply must follow, or None if it is free text."""
        needs_schema = self.type == "json_schema"
        has_schema = self.json_schema is not None
        if needs_schema != has_schema:
            message = "Give a json_schema if the type of response_format is json_schema, and leave it out otherwise."
            raise APIError(400, message, param="response_format")
        if self.json_schema is not None:
            return self.json_schema.content
        if self.type == "json_object":
            return {"type": "object"}
        return None


class ChatCompletionBody(CompletionBody):
    """The body of `/v1/chat/completions`."""

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobsCount | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,10}$")] | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}
    store: Literal[False] = False

    def options(self) -> ChatOptions:
        """Return the generation keywords that the body sets, or raise an `APIError` if its fields conflict."""
        if self.top_logprobs is not None and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        options = super().options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        reply_schema = self.response_format.reply_schema()
        if reply_schema is not None:
            options["json_schema"] = reply_schema
        if self.tools and self.tool_choice == "auto":
            options["tools"] = [tool.model_dump(exclude_none=True) for tool in self.tools]
        return options

    def top_logprobs_count(self) -> int | None:
        if not self.logprobs:
            return None
        return 0 if self.top_logprobs is None else self.top_logprobs

    def wants_single_tool_call(self) -> bool:
        return not self.parallel_tool_calls
