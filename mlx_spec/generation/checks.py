"""Checks a request's options before any work is done for it, and turns them into what the engine needs."""

import math
from collections.abc import Mapping
from dataclasses import replace

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.drafters.lookup import Prediction
from mlx_spec.engine.checks import real_number, whole_number
from mlx_spec.engine.penalties import Penalties
from mlx_spec.engine.protocols import Drafter, PromptCache, VerifyInput
from mlx_spec.engine.sampling_options import checked_values
from mlx_spec.engine.settings import (
    DEFAULT_PREFILL_STEP_SIZE,
    KVQuantization,
    SequenceSettings,
    checked_max_tokens,
    checked_sampling,
    checked_tree_size,
)
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import ArgumentError, first_line
from mlx_spec.generation.chat_template import check_text
from mlx_spec.generation.options import GenerationOptions
from mlx_spec.generation.reply_plan import ReplyPlan
from mlx_spec.kernels.layout import MAX_NODES
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model, check_model
from mlx_spec.targets.mlx_lm_caches import check_cache_kinds, flatten_caches
from mlx_spec.targets.wrapped.detect import MODEL_ERRORS

NEUTRAL_PENALTIES = {"repetition": 1, "presence": 0, "frequency": 0}  # the values that change nothing
MAX_PREDICTION_LENGTH = 10**6
# These two defaults are mlx-lm's.
DEFAULT_KV_GROUP_SIZE = 64
DEFAULT_QUANTIZED_KV_START = 5000


def sequence_settings(model: Model, plan: ReplyPlan, max_tokens: int, options: GenerationOptions) -> SequenceSettings:
    """Return the engine's settings for a request, or raise an `ArgumentError` that names the bad option."""
    _refuse_unsupported(model, options)
    sampling = checked_sampling(options)
    sampler = options.get("sampler")
    acceptance = options.get("acceptance", "exact")
    if sampler is not None and sampling != SamplingParams(seed=sampling.seed):
        raise ArgumentError("Give either a sampler, or temperature, top_p, top_k and min_p, but not both.")
    if acceptance not in ("exact", "rejection"):
        raise ArgumentError(f"acceptance must be 'exact' or 'rejection', not {acceptance!r}.")
    rejection = acceptance == "rejection"
    if rejection and sampler is not None:
        raise ArgumentError("Rejection sampling needs the distribution, which a sampler hides. Give a temperature.")
    prefill_step_size = options.get("prefill_step_size", DEFAULT_PREFILL_STEP_SIZE)
    return SequenceSettings(
        max_tokens=checked_max_tokens(max_tokens),
        tree_size=checked_tree_size(options.get("tree_size", "auto"), auto=model.target.backend.first_draft_budget),
        sampling=sampling,
        sampler=sampler,
        penalties=_penalties(model, options),
        logits_processors=list(options.get("logits_processors") or ()),
        eos_ids=plan.eos_ids,
        prefill_step_size=whole_number("prefill_step_size", prefill_step_size, 1),
        matcher=plan.matcher,
        rejection=rejection,
        chains_only=rejection or model.chains_only,
        quantization=_kv_quantization(model, options),
    )


def stop_strings(options: GenerationOptions) -> tuple[str, ...]:
    stop = options.get("stop")
    strings = [stop] if isinstance(stop, str) else stop
    if not strings:
        return ()
    if not isinstance(strings, list | tuple | set) or not all(isinstance(text, str) and text for text in strings):
        raise ArgumentError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return tuple(strings)


def prediction(tokenizer: TokenizerWrapper, prompt: list[int], options: GenerationOptions) -> Prediction | None:
    """Return the source of draft tokens for the keyword `prediction`."""
    text = options.get("prediction")
    if text is None:
        return None
    if not isinstance(text, str):
        raise ArgumentError(f"prediction must be a string, not {type(text).__name__}.")
    if len(text) > MAX_PREDICTION_LENGTH:
        raise ArgumentError(f"prediction is over the limit of {MAX_PREDICTION_LENGTH:,} characters. Shorten it.")
    return Prediction(prompt, tokenizer.encode(check_text(text), add_special_tokens=False))


def request_drafter(model: Model, options: GenerationOptions) -> Drafter | None:
    """Return the drafter for a request: its `draft_model` if it has one, or else the model's own."""
    draft_model = options.get("draft_model")
    if draft_model is None:
        return model.default_drafter
    check_model(draft_model, "draft_model")
    drafter = model.drafted_by(draft_model)
    num_draft_tokens = options.get("num_draft_tokens")
    if num_draft_tokens is not None:
        drafter = replace(drafter, max_depth=whole_number("num_draft_tokens", num_draft_tokens, 1, MAX_NODES))
    return model.with_lookup(drafter)


def target_prompt_cache(model: Model, options: GenerationOptions) -> PromptCache | None:
    """Return the target's part of the caller's `prompt_cache`. In mlx-lm, a draft model's caches follow that part."""
    caches = options.get("prompt_cache")
    if caches is None:
        return None
    if not isinstance(caches, list):
        raise ArgumentError("prompt_cache must be a list of mlx-lm's caches. See make_cache().")
    expected = model.make_cache()
    if options.get("draft_model") is not None:
        caches = caches[: len(expected)]
    check_cache_kinds(caches, expected)
    # Lazy arrays belong to the caller's stream, so they are evaluated before the engine takes its own.
    mx.eval([cache.state for cache in flatten_caches(caches) if not cache.empty()])
    return list(caches)


def _refuse_unsupported(model: Model, options: GenerationOptions) -> None:
    unsupported = ["input_embeddings"]
    if not model.has_own_caches:
        unsupported.append("max_kv_size")
    for name in unsupported:
        if options.get(name) is not None:
            raise ArgumentError(f"mlx-spec does not support {name}. Leave it out, or use mlx-lm for this call.")
    if model.target.backend.exact:
        if options.get("kv_bits") is not None:
            raise ArgumentError("A quantized KV cache cannot be exact. Leave out either kv_bits or `exact`.")
        if options.get("acceptance") == "rejection":
            raise ArgumentError("With rejection sampling the text cannot be `exact`. Leave out one of the two.")


def _penalties(model: Model, options: GenerationOptions) -> Penalties | None:
    """Return the penalties and `logit_bias`, or None if they would change nothing."""
    keywords = {}
    for kind, neutral in NEUTRAL_PENALTIES.items():
        name = f"{kind}_penalty"
        if options.get(name) is None:
            continue
        values = checked_values(options, name, f"{kind}_context_size")
        if values[name] != neutral:
            keywords.update(values)
    logit_bias = _logit_bias(model, options)
    if not logit_bias and not keywords:
        return None
    return Penalties(logit_bias, **keywords)


def _logit_bias(model: Model, options: GenerationOptions) -> dict[int, float]:
    given = options.get("logit_bias")
    if not given:
        return {}
    if not isinstance(given, Mapping):
        raise ArgumentError("logit_bias must be a dict from token ids to numbers.")
    logit_bias = {}
    for token, value in given.items():
        token = whole_number("A token id in logit_bias", token, 0, model.vocab_size - 1)
        if value != -math.inf:  # Minus infinity bans a token.
            value = real_number("A value in logit_bias", value, -1e30, 1e30)
        logit_bias[token] = value
    return logit_bias


def _kv_quantization(model: Model, options: GenerationOptions) -> KVQuantization | None:
    bits = options.get("kv_bits")
    if bits is None:
        return None
    group_size = options.get("kv_group_size", DEFAULT_KV_GROUP_SIZE)
    if bits not in (2, 4, 8) or group_size not in (32, 64, 128):
        raise ArgumentError("kv_bits must be 2, 4 or 8, and kv_group_size 32, 64 or 128.")
    start = whole_number("quantized_kv_start", options.get("quantized_kv_start", DEFAULT_QUANTIZED_KV_START), 0)
    # Quantization may start in the middle of the reply, so it is tried on two tokens now.
    try:
        with engine_stream():
            cache = model.target.make_cache()
            for _ in range(2):
                (output,) = model.target.verify([VerifyInput(cache, Tree.chain([0]), scored=1)])
                mx.eval(output.logits)
                cache.commit([0])
                cache.quantize(group_size, bits)
    except MODEL_ERRORS as error:
        raise ArgumentError(
            f"The KV cache of {model.name} cannot be quantized: {first_line(error)}. "
            "Try a smaller kv_group_size, or leave out kv_bits."
        ) from error
    return KVQuantization(bits, group_size, start)
