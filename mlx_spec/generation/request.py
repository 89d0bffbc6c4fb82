"""One reply: from its checked arguments to a generation, and from that one's tokens to responses."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.engine.loop import advance, prefill
from mlx_spec.engine.sequence import Generation, SampledToken
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import TARGET
from mlx_spec.engine.tree_size.policy import TreeSizePolicy
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.options import Options, check_model, checked_tokens, encode
from mlx_spec.generation.output_parser import OutputParser
from mlx_spec.generation.response import GenerationResponse, GenerationStats
from mlx_spec.generation.stop_strings import TextStream
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.targets.mlx_lm_caches import cached_length, check_kinds, leaves


def wrapped(tokenizer: Any) -> Any:
    """mlx-lm's tokenizer, from that or from Hugging Face's."""
    if not hasattr(tokenizer, "encode"):
        raise ArgumentError(f"The tokenizer is a {type(tokenizer).__name__}. Give the one that load() returned.")
    return tokenizer if isinstance(tokenizer, TokenizerWrapper) else TokenizerWrapper(tokenizer)


class Request:
    """The keywords are those of `stream_generate`."""

    generation: Generation

    def __init__(self, model: Model, tokenizer: Any, prompt: Any, max_tokens: int = 256, **keywords: Any) -> None:
        check_model(model)
        self._model, self._tokenizer, self._options = model, wrapped(tokenizer), Options.of(keywords)
        self._prompt_cache = self._own_prompt_cache()
        earlier = cached_length(self._prompt_cache or [])
        self.prompt = checked_tokens(model, encode(tokenizer, prompt) if isinstance(prompt, str) else prompt, earlier)
        self.settings = self._options.settings(model, self._tokenizer, self.prompt, max_tokens)
        self.speculator, self._stop = self._options.speculator(model), self._options.stop_strings
        self.cached_tokens = 0  # of the prompt, that were not read again
        self.is_intact = True  # or else a round broke off, and left the context half written
        if model.context_length is not None:
            room = max(1, model.context_length - earlier - len(self.prompt))
            if not 0 < self.settings.max_tokens <= room:
                self.settings = replace(self.settings, max_tokens=room)

    @property
    def has_started(self) -> bool:
        return hasattr(self, "generation")

    def _own_prompt_cache(self) -> list[Any] | None:
        """Without the caches of a draft_model, which follow the target's."""
        if (caches := self._options.prompt_cache) is None:
            return None
        if not isinstance(caches, list):
            raise ArgumentError("prompt_cache must be a list of mlx-lm's caches. See make_cache().")
        empty = self._model.make_cache()
        caches = caches[: len(empty)] if self._options.draft_model is not None else caches
        check_kinds(caches, empty)
        mx.eval([cache.state for cache in leaves(caches) if not cache.empty()])  # on the caller's own stream
        return list(caches)

    def mark_at(self, lengths: Sequence[int]) -> None:
        """Have the context remember these lengths of the prompt, if it could not otherwise go back to them."""
        self.settings = replace(self.settings, marks=sorted({min(n, len(self.prompt) - 1) for n in lengths} - {0}))

    def reusable(self, context: SequenceState) -> int:
        """How many tokens of the prompt a context from another reply would spare."""
        if context.drafter is not self.speculator or context.quantization != self.settings.quantization:
            return 0
        return context.reusable(self.prompt)

    def start(self, context: SequenceState | None = None, is_kept: bool = False) -> Generation:
        """It takes `context` over. One that `is_kept` for later replies follows the text even if this one is plain."""
        model, settings = self._model, self.settings
        with engine_stream():
            self.cached_tokens = 0 if context is None else self.reusable(context)
            if context is not None and self.cached_tokens:
                context.rewind(self.cached_tokens)
            else:
                context = SequenceState(model.target, self.speculator if is_kept or settings.tree_size > 1 else None)
                context.quantization = settings.quantization
            if self._prompt_cache is not None:
                context.cache.copy_from(self._prompt_cache)
            # Rejection sampling's text depends on the sizes, so they must not depend on timings.
            is_auto = self._options.tree_size == "auto" and settings.tree_size > 1 and not settings.rejection
            policy = TreeSizePolicy(model.experience, settings.tree_size) if is_auto else None
        self.generation = Generation(context, self.prompt, settings, model.target.backend, policy)
        self._text = TextStream(self._tokenizer.detokenizer, self._stop)
        self._sorter = OutputParser(self._tokenizer, self.prompt, self._options.tools, plain=settings.guide is not None)
        self._started = self._first_token_at = time.perf_counter()
        return self.generation

    def respond(self, pick: SampledToken) -> GenerationResponse:
        generation, text, now = self.generation, self._text, time.perf_counter()
        count, passes = generation.generated, generation.passes
        if count == 1:
            self._first_token_at = now
        piece = "" if pick.token in self.settings.eos_ids else text.add(pick.token)
        if generation.finish_reason:
            piece += text.finish()
        if text.stopped:
            generation.finish_reason = "stop"
        return GenerationResponse(
            piece,
            pick.token,
            pick.source != TARGET,
            prompt_tokens=len(self.prompt),
            prompt_tps=(len(self.prompt) - self.cached_tokens) / (self._first_token_at - self._started),
            generation_tokens=count,
            generation_tps=max(count - 1, 1) / (now - (self._first_token_at if passes else self._started)),
            peak_memory=mx.get_peak_memory() / 1e9,
            finish_reason=generation.finish_reason,
            stats=GenerationStats(
                passes,
                (count - 1) / passes if passes else 1.0,
                self.cached_tokens,
                generation.draft_seconds,
                generation.verify_seconds,
            ),
            **self._sorter.add(piece, generation.finish_reason is not None)._asdict(),
            _pick=pick,
        )

    def finish(self) -> None:
        """Bring the caller's prompt_cache up to date."""
        generation = self.generation
        if self._prompt_cache is not None and generation.generated and self.is_intact:
            prefill(self._model.target, generation.context, generation.tokens[len(generation.context.tokens) :], 1)
            with engine_stream():
                generation.context.cache.copy_to(self._prompt_cache)
            (self._options.prompt_cache or [])[: len(self._prompt_cache)] = self._prompt_cache

    def stream(
        self, context: SequenceState | None = None, is_kept: bool = False
    ) -> Generator[GenerationResponse, None, None]:
        generation, report = self.start(context, is_kept), self._options.prompt_progress_callback
        try:
            while not generation.finish_reason:
                if report is not None and not generation.generated:
                    report(len(generation.context.tokens), len(self.prompt))
                self.is_intact = False
                try:
                    with closing(advance(self._model.target, [generation])) as picks:
                        for _, pick in picks:
                            if report is not None and generation.generated == 1:
                                report(len(self.prompt), len(self.prompt))
                            yield self.respond(pick)
                except GeneratorExit:
                    self.is_intact = True
                    raise
                self.is_intact = generation.error is None
            if generation.error is not None:
                raise generation.error
        finally:
            self.finish()
