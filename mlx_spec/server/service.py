"""Turns an `InferenceRequest` into the engine's requests, for one model."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import PreTrainedTokenizerBase

from mlx_spec.chat.truncation import truncated_prompt
from mlx_spec.errors import ContextLengthError, MlxSpecError
from mlx_spec.generation.request import Request
from mlx_spec.generation.resolve import resolve
from mlx_spec.model import Model
from mlx_spec.options import Layer, ResolvedOptions
from mlx_spec.prompting.prompt import prepare
from mlx_spec.server.apis.base import InferenceRequest
from mlx_spec.server.errors import APIError, ContextOverflow
from mlx_spec.zoo.cards import RecommendedSampling

# A client may not set template variables with these names. They would become arguments of the function that renders
# the template, and one of those is the template itself. That function only passes `documents` on.
RESERVED_VARIABLES = frozenset(
    {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "tokenizer"}
    - {"documents"}
)


@dataclass(frozen=True)
class Service:
    """A model that is loaded, with the defaults for its requests.

    Its methods raise an `APIError` for a bad request. They tokenize and compile grammars, so those that take an
    `InferenceRequest` should not be called on the event loop.

    Attributes:
        sampling: The model's recommended sampling, for the options that neither a flag nor a body sets.
        defaults: The keywords of `stream_generate` that the command's flags set. A body overrides them.
        variables: The chat template's variables that the command's flags set. A body overrides them.
    """

    model: Model
    tokenizer: TokenizerWrapper
    sampling: RecommendedSampling
    defaults: Mapping[str, object]
    variables: Mapping[str, object]

    def __post_init__(self) -> None:
        resolve(self.model, self.tokenizer, self.defaults)  # A bad flag is refused before any request comes.

    def count_tokens(self, inference: InferenceRequest) -> int:
        """Return the length of a conversation's prompt. It may be over the context length, but not by far."""
        with self._as_api_errors():
            return len(prepare(inference.messages, self._options(inference), may_overflow=True))

    def requests(self, inference: InferenceRequest) -> list[Request]:
        """Return a request for each reply. The choices for one prompt are next to each other."""
        requests: list[Request] = []
        with self._as_api_errors():
            options = self._options(inference)
            make_prompt = partial(prepare, options=options, keeps_first_space=True, is_reused=True)
            limit = self.model.context_length
            for given in inference.prompts or [inference.messages]:
                if inference.truncates and limit is not None:
                    max_tokens = options.settings.max_tokens
                    prompt, _ = truncated_prompt(list(inference.messages), [], make_prompt, limit, max_tokens)
                else:
                    prompt = make_prompt(given)
                requests += map(Request(prompt, options).choice, range(inference.choices))
        return requests

    @contextmanager
    def _as_api_errors(self) -> Iterator[None]:
        try:
            yield
        except ContextLengthError as error:
            limit = self.model.context_length or 0
            raise ContextOverflow(str(error), error.prompt_tokens, limit) from error
        except MlxSpecError as error:
            raise APIError(400, str(error)) from error

    def _options(self, inference: InferenceRequest) -> ResolvedOptions:
        """Return the options of all replies. The body overrides the flags, which override the recommended sampling."""
        reserved = RESERVED_VARIABLES.intersection(inference.options.get("chat_template_args") or ())
        if reserved:
            message = f"{min(reserved)} is not a variable of the template. Remove it from chat_template_kwargs."
            raise APIError(400, message, param="chat_template_kwargs")
        layers: list[Layer] = [self.sampling.non_thinking]
        if not inference.prompts:
            thinking = {"enable_thinking": inference.thinks_by_default}
            layers = [self.sampling, thinking, {"chat_template_args": self.variables}]
        keywords = dict(inference.options)
        salt = keywords.pop("cache_salt", None)
        only_prefills = keywords.get("max_tokens") == 0
        layers += [{"sampling_rules": "vllm"}, self.defaults, keywords, {"max_tokens": 1} if only_prefills else {}]
        options = replace(resolve(self.model, self.tokenizer, *layers), only_prefills=only_prefills)
        return options if salt is None else options.with_salt(str(salt))
