"""From a request's body to a reply of the one model that is served."""

import inspect
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from mlx_spec.chat.thinking import SWITCHES, is_thinking, requested_thinking
from mlx_spec.chat.turns import chat_request
from mlx_spec.errors import ContextLengthError, MlxSpecError
from mlx_spec.generation.request import Request
from mlx_spec.model import Model
from mlx_spec.server.errors import APIError
from mlx_spec.server.schemas import ChatCompletion, TextCompletion
from mlx_spec.server.worker import Worker
from mlx_spec.zoo.cards import RecommendedSampling

ANY_MODEL = "default_model"  # mlx-lm's name for the one that is loaded
LONGEST_TOKEN = 64  # bytes of a body for each token of context, beyond which it is not even tokenised
# Not variables of the template but arguments of its renderer, one of which is the template itself.
RESERVED = frozenset(
    {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "tokenizer"}
)


@dataclass(frozen=True)
class Service:
    model: Model
    tokenizer: Any
    worker: Worker
    sampling: RecommendedSampling  # for the settings that neither a flag nor the request names
    defaults: dict[str, Any]  # keywords of `stream_generate`, from the flags
    variables: dict[str, Any]  # of the chat template

    def __post_init__(self) -> None:
        self._request([0], dict(self.defaults))  # so that a bad flag is refused at the start

    def _request(self, prompt: Any, options: Any) -> Request:
        return Request(self.model, self.tokenizer, prompt, options.pop("max_tokens"), options)

    def check_name(self, name: str | None) -> None:
        if name not in (None, ANY_MODEL, self.model.name):
            message = f"This server has only the model {self.model.name!r}. Ask for that, or for {ANY_MODEL!r}."
            raise APIError(404, message, "model", "model_not_found")

    def prepare(self, body: bytes, is_chat: bool) -> tuple[ChatCompletion | TextCompletion, Request]:
        request: ChatCompletion | TextCompletion = ChatCompletion.read(body) if is_chat else TextCompletion.read(body)
        self.check_name(request.model)
        options: Any = {**self.defaults, **request.options()}
        limit = self.model.context_length
        if limit is not None and len(body) > LONGEST_TOKEN * limit + 2**21:
            message = f"The request is far beyond the model's context length, {limit} tokens. Shorten it."
            raise APIError(400, message, code="context_length_exceeded")
        try:
            if isinstance(request, TextCompletion):
                is_wrapped = (
                    isinstance(request.prompt, list) and request.prompt and not isinstance(request.prompt[0], int)
                )
                options = {**self.sampling.non_thinking, **options}
                reply = self._request(request.prompt[0] if is_wrapped else request.prompt, options)
                reply.checkpoint_at([len(reply.prompt) - 1])
                return request, reply
            messages = [message.for_template() for message in request.messages]
            variables = self._variables(request)
            recommended = self.sampling.for_mode(is_thinking(self.tokenizer, variables))
            options = {**recommended, **options, "chat_template_args": variables}
            return request, chat_request(self.model, self.tokenizer, messages, options)
        except MlxSpecError as error:
            code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
            raise APIError(400, str(error), code=code) from error

    def _variables(self, request: ChatCompletion) -> dict[str, Any]:
        if reserved := RESERVED & request.chat_template_kwargs.keys():
            raise APIError(400, f"{min(reserved)} is not a variable of the template.", "chat_template_kwargs")
        variables = dict(request.chat_template_kwargs)
        effort = request.reasoning_effort
        if effort == "none":
            variables["enable_thinking"] = False
        elif effort is not None:
            if "reasoning_effort" not in str(self.tokenizer.chat_template):
                raise APIError(400, "This model has no levels of effort. Only 'none' is supported.", "reasoning_effort")
            variables["reasoning_effort"] = effort
        from_flags = self.variables
        if effort is not None or requested_thinking(variables) is not None:  # the request overrides --no-think
            from_flags = {name: value for name, value in from_flags.items() if name not in SWITCHES}
        return {**from_flags, **variables}
