"""llama.cpp's `/infill`, which its plugins for Vim and VS Code call to complete the code at the cursor."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from pydantic import AliasChoices, Field

from mlx_spec.options import LineLimits
from mlx_spec.prompting.infill import Infill, Snippet
from mlx_spec.server.apis.base import (
    MAX_COUNT,
    Body,
    Formatter,
    InferenceRequest,
    Items,
    JsonObject,
    Schema,
    data_event,
)
from mlx_spec.server.apis.completions import CompletionBody
from mlx_spec.server.errors import APIError
from mlx_spec.server.reply import ServerReply
from mlx_spec.server.worker import TokenEvent

MAX_SNIPPETS = 256
# The options that switch off each of llama.cpp's samplers.
WITHOUT_SAMPLER: dict[str, dict[str, float]] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
INFILL_MIN_P = 0.2  # llama.cpp's `infill` sampler keeps only likely tokens, and this stands in for it.


class ExtraChunk(Schema):
    text: str
    filename: str = "tmp"


class InfillBody(CompletionBody):
    """`prompt` is the cursor's own line up to the cursor, so it follows `input_prefix`."""

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[ExtraChunk], Field(max_length=MAX_SNIPPETS)] = []
    prompt: str = ""
    n: Annotated[int, Field(ge=1, validation_alias=AliasChoices("n_cmpl", "n"))] = 1
    n_indent: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 0
    n_probs: Annotated[int, Field(le=0)] = 0
    t_max_predict_ms: float = 0
    samplers: Items[str] | None = None
    response_fields: Annotated[Items[str], Field(max_length=100)] = []

    def inference(self) -> InferenceRequest:
        snippets = [Snippet(chunk.filename, chunk.text) for chunk in self.input_extra]
        limits = LineLimits(self.n_indent, max(0, self.t_max_predict_ms) / 1000)
        infill = Infill(self.input_prefix + self.prompt, self.input_suffix, snippets, limits)
        defaults = {name: value for name, value in self._sampler_defaults().items() if getattr(self, name) is None}
        options = self.completion_options(max_tokens=self.max_tokens, **defaults)
        return InferenceRequest(options, prompts=[infill], choices=self.n)

    def _sampler_defaults(self) -> dict[str, float]:
        """Return the options that `samplers` implies. They replace the model's recommended ones, which are for chat."""
        if self.samplers is None:
            return {}
        defaults: dict[str, float] = {}
        for name, options in WITHOUT_SAMPLER.items():
            if name not in self.samplers:
                defaults |= options
        if "infill" in self.samplers:
            defaults |= {"temperature": 0} if self.n == 1 else {"min_p": INFILL_MIN_P}
        return defaults

    def formatter(self, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> Formatter:
        return InfillFormatter(self, model_name, tokenizer, replies)


class InfillFormatter(Formatter):
    body: InfillBody

    def __init__(self, body: Body, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> None:
        super().__init__(body, model_name, tokenizer, replies)
        self._started_at = time.perf_counter()

    def whole(self) -> JsonObject | list[JsonObject]:
        results = [self._result(index, _text_of(reply.tokens)) for index, reply in enumerate(self.replies)]
        return results[0] if len(results) == 1 else results

    def update(self, index: int, tokens: Sequence[TokenEvent]) -> str:
        reply = self.replies[index]
        reply.add(tokens)
        text = _text_of(tokens)
        events = data_event({"index": index, "content": text, "stop": False}) if text else ""
        return events if reply.finish_reason is None else events + data_event(self._result(index, ""))

    def closing(self) -> str:
        return ""

    def failure(self, error: APIError) -> str:
        return data_event(error.openai_body())

    def _result(self, index: int, content: str) -> JsonObject:
        reply = self.replies[index]
        last = reply.tokens[-1]
        result = {
            "index": index,
            "content": content,
            "model": self.model_name,
            "stop": True,
            "stop_type": "word" if last.stop_string else "eos" if last.is_eos else "limit",
            "stopping_word": last.stop_string or "",
            "truncated": False,
            "tokens_evaluated": reply.prompt_tokens,
            "tokens_predicted": reply.generation_tokens,
            "tokens_cached": reply.prompt_tokens + len(reply.tokens) - 1,
            "generation_settings": self.body.options(),
            "timings": self._timings(reply),
        }
        if not self.body.response_fields:
            return result
        selected = {path: _value_at(result, path) for path in self.body.response_fields}
        return {path: value for path, value in selected.items() if value is not None}

    def _timings(self, reply: ServerReply) -> JsonObject:
        """The prompt's time includes any wait in the queue, and gives the first token."""
        count = reply.generation_tokens
        decode_seconds = max(0, count - 1) / reply.tokens[-1].generation_tps
        prefill_seconds = max(0, time.perf_counter() - self._started_at - decode_seconds)
        return {
            "cache_n": reply.cached_tokens,
            **_rates("prompt", reply.prompt_tokens - reply.cached_tokens, prefill_seconds),
            **_rates("predicted", count, decode_seconds),
        }


def _text_of(tokens: Sequence[TokenEvent]) -> str:
    return "".join(token.text for token in tokens)


def _rates(name: str, tokens: int, seconds: float) -> JsonObject:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000.0 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


def _value_at(value: Any, path: str) -> object:
    """Return the value at a path such as "timings/prompt_n", or None if there is none."""
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
