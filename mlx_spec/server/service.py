"""Turns the body of an HTTP request into the engine's `Request`, for the one model that is served."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import PreTrainedTokenizerBase

from mlx_spec.chat.thinking import SWITCHES, is_thinking, requested_thinking
from mlx_spec.chat.turns import ChatOptions, chat_request
from mlx_spec.engine.settings import DEFAULT_MAX_TOKENS
from mlx_spec.errors import ContextLengthError, MlxSpecError
from mlx_spec.generation.options import GenerationOptions
from mlx_spec.generation.prompts import Prompt
from mlx_spec.generation.request import Request
from mlx_spec.model import Model
from mlx_spec.server.errors import APIError
from mlx_spec.server.schemas import ChatCompletionBody, CompletionBody, TextCompletionBody
from mlx_spec.server.worker import Worker
from mlx_spec.zoo.cards import RecommendedSampling

DEFAULT_MODEL_NAME = "default_model"  # mlx-lm's name for the model that is loaded
# A body is not even tokenized if it has more than so many bytes for each token of the context length, plus the slack.
MAX_BYTES_PER_TOKEN = 64
BODY_SLACK_BYTES = 2**21
# A client may not set template variables with these names. They would become arguments of the function that renders
# the template, and one of those is the template itself.
RESERVED_VARIABLES = frozenset(
    {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "tokenizer"}
)


@dataclass(frozen=True)
class Service:
    """The model that is served, with the defaults for its requests.

    Attributes:
        worker: The thread that runs the requests.
        sampling: The model's recommended sampling, for the options that neither a flag nor a body sets.
        defaults: The keywords of `stream_generate` that the command's flags set. A body overrides them.
        variables: The chat template's variables that the command's flags set. A body overrides them.
    """

    model: Model
    tokenizer: TokenizerWrapper
    worker: Worker
    sampling: RecommendedSampling
    defaults: Mapping[str, object]
    variables: Mapping[str, object]

    def __post_init__(self) -> None:
        # Making a request checks its options, so a bad flag is refused before the server starts.
        self._make_request(prompt=[0], options=cast(ChatOptions, dict(self.defaults)))

    def check_name(self, name: str | None) -> None:
        """Raise an `APIError` if `name` asks for a model other than the one that is served."""
        if name not in (None, DEFAULT_MODEL_NAME, self.model.name):
            message = (
                f"This server has only the model {self.model.name!r}. Ask for that, or for {DEFAULT_MODEL_NAME!r}."
            )
            raise APIError(404, message, param="model", code="model_not_found")

    def prepare(self, raw_body: bytes, is_chat: bool) -> tuple[CompletionBody, Request]:
        """Return the parsed body and the engine's request for it, or raise an `APIError`.

        This tokenizes the prompt and compiles any grammar, so it should not be called on the event loop.
        """
        body: ChatCompletionBody | TextCompletionBody
        body = ChatCompletionBody.parse(raw_body) if is_chat else TextCompletionBody.parse(raw_body)
        self.check_name(body.model)
        body_options = body.options()
        self._check_size(len(raw_body))
        try:
            if isinstance(body, ChatCompletionBody):
                return body, self._chat_request(body, body_options)
            return body, self._text_request(body, body_options)
        except ContextLengthError as error:
            raise APIError(400, str(error), code="context_length_exceeded") from error
        except MlxSpecError as error:
            raise APIError(400, str(error)) from error

    def _check_size(self, body_bytes: int) -> None:
        context_length = self.model.context_length
        if context_length is not None and body_bytes > MAX_BYTES_PER_TOKEN * context_length + BODY_SLACK_BYTES:
            message = f"The request is far beyond the model's context length, {context_length} tokens. Shorten it."
            raise APIError(400, message, code="context_length_exceeded")

    def _text_request(self, body: TextCompletionBody, body_options: ChatOptions) -> Request:
        options = self._with_defaults(body_options, thinks=False)
        request = self._make_request(body.single_prompt(), options)
        # With this checkpoint, even a cache that cannot rewind can be reused for the same prompt.
        request.checkpoint_at([len(request.prompt) - 1])
        return request

    def _chat_request(self, body: ChatCompletionBody, body_options: ChatOptions) -> Request:
        messages = [message.for_template() for message in body.messages]
        variables = self._template_variables(body)
        options = self._with_defaults(body_options, thinks=is_thinking(self.tokenizer, variables))
        options["chat_template_args"] = variables
        return chat_request(self.model, self.tokenizer, messages, options)

    def _with_defaults(self, body_options: ChatOptions, thinks: bool) -> ChatOptions:
        """Return all options of a request. The body overrides the flags, which override the recommended sampling."""
        return cast(ChatOptions, {**self.sampling.for_mode(thinks), **self.defaults, **body_options})

    def _make_request(self, prompt: Prompt, options: ChatOptions) -> Request:
        """Return the request for a prompt to which no chat template is applied."""
        options = options.copy()
        max_tokens = options.pop("max_tokens", DEFAULT_MAX_TOKENS)
        return Request(self.model, self.tokenizer, prompt, max_tokens, cast(GenerationOptions, options))

    def _template_variables(self, body: ChatCompletionBody) -> dict[str, object]:
        """Return the chat template's variables: those of the flags, overridden by those of the body."""
        from_body = self._body_variables(body)
        from_flags = dict(self.variables)
        decides_thinking = body.reasoning_effort is not None or requested_thinking(from_body) is not None
        if decides_thinking:  # The body overrides --no-think, whichever name of the switch each of them uses.
            for name in SWITCHES:
                from_flags.pop(name, None)
        return {**from_flags, **from_body}

    def _body_variables(self, body: ChatCompletionBody) -> dict[str, object]:
        """Return the template's variables that `chat_template_kwargs` and `reasoning_effort` set."""
        reserved = RESERVED_VARIABLES & body.chat_template_kwargs.keys()
        if reserved:
            message = f"{min(reserved)} is not a variable of the template. Remove it from chat_template_kwargs."
            raise APIError(400, message, param="chat_template_kwargs")
        variables: dict[str, object] = dict(body.chat_template_kwargs)
        if body.reasoning_effort == "none":
            variables["enable_thinking"] = False
        elif body.reasoning_effort is not None:
            if "reasoning_effort" not in str(self.tokenizer.chat_template):
                message = "This model has no levels of reasoning effort. Leave reasoning_effort out, or give 'none'."
                raise APIError(400, message, param="reasoning_effort")
            variables["reasoning_effort"] = body.reasoning_effort
        return variables
