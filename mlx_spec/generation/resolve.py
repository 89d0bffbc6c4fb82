"""`resolve` layers and checks a request's keywords before any work is done for it. Every request goes through it."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers import PreTrainedTokenizerBase

from mlx_spec.drafters.small_model import DEFAULT_MAX_DEPTH
from mlx_spec.engine.cache import CacheSettings, KVQuantization, checked_max_kv_size
from mlx_spec.engine.checks import checked_max_tokens, real_number, whole_number
from mlx_spec.engine.penalties import Penalties
from mlx_spec.engine.protocols import VerifyInput
from mlx_spec.engine.sampling_options import checked_values
from mlx_spec.engine.settings import (
    DEFAULT_PREFILL_STEP_SIZE,
    SequenceSettings,
    checked_sampling,
    checked_tree_size,
)
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import ArgumentError, first_line
from mlx_spec.formats.json_schema import prepared_schema
from mlx_spec.formats.tools import checked_tools
from mlx_spec.generation.kv_calibration import calibrated_budget
from mlx_spec.kernels.layout import MAX_NODES
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Drafting, Model, check_model
from mlx_spec.options import (
    TEMPLATE_KEYWORDS,
    CallersCache,
    ChatOptions,
    GenerationOptions,
    Layer,
    ResolvedOptions,
    merge,
)
from mlx_spec.prompting.chat_template import check_text, tool_schemas
from mlx_spec.targets.mlx_lm_caches import cached_length, check_cache_kinds, flatten_caches, max_kv_size_of
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.targets.native.eviction import full_attention_layers
from mlx_spec.targets.wrapped.detect import MODEL_ERRORS

Tokenizer: TypeAlias = TokenizerWrapper | PreTrainedTokenizerBase  # The public functions take either, as in mlx-lm.

NEUTRAL_PENALTIES = {"repetition": 1, "presence": 0, "frequency": 0}  # the values that change nothing
MAX_PREDICTION_LENGTH = 10**6
logger = logging.getLogger(__name__)

# These two defaults are mlx-lm's.
DEFAULT_KV_GROUP_SIZE = 64
DEFAULT_QUANTIZED_KV_START = 5000
MIN_KV_BUDGET = 32


def resolve(model: Model, tokenizer: Tokenizer, *layers: Layer) -> ResolvedOptions:
    """Return the options of one request, or raise an `ArgumentError` that names the bad one.

    Args:
        model, tokenizer: As the caller gave them.
        layers: Keywords of `Chat.send`, the defaults first. Without a `seed` in any, each call draws another.
    """
    check_model(model)
    tokenizer = wrap_tokenizer(tokenizer)
    options = merge(tokenizer, *layers)
    settings = _sequence_settings(model, tokenizer, options)
    drafter, policy_history = _drafting(model, options)
    answer_type = options.get("json_schema")
    tools = tool_schemas(options.get("tools"))
    prompt_cache = _callers_cache(model, options)
    image_tokens = options.get("max_image_tokens")
    budget = options.get("thinking_budget")
    # The text of rejection sampling depends on the tree sizes, so those must not depend on timings.
    is_automatic = options.get("tree_size", "auto") == "auto" and settings.tree_size > 1 and not settings.rejection
    return ResolvedOptions(
        model,
        tokenizer,
        drafter=drafter,
        policy_history=policy_history if is_automatic else None,
        penalizes_reply_only=options.get("sampling_rules") == "vllm",
        stops_loops=options.get("max_tokens") is None,
        stop_strings=_stop_strings(options),
        max_image_tokens=None if image_tokens is None else whole_number("max_image_tokens", image_tokens, 1),
        thinking_budget=None if budget is None else whole_number("thinking_budget", budget, 0),
        answer_type=answer_type,
        schema=None if answer_type is None else prepared_schema(answer_type),
        tools=checked_tools(tools, options.get("tool_choice"), options.get("parallel_tool_calls")),
        variables=options.get("chat_template_args") or {},
        template_keyword=next((name for name in TEMPLATE_KEYWORDS if options.get(name) is not None), None),
        prompt_cache=prompt_cache,
        report_progress=options.get("prompt_progress_callback"),
        # This comes last, because `kv_budget` may have to be calibrated.
        settings=replace(settings, cache=_cache_settings(model, tokenizer, options, prompt_cache)),
    )


def wrap_tokenizer(tokenizer: Tokenizer) -> TokenizerWrapper:
    """Return mlx-lm's kind of tokenizer, given that or one of Hugging Face's."""
    if not hasattr(tokenizer, "encode"):
        raise ArgumentError(f"The tokenizer is a {type(tokenizer).__name__}. Give the one that load() returned.")
    return tokenizer if isinstance(tokenizer, TokenizerWrapper) else TokenizerWrapper(tokenizer)


def _sequence_settings(model: Model, tokenizer: TokenizerWrapper, options: ChatOptions) -> SequenceSettings:
    if options.get("input_embeddings") is not None:
        raise ArgumentError("mlx-spec does not support input_embeddings. Leave it out, or use mlx-lm for this call.")
    max_tokens = options.get("max_tokens")
    sampling = checked_sampling(options)
    rules = options.get("sampling_rules", "mlx-lm")
    if rules not in ("mlx-lm", "vllm"):
        raise ArgumentError(f"sampling_rules must be 'mlx-lm' or 'vllm', not {rules!r}.")
    if rules == "vllm" and options.get("top_p") == 0:  # No probability is left for a second token.
        sampling = replace(sampling, top_k=1)
    sampler = options.get("sampler")
    acceptance = options.get("acceptance", "exact")
    if sampler is not None and sampling != SamplingParams(seed=sampling.seed):
        raise ArgumentError("Give either a sampler, or temperature, top_p, top_k and min_p, but not both.")
    if acceptance not in ("exact", "rejection"):
        raise ArgumentError(f"acceptance must be 'exact' or 'rejection', not {acceptance!r}.")
    rejection = acceptance == "rejection"
    if rejection and sampler is not None:
        raise ArgumentError("Rejection sampling needs the distribution, which a sampler hides. Give a temperature.")
    if rejection and model.target.backend.exact:
        raise ArgumentError("With rejection sampling the text cannot be `exact`. Leave out one of the two.")
    prefill_step_size = options.get("prefill_step_size", DEFAULT_PREFILL_STEP_SIZE)
    tree_size = checked_tree_size(options.get("tree_size", "auto"), auto=model.target.backend.first_draft_budget)
    # With rejection sampling the draft decides the text, and that must not depend on earlier requests.
    uses_ngrams = model.lookup and tree_size > 1 and not (rejection and sampling.temperature > 0)
    return SequenceSettings(
        max_tokens=-1 if max_tokens is None else checked_max_tokens(max_tokens),
        tree_size=tree_size,
        sampling=sampling,
        sampler=sampler,
        temperature_first=rules == "vllm",
        penalties=_penalties(model, options, counts_whole_reply=rules == "vllm"),
        logits_processors=list(options.get("logits_processors") or ()),
        prefill_step_size=whole_number("prefill_step_size", prefill_step_size, 1),
        ngrams=model.ngrams if uses_ngrams else None,
        prediction=_prediction(tokenizer, options),
        rejection=rejection,
        chains_only=rejection or model.chains_only,
    )


def _stop_strings(options: ChatOptions) -> tuple[str, ...]:
    stop = options.get("stop")
    strings = [stop] if isinstance(stop, str) else stop
    if not strings:
        return ()
    if not isinstance(strings, list | tuple | set) or not all(isinstance(text, str) and text for text in strings):
        raise ArgumentError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}.")
    return tuple(strings)


def _prediction(tokenizer: TokenizerWrapper, options: ChatOptions) -> list[int]:
    text = options.get("prediction")
    if text is None:
        return []
    if not isinstance(text, str):
        raise ArgumentError(f"prediction must be a string, not {type(text).__name__}.")
    if len(text) > MAX_PREDICTION_LENGTH:
        raise ArgumentError(f"prediction is over the limit of {MAX_PREDICTION_LENGTH:,} characters. Shorten it.")
    return tokenizer.encode(check_text(text), add_special_tokens=False)


def _drafting(model: Model, options: ChatOptions) -> Drafting:
    """Return how a request drafts: with its `draft_model` if it has one, or else with the model's own drafter."""
    draft_model = options.get("draft_model")
    if draft_model is None:
        return Drafting(model.default_drafter, model.policy_history)
    check_model(draft_model, "draft_model")
    max_depth = options.get("num_draft_tokens")
    if max_depth is None:
        return model.drafting_with(draft_model, DEFAULT_MAX_DEPTH)
    return model.drafting_with(draft_model, whole_number("num_draft_tokens", max_depth, 1, MAX_NODES))


def _penalties(model: Model, options: ChatOptions, counts_whole_reply: bool) -> Penalties | None:
    """Return the penalties and `logit_bias`, or None if they would change nothing."""
    keywords: dict[str, Any] = {}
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
    if counts_whole_reply:
        keywords = {"presence_context_size": 0, "frequency_context_size": 0, **keywords}
    return Penalties(logit_bias, **keywords)


def _logit_bias(model: Model, options: ChatOptions) -> dict[int, float]:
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


def _callers_cache(model: Model, options: GenerationOptions) -> CallersCache | None:
    caches = options.get("prompt_cache")
    if caches is None:
        return None
    if not isinstance(caches, list):
        raise ArgumentError("prompt_cache must be a list of mlx-lm's caches. See make_cache().")
    expected = model.make_cache(max_kv_size_of(caches))
    layers = list(caches) if options.get("draft_model") is None else caches[: len(expected)]
    check_cache_kinds(layers, expected)
    # Lazy arrays belong to the caller's stream, so they are evaluated before the engine takes its own.
    mx.eval([cache.state for cache in flatten_caches(layers) if not cache.empty()])
    return CallersCache(caches, layers, cached_length(layers))


def _cache_settings(
    model: Model, tokenizer: TokenizerWrapper, options: GenerationOptions, prompt_cache: CallersCache | None
) -> CacheSettings:
    max_kv_size = _max_kv_size(model, options, prompt_cache)
    if max_kv_size is not None:
        for name in ("kv_bits", "kv_budget"):
            if options.get(name) is not None:
                raise ArgumentError(f"max_kv_size does not work together with {name}. Leave out one of them.")
    quantization = _quantization(model, options)
    size = options.get("kv_budget")
    if size is None:
        return CacheSettings(quantization, max_kv_size)

    size = whole_number("kv_budget", size, MIN_KV_BUDGET)
    if not isinstance(model.target, NativeTarget):
        raise ArgumentError(f"kv_budget needs our own layers, and {model.name} runs on mlx-lm's. Leave it out.")
    if not model.target.can_evict:
        raise ArgumentError(f"kv_budget does not work with the sparse attention of {model.name}. Use kv_bits instead.")
    if prompt_cache is not None:
        raise ArgumentError("A prompt_cache cannot hold what kv_budget leaves. Leave out one of them, or use Chat.")
    if not full_attention_layers(model.target):
        return CacheSettings(quantization)
    return CacheSettings(quantization, budget=calibrated_budget(model, tokenizer, size))


def _max_kv_size(model: Model, options: GenerationOptions, prompt_cache: CallersCache | None) -> int | None:
    """Return the size that mlx-lm would use. It ignores the keyword if the model or the caller makes the caches."""
    size = options.get("max_kv_size")
    if model.has_own_caches:
        if size is not None and not model.memo.has_ignored_max_kv_size:
            model.memo.has_ignored_max_kv_size = True
            can_evict = isinstance(model.target, NativeTarget) and model.target.can_evict
            advice = " Use kv_budget to limit its cache." if can_evict else ""
            logger.warning(f"As in mlx-lm, max_kv_size has no effect on {model.name}.{advice}")
        return None
    if prompt_cache is not None:
        if size is not None and size != max_kv_size_of(prompt_cache.layers):
            logger.warning("As in mlx-lm, a prompt_cache overrides max_kv_size. Give the size to model.make_cache().")
        size = max_kv_size_of(prompt_cache.layers)
    if size is None:
        return None
    if model.target.backend.exact:
        raise ArgumentError("max_kv_size cannot be exact. Leave out either it or `exact`, or use kv_budget.")
    return checked_max_kv_size(size)


def _quantization(model: Model, options: GenerationOptions) -> KVQuantization | None:
    bits = options.get("kv_bits")
    if bits is None:
        return None
    if model.target.backend.exact:
        raise ArgumentError("A quantized KV cache cannot be exact. Leave out either kv_bits or `exact`.")
    group_size = options.get("kv_group_size", DEFAULT_KV_GROUP_SIZE)
    if bits not in (2, 4, 8) or group_size not in (32, 64, 128):
        raise ArgumentError("kv_bits must be 2, 4 or 8, and kv_group_size 32, 64 or 128.")
    start = whole_number("quantized_kv_start", options.get("quantized_kv_start", DEFAULT_QUANTIZED_KV_START), 0)
    if (group_size, bits) not in model.memo.working_quantizations:
        try:
            with engine_stream():
                try_quantization(model, group_size, bits)
        except MODEL_ERRORS as error:
            raise ArgumentError(
                f"The KV cache of {model.name} cannot be quantized: {first_line(error)}. "
                "Try a smaller kv_group_size, or leave out kv_bits."
            ) from error
        model.memo.working_quantizations.add((group_size, bits))
    return KVQuantization(bits, group_size, max(start, 1))


def try_quantization(model: Model, group_size: int, bits: int) -> None:
    """Run a pass on a quantized cache, so that no error comes in the middle of a reply, and get its kernels ready."""
    target = model.target
    cache = target.make_cache()
    for _ in range(2):
        (output,) = target.verify([VerifyInput(cache, Tree.chain([0]), scored=1)])
        mx.eval(output.logits)
        cache.commit([0])
        cache.quantize(group_size, bits)
    target.backend.prepare_kernels()
