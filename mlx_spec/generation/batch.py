"""mlx-lm's `batch_generate`, with speculative decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Unpack

import mlx.core as mx
from mlx_lm.generate import BatchResponse
from mlx_lm.generate_utils import BatchStats

from mlx_spec.engine.checks import whole_number
from mlx_spec.engine.protocols import PromptCache
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.options import GenerationOptions
from mlx_spec.generation.prompts import Prompt, Tokenizer
from mlx_spec.generation.request import Request
from mlx_spec.generation.scheduler import Scheduler
from mlx_spec.model import Model, check_model
from mlx_spec.targets.mlx_lm_caches import copy_cache


@dataclass
class _Reply:
    """What has been generated for one prompt. As in mlx-lm, `tokens` and `logprobs` leave out an EOS token."""

    pieces: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def batch_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    prompt_caches: Sequence[PromptCache] | None = None,
    max_tokens: int | Sequence[int] = 128,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    *,
    completion_batch_size: int = 32,
    prefill_batch_size: int = 8,
    **options: Unpack[GenerationOptions],
) -> BatchResponse:
    """Reply to all `prompts` in shared rounds. Each reply is the one that `generate` gives with the same options.

    Args:
        model: A model from `load`.
        tokenizer: Its tokenizer.
        prompts: Each is a string, or token ids.
        prompt_caches: A cache to continue from for each prompt. They are not changed.
        max_tokens: One limit for all replies, or one for each.
        verbose: Print the speed at the end.
        return_prompt_caches: Return the cache of each prompt and its reply, as `caches`.
        return_token_ids: Return the tokens of each reply, as `token_ids`.
        return_logprobs: Return the log-probability of each of those tokens, as `logprobs`.
        completion_batch_size: How many requests may run at once.
        prefill_batch_size: How many of those may be in their prefill.
        options: As for `stream_generate`. They apply to every prompt.

    Returns:
        mlx-lm's `BatchResponse`, which always has `texts` and `stats`.
    """
    check_model(model)
    limits = list(max_tokens) if isinstance(max_tokens, Sequence) else [max_tokens] * len(prompts)
    if isinstance(prompts, str) or len(limits) != len(prompts) or len(prompt_caches or prompts) != len(prompts):
        raise ArgumentError("Give a list of prompts, and as many max_tokens and prompt_caches if those are lists.")
    if options.get("prompt_cache") is not None:
        raise ArgumentError("Each prompt needs a cache of its own. Give prompt_caches, and not prompt_cache.")
    scheduler = Scheduler(
        model,
        max_running=whole_number("completion_batch_size", completion_batch_size, 1),
        max_prefilling=whole_number("prefill_batch_size", prefill_batch_size, 1),
    )

    started = perf_counter()
    caches = []
    for index, prompt in enumerate(prompts):
        cache = None
        if prompt_caches and prompt_caches[index]:
            cache = [copy_cache(layer) for layer in prompt_caches[index]]
        elif return_prompt_caches:
            cache = model.make_cache()
        caches.append(cache)
        scheduler.add(Request(model, tokenizer, prompt, limits[index], {**options, "prompt_cache": cache}))
    replies, stats = _run_to_end(scheduler, return_logprobs)
    stats.wall_time = perf_counter() - started
    stats.peak_memory = mx.get_peak_memory() / 1e9
    if verbose:
        _print_speed(stats)
    return BatchResponse(
        texts=["".join(reply.pieces) for reply in replies],
        stats=stats,
        caches=caches if return_prompt_caches else None,
        token_ids=[reply.tokens for reply in replies] if return_token_ids else None,
        logprobs=[reply.logprobs for reply in replies] if return_logprobs else None,
    )


def _run_to_end(scheduler: Scheduler, with_logprobs: bool) -> tuple[list[_Reply], BatchStats]:
    """Run all waiting requests, and return their replies in the order of the requests."""
    replies = [_Reply() for _ in scheduler.waiting]
    unfinished = dict(zip(scheduler.waiting, replies, strict=True))
    stats = BatchStats()
    while unfinished:
        started = perf_counter()
        is_decode_step = False
        for request, response in scheduler.step():
            reply = unfinished[request]
            reply.pieces.append(response.text)
            stats.generation_tokens += 1
            is_decode_step = response.generation_tokens > 1  # Prefills come last, so a step that ends one is not.
            if response.token in request.settings.eos_ids:
                continue
            reply.tokens.append(response.token)
            if with_logprobs:
                reply.logprobs.append(float(response.logprobs[response.token]))
        if is_decode_step:
            stats.generation_steps += 1
            stats.decode_time += perf_counter() - started
        else:
            stats.prompt_time += perf_counter() - started

        for request in scheduler.finished():
            request.raise_if_failed()
            request.update_prompt_cache()
            stats.prompt_tokens += len(request.prompt)
            scheduler.remove(request)
            del unfinished[request]  # This frees its KV cache.
    return replies, stats


def _print_speed(stats: BatchStats) -> None:
    print(f"[batch_generate] Prompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.3f} tokens-per-sec")
    print(f"[batch_generate] Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.3f} tokens-per-sec")
    print(f"[batch_generate] Peak memory: {stats.peak_memory:.3f} GB")
