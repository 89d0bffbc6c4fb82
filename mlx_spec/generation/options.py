"""The keywords of a reply, checked before any work is done for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import make_logits_processors

from mlx_spec.drafters.proposal import Speculator
from mlx_spec.engine import settings as checks
from mlx_spec.engine.protocols import VerifyInput
from mlx_spec.engine.settings import KVQuantization, LogitsProcessor, SamplerFunction, SequenceSettings
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import ArgumentError, first_line
from mlx_spec.generation.chat_template import check_text
from mlx_spec.generation.grammar import AfterThinking, compile_schema
from mlx_spec.generation.output_parser import opens_reasoning
from mlx_spec.kernels.layout import MAX_NODES
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.targets.wrapped.detect import MODEL_ERRORS

PENALTIES = ("repetition", "presence", "frequency")


def check_model(model: object, name: str = "The model") -> None:
    if not isinstance(model, Model):
        raise ArgumentError(f"{name} is a {type(model).__name__}. Load it with mlx_spec.load().")


def checked_tokens(model: Model, prompt: Any, earlier: int = 0) -> list[int]:
    tokens: Any = prompt.tolist() if isinstance(prompt, mx.array | np.ndarray) else prompt
    if not isinstance(tokens, list | tuple):
        raise ArgumentError(f"A prompt is a string or a list of token ids, not {type(prompt).__name__}.")
    if not tokens:
        raise ArgumentError("The prompt is empty. Give it some text.")
    if model.context_length is not None and earlier + len(tokens) > model.context_length:
        limit = f"the model's context length is {model.context_length}"
        raise ArgumentError(f"The prompt has {earlier + len(tokens)} tokens, and {limit}. Shorten it.")
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < model.vocab_size:
        return list(tokens)
    return [checks.whole_number("A token id", token, 0, model.vocab_size - 1) for token in tokens]


def encode(tokenizer: Any, text: str) -> list[int]:
    has_bos = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(check_text(text), add_special_tokens=not has_bos) if text else []


@dataclass(frozen=True)
class Options:
    """They are described at `stream_generate`."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    json_schema: Any = None
    tools: list[Any] | None = None
    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float | None = None
    repetition_context_size: int = 20
    presence_penalty: float | None = None
    presence_context_size: int = 20
    frequency_penalty: float | None = None
    frequency_context_size: int = 20
    tree_size: int | str = "auto"
    acceptance: str = "exact"
    # The rest are mlx-lm's.
    sampler: SamplerFunction | None = None
    logits_processors: Sequence[LogitsProcessor] | None = None
    prompt_cache: list[Any] | None = None
    prefill_step_size: int = SequenceSettings.prefill_step_size
    prompt_progress_callback: Callable[[int, int], None] | None = None
    kv_bits: int | None = None
    kv_group_size: int = 64
    quantized_kv_start: int = 5000
    draft_model: Model | None = None
    num_draft_tokens: int | None = None
    max_kv_size: int | None = None
    input_embeddings: Any = None
    stream: Any = None  # all our work is on one stream

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() - known:
            close = get_close_matches(name, known, 1, 0.5)
            advice = f"Did you mean {close[0]}?" if close else "See help(mlx_spec.stream_generate)."
            raise ArgumentError(f"There is no keyword {name!r}. {advice}")
        return cls(**keywords)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if not isinstance(strings, list | tuple | set) or not all(isinstance(s, str) and s for s in strings):
            raise ArgumentError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}.")
        return tuple(strings)

    def speculator(self, model: Model) -> Speculator | None:
        if self.draft_model is None:
            return model.speculator
        check_model(self.draft_model, "draft_model")
        small = model.drafted_by(self.draft_model)
        if self.num_draft_tokens is not None:
            small = replace(small, deepest=checks.whole_number("num_draft_tokens", self.num_draft_tokens, 1, MAX_NODES))
        return Speculator(
            model.target.backend, stepper=small, lookup=bool(model.speculator and model.speculator.lookup)
        )

    def settings(self, model: Model, tokenizer: Any, prompt: list[int], max_tokens: int) -> SequenceSettings:
        for name in ("input_embeddings", *(() if model.has_own_caches else ("max_kv_size",))):
            if getattr(self, name) is not None:
                raise ArgumentError(f"mlx-spec does not support {name}. Leave it out, or use mlx-lm for this call.")
        sampling = checks.checked_sampling(self.temperature, self.top_p, self.top_k, self.min_p, self.seed)
        if self.sampler is not None and replace(sampling, seed=0) != SequenceSettings().sampling:
            raise ArgumentError("Give either a sampler, or temperature, top_p, top_k and min_p, but not both.")
        if self.acceptance not in ("exact", "rejection"):
            raise ArgumentError(f"acceptance must be 'exact' or 'rejection', not {self.acceptance!r}.")
        if self.acceptance == "rejection" and self.sampler is not None:
            raise ArgumentError("Rejection sampling needs the distribution, which a sampler hides. Give a temperature.")
        if self.tools and not tokenizer.has_tool_calling:
            raise ArgumentError(f"mlx-lm knows no format for the tool calls of {model.name}. Leave out tools.")
        if self.tools and self.json_schema is not None:
            raise ArgumentError("A reply that follows a JSON schema cannot call tools. Give one of the two.")
        ends, guide = frozenset(tokenizer.eos_token_ids), None
        if self.json_schema is not None:
            guide = compile_schema(self.json_schema, tokenizer, model.vocab_size)
            if opens_reasoning(tokenizer, prompt):
                guide = AfterThinking(guide, tokenizer.think_end_tokens, ends)
        return SequenceSettings(
            max_tokens=checks.checked_max_tokens(max_tokens),
            tree_size=checks.checked_tree_size(self.tree_size, model.target.backend.tree_size),
            sampling=sampling,
            sampler=self.sampler,
            logits_processors=(*self._penalties(model), *(self.logits_processors or ())),
            eos_ids=ends,
            prefill_step_size=checks.whole_number("prefill_step_size", self.prefill_step_size, 1),
            guide=guide,
            rejection=self.acceptance == "rejection",
            quantization=None if self.kv_bits is None else self._quantization(model),
        )

    def _penalties(self, model: Model) -> list[LogitsProcessor]:
        keywords: dict[str, Any] = {}
        for kind in PENALTIES:
            if (value := getattr(self, name := f"{kind}_penalty")) is not None:
                value = checks.real_number(name, value, 0 if kind == "repetition" else -100, 100)
                reach = checks.whole_number(f"{kind}_context_size", getattr(self, f"{kind}_context_size"), 0)
                if value != (kind == "repetition"):
                    keywords |= {name: value, f"{kind}_context_size": reach}
        if not isinstance(self.logit_bias or {}, Mapping):
            raise ArgumentError("logit_bias must be a dict from token ids to numbers.")
        bias = {
            checks.whole_number("A token id in logit_bias", token, 0, model.vocab_size - 1): (
                value if value == -np.inf else checks.real_number("A value in logit_bias", value, -1e30, 1e30)
            )
            for token, value in (self.logit_bias or {}).items()
        }
        if not (bias or keywords):
            return []
        with engine_stream():
            return make_logits_processors(bias, **keywords)

    def _quantization(self, model: Model) -> KVQuantization:
        """It is tried on two tokens now, since it may start in the middle of the reply."""
        if self.kv_bits not in (2, 4, 8) or self.kv_group_size not in (32, 64, 128):
            raise ArgumentError("kv_bits must be 2, 4 or 8, and kv_group_size 32, 64 or 128.")
        start = checks.whole_number("quantized_kv_start", self.quantized_kv_start, 0)
        try:
            with engine_stream():
                cache = model.target.make_cache()
                for _ in range(2):
                    mx.eval(model.target.verify([VerifyInput(cache, Tree.chain([0]), 1)])[0].logits)
                    cache.commit([0])
                    cache.quantize(self.kv_group_size, self.kv_bits)
        except MODEL_ERRORS as error:
            advice = "Try a smaller kv_group_size, or leave out kv_bits"
            raise ArgumentError(
                f"The cache of {model.name} cannot be quantised: {first_line(error)}. {advice}."
            ) from error
        return KVQuantization(self.kv_bits, self.kv_group_size, start)
