"""One reply: its arguments are checked at the start, and its tokens become responses."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.chat.template import check_text
from mlx_spec.engine import settings as checks
from mlx_spec.engine.context import Context
from mlx_spec.engine.generation import Generation
from mlx_spec.engine.loop import advance, prefill
from mlx_spec.engine.response import GenerationResponse, Stats
from mlx_spec.engine.settings import LogitsProcessor, Sampler, Settings
from mlx_spec.engine.text import TextStream
from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model

UNSUPPORTED = ("draft_model", "input_embeddings", "json_schema", "kv_bits", "max_kv_size")
# mlx-lm's keywords that mean something only beside an unsupported one, or that choose its own stream.
IDLE = ("kv_group_size", "num_draft_tokens", "quantized_kv_start", "stream")


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ArgumentError(f"The model is a {type(model).__name__}. Load it with mlx_spec.load().")


def checked_tokens(model: Model, prompt: Any, earlier: int = 0) -> list[int]:
    tokens = prompt.tolist() if isinstance(prompt, mx.array | np.ndarray) else prompt
    if not isinstance(tokens, list | tuple):
        raise ArgumentError(f"A prompt is a string or a list of token ids, not {type(prompt).__name__}.")
    if not tokens:
        raise ArgumentError("The prompt is empty. Give it some text.")
    if model.context_length is not None and earlier + len(tokens) > model.context_length:
        limit = f"the model's context length is {model.context_length}"
        raise ArgumentError(f"The prompt has {earlier + len(tokens)} tokens, and {limit}. Shorten it.")
    return [checks.whole_number("A token id", token, 0, model.vocab_size - 1) for token in tokens]


def _encode(tokenizer: Any, text: str) -> list[int]:
    has_bos = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(check_text(text), add_special_tokens=not has_bos) if text else []


def _checked_stop(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(strings, list | tuple | set) or not all(isinstance(s, str) and s for s in strings):
        raise ArgumentError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return tuple(strings)


class Reply:
    """The keywords are those of `stream_generate`."""

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        prompt: Any,
        max_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        tree_size: int | str = "auto",
        sampler: Sampler | None = None,
        logits_processors: Sequence[LogitsProcessor] | None = None,
        prompt_cache: list[Any] | None = None,
        prefill_step_size: int = Settings.prefill_step_size,
        prompt_progress_callback: Callable[[int, int], None] | None = None,
        **others: Any,
    ) -> None:
        check_model(model)
        for name, value in others.items():
            if name not in UNSUPPORTED + IDLE:
                raise ArgumentError(f"There is no keyword {name!r}. See help(mlx_spec.stream_generate).")
            if name in UNSUPPORTED and value is not None:
                raise ArgumentError(f"mlx-spec does not support {name}. Leave it out, or use mlx-lm for this call.")
        self._model, self._prompt_cache, self._progress = model, prompt_cache, prompt_progress_callback
        self._tokenizer = tokenizer if isinstance(tokenizer, TokenizerWrapper) else TokenizerWrapper(tokenizer)
        self._stop = _checked_stop(stop)
        sampling = checks.checked_sampling(temperature, top_p, top_k, min_p, seed)
        if sampler is not None and replace(sampling, seed=0) != Settings().sampling:
            raise ArgumentError("Give either a sampler, or temperature, top_p, top_k and min_p, but not both.")
        self._settings = Settings(
            max_tokens=checks.checked_max_tokens(max_tokens),
            tree_size=checks.checked_tree_size(tree_size, model.target.backend.tree_size),
            sampling=sampling,
            sampler=sampler,
            logits_processors=tuple(logits_processors or ()),
            eos_ids=frozenset(self._tokenizer.eos_token_ids),
            prefill_step_size=checks.whole_number("prefill_step_size", prefill_step_size, 1),
        )
        earlier = max((getattr(cache, "offset", 0) for cache in prompt_cache or ()), default=0)
        self.prompt = checked_tokens(model, _encode(tokenizer, prompt) if isinstance(prompt, str) else prompt, earlier)
        if model.context_length is not None:
            room = max(1, model.context_length - earlier - len(self.prompt))
            if not 0 < self._settings.max_tokens <= room:
                self._settings = replace(self._settings, max_tokens=room)

    def stream(self, context: Context | None = None) -> Generator[GenerationResponse, None, None]:
        """`context`, if given, must be able to serve the prompt."""
        model, prompt_cache = self._model, self._prompt_cache
        mx.eval([cache.state for cache in prompt_cache or () if not cache.empty()])  # on the caller's own stream
        with engine_stream():
            context = context or Context(model.target, model.speculator if self._settings.tree_size > 1 else None)
            if prompt_cache is not None:
                context.cache.copy_from(prompt_cache)
        generation = Generation(context, self.prompt, self._settings, model.target.backend)
        try:
            yield from self._responses(generation)
        finally:
            if prompt_cache is not None and generation.generated:
                prefill(model.target, context, generation.tokens[len(context.tokens) :], 1)
                with engine_stream():
                    context.cache.copy_to(prompt_cache)

    def _responses(self, generation: Generation) -> Generator[GenerationResponse, None, None]:
        text = TextStream(self._tokenizer.detokenizer, self._stop)
        unread = len(self.prompt) - len(generation.context.tokens)
        started = first_token_at = time.perf_counter()
        while not generation.finish_reason:
            if not generation.generated:
                self._report(len(generation.context.tokens))
            with closing(advance(self._model.target, [generation])) as picks:
                for _, pick in picks:
                    count, passes = generation.generated, generation.passes
                    if count == 1:
                        first_token_at = time.perf_counter()
                        self._report(len(self.prompt))
                    piece = "" if pick.token in self._settings.eos_ids else text.add(pick.token)
                    if generation.finish_reason:
                        piece += text.finish()
                    if text.stopped:
                        generation.finish_reason = "stop"
                    yield GenerationResponse(
                        text=piece,
                        token=pick.token,
                        from_draft=pick.from_draft,
                        prompt_tokens=len(self.prompt),
                        prompt_tps=unread / (first_token_at - started),
                        generation_tokens=count,
                        generation_tps=max(count - 1, 1)
                        / (time.perf_counter() - (first_token_at if passes else started)),
                        peak_memory=mx.get_peak_memory() / 1e9,
                        finish_reason=generation.finish_reason,
                        stats=Stats(passes, (count - 1) / passes if passes else 1.0),
                        _pick=pick,
                    )

    def _report(self, done: int) -> None:
        if self._progress is not None:
            self._progress(done, len(self.prompt))
