"""What the bodies and the formatters of all APIs share, and the one kind of request that each body becomes."""

import json
import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar, cast

from mlx_lm.tokenizer_utils import TokenizerWrapper
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from mlx_spec.engine.sampling_options import SAMPLING_OPTIONS
from mlx_spec.errors import ArgumentError
from mlx_spec.formats.messages import content_text, part_text
from mlx_spec.formats.reply_format import Message
from mlx_spec.images.parts import has_low_detail, is_image_part
from mlx_spec.options import ChatOptions
from mlx_spec.prompting.infill import Infill
from mlx_spec.prompting.prompt import PromptInput
from mlx_spec.server.apis.dialects import refuse_unsupported, with_our_spellings
from mlx_spec.server.errors import APIError
from mlx_spec.server.keep_alive import KeepAlive
from mlx_spec.server.reply import ServerReply
from mlx_spec.server.worker import TokenEvent

# The server allows less than the engine in two ways: it keeps to OpenAI's ranges, and it caps counts of tokens.
OPENAI_RANGES = {"presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
MAX_COUNT = 2**31

Item = TypeVar("Item")
# Without `fail_fast`, Pydantic makes an error for every bad item, which takes gigabytes for a small body.
Items = Annotated[list[Item], Field(fail_fast=True)]
JsonObject = dict[str, Any]
MaxTokens = Annotated[int, Field(ge=0)]  # With 0, the prompt is only prefilled, which warms the prefix cache.
StopString = Annotated[str, Field(max_length=1000)]
StopStrings = Annotated[Items[StopString], Field(max_length=16)]
Effort = Annotated[str, Field(pattern="^[a-z]{1,10}$")]


@dataclass(frozen=True)
class InferenceRequest:
    """What a client wants generated. It has either `messages` or `prompts`.

    Attributes:
        options: The keywords of `Chat.send` that the client has set, and its `cache_salt`. The server's defaults apply
            to the others.
        messages: The conversation to continue.
        prompts: The texts or token ids to continue, without the chat template.
        choices: The number of replies to the conversation, or to each prompt.
        top_logprobs: How many of the likeliest tokens to report with each token, or None for no log-probabilities.
        thinks_by_default: Whether the model thinks if neither the client nor a flag decides that. With None, the chat
            template decides.
        truncates: Whether the oldest turns are left out of a conversation that has filled the context.
    """

    options: ChatOptions
    messages: Sequence[Message] = ()
    prompts: Sequence[PromptInput | Infill] = ()
    choices: int = 1
    top_logprobs: int | None = None
    thinks_by_default: bool | None = None
    truncates: bool = False

    @property
    def reply_count(self) -> int:
        return self.choices * max(1, len(self.prompts))


class Schema(BaseModel):
    """A JSON object without infinite numbers and NaN. A field that is null or unknown counts as left out."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: object) -> object:
        if not isinstance(content, dict):
            return content
        return {key: value for key, value in content.items() if value is not None}


class NamedSchema(Schema):
    """The wrapper in which both vendors take a JSON schema. It is enforced whatever a field `strict` says."""

    content: JsonObject = Field(alias="schema")
    description: str | None = None


SchemaClass = TypeVar("SchemaClass", bound=type[Schema])


def with_sampling_fields(schema: SchemaClass) -> SchemaClass:
    """Return a subclass of `schema` that has an optional field for each of `SAMPLING_OPTIONS`."""
    fields: dict[str, Any] = {}  # Pydantic takes a pair of a type and a `Field` for each name.
    for name, option in SAMPLING_OPTIONS.items():
        low, high = OPENAI_RANGES.get(name, (option.declared.low, option.declared.high))
        if option.number_type is int and low >= 0:  # A seed may be negative, so it is no count, and has no cap.
            high = min(high, MAX_COUNT)
        field = Field(None, ge=low if math.isfinite(low) else None, le=high if math.isfinite(high) else None)
        fields[name] = (option.number_type | None, field)
    return cast(SchemaClass, create_model(schema.__name__, __base__=schema, __module__=schema.__module__, **fields))


@with_sampling_fields
class Body(Schema):
    """The body of a request for text. Every API takes all the sampling options."""

    model: str | None = None
    stream: bool = False
    keep_alive: KeepAlive | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _understand_other_servers_fields(cls, content: object) -> object:
        if not isinstance(content, dict):
            return content
        content = with_our_spellings(content, cls.model_fields)
        refuse_unsupported(content, cls.model_fields)
        return content

    @classmethod
    def parse(cls, raw_body: bytes) -> Self:
        """Return the parsed JSON, or raise an `APIError` that describes the first problem with it."""
        try:
            return cls.model_validate_json(raw_body)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)[:8]
            # A union has one for each member. The member that the client meant has got furthest, or has the right type.
            problem = max(problems, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
            steps = [str(step) for step in problem["loc"] if _is_key_or_index(step)]
            if not steps:
                raise APIError(400, f"The body: {problem['msg']}.") from error
            raise APIError(400, f"{'.'.join(steps)}: {problem['msg']}.", param=steps[0]) from error

    def options(self, **others: object) -> ChatOptions:
        """Return the sampling options and the salt that the body sets, and those of `others` that are not None."""
        given = {name: getattr(self, name) for name in (*SAMPLING_OPTIONS, "cache_salt")} | others
        return cast(ChatOptions, {name: value for name, value in given.items() if value is not None})

    def inference(self) -> InferenceRequest:
        """Return what the body asks for, or raise an `APIError`."""
        raise NotImplementedError

    def formatter(self, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> "Formatter":
        raise NotImplementedError


def _is_key_or_index(step: str | int) -> bool:
    """Return whether a step of an error's path is in the client's JSON. Pydantic adds the members of unions."""
    return isinstance(step, int) or (step.isidentifier() and step.islower() and step not in ("str", "int", "bool"))


def text_of(content: object, param: str) -> str:
    """Return the text of a string or of a list of parts, which is in the body's field `param`. It can have no image."""
    text = content_of(content, param)
    if not isinstance(text, str):
        raise APIError(400, "Only a user's message or a tool's result can have more than text.", param=param)
    return text


def content_of(content: object, param: str) -> str | list[JsonObject]:
    """Return the content of a message as the library takes it. It is a string if it has only text.

    A client's part is never passed on as it is, because the library would read a file that it names.
    """
    try:
        if not isinstance(content, list) or all(part_text(part) is not None for part in content):
            return content_text(content)
        return [_own_part(part) for part in content]
    except ArgumentError as error:
        raise APIError(400, str(error), param=param) from error


def _own_part(part: Any) -> JsonObject:
    if (text := part_text(part)) is not None:
        return {"type": "text", "text": text}
    if is_image_part(part):
        url = part.get("image_url") or part.get("image") or part.get("url")
        return {"type": "image_url", "image_url": url, **({"detail": "low"} if has_low_detail(part) else {})}
    return {"type": str(part["type"])}


def function_tool(name: str, description: str | None, parameters: JsonObject | None, strict: bool | None) -> JsonObject:
    """Return a tool as the library takes it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def past_call(call_id: str, name: str, arguments: object) -> JsonObject:
    """Return an entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Formatter:
    """Writes the replies to one request.

    For a request that is not streamed, the handler fills the replies and calls `whole`. The other methods each return
    the next piece of a stream, which may be empty.
    """

    def __init__(self, body: Body, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> None:
        self.body = body
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.replies = replies
        self.id = uuid.uuid4().hex
        self.created = int(time.time())

    def whole(self) -> JsonObject | list[JsonObject]:
        raise NotImplementedError

    def opening(self) -> str:
        return ""

    def update(self, index: int, tokens: Sequence[TokenEvent]) -> str:
        """Add the tokens of one round to the reply at `index`, and return the events for them."""
        raise NotImplementedError

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> str:
        raise NotImplementedError

    def failure(self, error: APIError) -> str:
        """Return the end of a stream that an error has broken off."""
        raise NotImplementedError


def data_event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"


def named_event(content: JsonObject) -> str:
    """Return a server-sent event that is named after the `type` of its content."""
    return f"event: {content['type']}\n{data_event(content)}"
