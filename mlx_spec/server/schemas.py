"""The bodies of requests. A parameter that is not listed here is refused, and none that is listed is ignored."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mlx_spec.server.errors import APIError

Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, le=2**31)]
# These go to `stream_generate` under their own names.
SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *(f"{kind}_{part}" for kind in ("repetition", "presence", "frequency") for part in ("penalty", "context_size")),
)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, content: Any) -> Any:
        return (
            {key: value for key, value in content.items() if value is not None}
            if isinstance(content, dict)
            else content
        )

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            reason = "This parameter is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise APIError(400, f"{place or 'The body'}: {reason}.", place.partition(".")[0] or None) from error


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Completion(Strict):
    """What the two routes share."""

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Literal[1] = 1
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Count | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: (
        Annotated[str, Field(max_length=1000)]
        | Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=16)]
        | None
    ) = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    repetition_penalty: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_context_size: Count | None = None
    presence_context_size: Count | None = None
    frequency_context_size: Count | None = None
    # Labels, which ask for nothing.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None

    def options(self) -> dict[str, Any]:
        return {name: value for name in (*SAME_NAMES, "max_tokens") if (value := getattr(self, name)) is not None}


class TextCompletion(Completion):
    prompt: str | list[int] | Annotated[list[str | list[int]], Field(min_length=1, max_length=1)]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Call(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class ChatMessage(Strict):
    model_config = ConfigDict(extra="ignore")  # clients send back all that their own classes hold

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | str = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[PastCall] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"reasoning"})
        message["role"] = "system" if self.role == "developer" else self.role
        if not isinstance(self.content, str):
            message["content"] = "".join(part.text for part in self.content)
        if self.reasoning:
            message.setdefault("reasoning_content", self.reasoning)
        for function in (call["function"] for call in message.get("tool_calls", ())):
            if isinstance(function["arguments"], str):
                try:
                    function["arguments"] = json.loads(function["arguments"] or "{}")
                except (ValueError, RecursionError) as error:
                    raise APIError(400, "The arguments of a tool call are not valid JSON.", "messages") from error
        return message


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] | None = None  # arguments are not held to the schema


class Tool(Strict):
    type: Literal["function"]
    function: Function


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class ChatCompletion(Completion):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,10}$")] | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}
    store: Literal[False] = False

    def options(self) -> dict[str, Any]:
        options, form = super().options(), self.response_format
        if self.top_logprobs is not None and not self.logprobs:
            raise APIError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise APIError(400, "A json_schema goes with the type json_schema, and with no other.", "response_format")
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if form.type != "text":
            options["json_schema"] = form.json_schema.content if form.json_schema else {"type": "object"}
        if self.tools and self.tool_choice == "auto":
            options["tools"] = [tool.model_dump(exclude_none=True) for tool in self.tools]
        return options
