"""OpenAI's Completions API, at `/v1/completions`. The Chat Completions API builds on its classes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from pydantic import Field

from mlx_spec.options import ChatOptions
from mlx_spec.prompting.infill import Infill
from mlx_spec.prompting.prompt import PromptInput
from mlx_spec.server.apis.base import (
    Body,
    Formatter,
    InferenceRequest,
    JsonObject,
    MaxTokens,
    Schema,
    StopString,
    StopStrings,
    data_event,
    text_of,
)
from mlx_spec.server.errors import APIError
from mlx_spec.server.reply import ServerReply
from mlx_spec.server.worker import TokenEvent
from mlx_spec.text.detokenizer import token_bytes

MIN_LOGPROB = -9999.0  # This stands in for minus infinity and NaN, which JSON lacks.
END_OF_STREAM = "data: [DONE]\n\n"

TopLogprobsCount = Annotated[int, Field(ge=0, le=20)]
LogitBias = Annotated[float, Field(ge=-100, le=100)]


class StreamOptions(Schema):
    include_usage: bool = False


class PredictedOutput(Schema):
    content: Any


class CompletionBody(Body):
    """The fields that the two completion routes share."""

    max_tokens: MaxTokens | None = None
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1)] = 1
    stop: StopString | StopStrings | None = None
    logit_bias: Annotated[dict[int, LogitBias], Field(fail_fast=True)] | None = None
    prediction: PredictedOutput | None = None

    def completion_options(self, **others: object) -> ChatOptions:
        prediction = None if self.prediction is None else text_of(self.prediction.content, "prediction")
        return self.options(stop=self.stop, logit_bias=self.logit_bias, prediction=prediction, **others)


class TextCompletionBody(CompletionBody):
    """A prompt is text or token ids, and `prompt` is one prompt or a list of them.

    With a `suffix`, the model writes what belongs between each prompt and that text.
    """

    prompt: str | Annotated[list[Any], Field(min_length=1)]
    suffix: str = ""
    logprobs: TopLogprobsCount | None = None

    def inference(self) -> InferenceRequest:
        is_batch = isinstance(self.prompt, list) and isinstance(self.prompt[0], str | list)
        prompts: Sequence[PromptInput | Infill] = self.prompt if is_batch else [self.prompt]
        if self.suffix:
            prompts = [self._before_suffix(prompt) for prompt in prompts]
        options = self.completion_options(max_tokens=self.max_tokens)
        return InferenceRequest(options, prompts=prompts, choices=self.n, top_logprobs=self.logprobs)

    def _before_suffix(self, prompt: object) -> Infill:
        if not isinstance(prompt, str):
            raise APIError(400, "With a suffix, the prompt must be text, and not token ids.", param="suffix")
        return Infill(prompt, self.suffix)

    def formatter(self, model_name: str, tokenizer: TokenizerWrapper, replies: list[ServerReply]) -> Formatter:
        return TextCompletionFormatter(self, model_name, tokenizer, replies)


class CompletionFormatter(Formatter):
    """What the formatters of the two completion routes share. A subclass writes the entries of `choices`."""

    body: CompletionBody
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole_choice(self, reply: ServerReply) -> JsonObject:
        """Return what a choice holds besides its index and its finish reason."""
        raise NotImplementedError

    def streamed_choices(self, reply: ServerReply, tokens: Sequence[TokenEvent]) -> list[JsonObject]:
        """Add the tokens to the reply, and return such a choice for each of the one or more chunks they need."""
        raise NotImplementedError

    def whole(self) -> JsonObject:
        choices = []
        for index, reply in enumerate(self.replies):
            choices.append({"index": index, **self.whole_choice(reply), "finish_reason": reply.finish_reason})
        return {**self._envelope(self.whole_object, choices), "usage": self._usage()}

    def update(self, index: int, tokens: Sequence[TokenEvent]) -> str:
        reply = self.replies[index]
        choices = [{"index": index, **choice, "finish_reason": None} for choice in self.streamed_choices(reply, tokens)]
        choices[-1]["finish_reason"] = reply.finish_reason
        return "".join(data_event(self._envelope(self.chunk_object, [choice])) for choice in choices)

    def closing(self) -> str:
        if not self.body.stream_options.include_usage:
            return END_OF_STREAM
        return data_event({**self._envelope(self.chunk_object, []), "usage": self._usage()}) + END_OF_STREAM

    def failure(self, error: APIError) -> str:
        return data_event(error.openai_body()) + END_OF_STREAM

    def _envelope(self, object_type: str, choices: list[JsonObject]) -> JsonObject:
        names = {"id": f"{self.id_prefix}-{self.id}", "object": object_type}
        return {**names, "created": self.created, "model": self.model_name, "choices": choices}

    def _usage(self) -> JsonObject:
        first_choices = self.replies[:: self.body.n]  # A prompt counts once, however many choices it has.
        prompt_tokens = sum(reply.prompt_tokens for reply in first_choices)
        tokens = [token for reply in self.replies for token in reply.tokens]
        generated = sum(reply.generation_tokens for reply in self.replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in first_choices)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(token.from_draft for token in tokens),
                "reasoning_tokens": sum(reply.reasoning_tokens for reply in self.replies),
            },
        }

    def logprob_entries(self, tokens: Sequence[TokenEvent]) -> list[tuple[TokenEvent, list[JsonObject]]]:
        """Return each token with entries for itself and then for the likeliest. EOS is no part of the text."""
        written = [event for event in tokens if event.generation_tokens and not event.is_eos]
        return [(event, [self._entry(*pair) for pair in event.logprobs]) for event in written]

    def _entry(self, token: int, logprob: float) -> JsonObject:
        data = token_bytes(self.tokenizer, token)
        text = data.decode(errors="backslashreplace")  # A part of a character becomes an escape.
        return {"token": text, "logprob": logprob if logprob > MIN_LOGPROB else MIN_LOGPROB, "bytes": list(data)}


class TextCompletionFormatter(CompletionFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    @cached_property
    def _text_lengths(self) -> dict[ServerReply, int]:
        """How much of each reply has been formatted."""
        return dict.fromkeys(self.replies, 0)

    def whole_choice(self, reply: ServerReply) -> JsonObject:
        return self._choice(reply, reply.tokens)

    def streamed_choices(self, reply: ServerReply, tokens: Sequence[TokenEvent]) -> list[JsonObject]:
        reply.add(tokens)
        return [self._choice(reply, tokens)]

    def _choice(self, reply: ServerReply, tokens: Sequence[TokenEvent]) -> JsonObject:
        text = "".join(token.text for token in tokens)
        return {"text": text, "logprobs": self._logprobs(reply, tokens) if tokens[0].logprobs else None}

    def _logprobs(self, reply: ServerReply, tokens: Sequence[TokenEvent]) -> JsonObject:
        """In this API, the top log-probabilities include that of the sampled token."""
        result: JsonObject = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, entries in self.logprob_entries(tokens):
            result["tokens"].append(entries[0]["token"])
            result["token_logprobs"].append(entries[0]["logprob"])
            # Of two tokens with the same text, the earlier one is kept.
            result["top_logprobs"].append({entry["token"]: entry["logprob"] for entry in reversed(entries)})
            result["text_offset"].append(self._text_lengths[reply])
            self._text_lengths[reply] += len(token.text)
        return result
