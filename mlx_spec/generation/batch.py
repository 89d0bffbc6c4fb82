"""mlx-lm's `batch_generate`, with drafting."""

import time
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchResponse
from mlx_lm.generate_utils import BatchStats

from mlx_spec.engine.settings import whole_number
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.options import check_model
from mlx_spec.generation.request import Request
from mlx_spec.generation.scheduler import Scheduler
from mlx_spec.model import Model
from mlx_spec.targets.mlx_lm_caches import copied


def batch_generate(
    model: Model,
    tokenizer: Any,
    prompts: Sequence[Any],
    prompt_caches: Sequence[list[Any]] | None = None,
    max_tokens: int | Sequence[int] = 128,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    *,
    completion_batch_size: int = 32,
    prefill_batch_size: int = 8,
    **options: Any,
) -> Any:
    """Reply to all `prompts` in shared rounds. Each reply is the one that `generate` gives with the same `options`.

    The result is mlx-lm's: `texts` and `stats`, and on request `caches`, `token_ids` and `logprobs`.
    `prompt_caches` are left as they are.
    """
    check_model(model)
    limits = [max_tokens] * len(prompts) if not isinstance(max_tokens, Sequence) else list(max_tokens)
    if isinstance(prompts, str) or {len(limits), len(prompt_caches or prompts)} != {len(prompts)}:
        raise ArgumentError("Give a list of prompts, and as many max_tokens and prompt_caches if those are lists.")
    caches: list[Any] = [model.make_cache() if return_prompt_caches else None for _ in prompts]
    caches = [
        list(map(copied, given)) if given else new for given, new in zip(prompt_caches or caches, caches, strict=True)
    ]
    sizes = (
        whole_number("completion_batch_size", completion_batch_size, 1),
        whole_number("prefill_batch_size", prefill_batch_size, 1),
    )
    batch, stats, started = Scheduler(model, *sizes), BatchStats(), time.perf_counter()
    batch.waiting += (
        Request(model, tokenizer, prompt, limit, prompt_cache=cache, **options)
        for prompt, limit, cache in zip(prompts, limits, caches, strict=True)
    )
    outputs: dict[Request, tuple[list[str], list[int], list[float]]] = {reply: ([], [], []) for reply in batch.waiting}
    while len(batch):
        before, is_decoding = time.perf_counter(), False
        for reply, response in batch.step():
            pieces, tokens, logprobs = outputs[reply]
            pieces.append(response.text)
            stats.generation_tokens, is_decoding = stats.generation_tokens + 1, response.generation_tokens > 1
            if response.token not in reply.settings.eos_ids:
                tokens.append(response.token)
                logprobs += [float(response.logprobs[response.token])] if return_logprobs else []
        stats.generation_steps += is_decoding
        stats.decode_time += (time.perf_counter() - before) * is_decoding
        stats.prompt_time += (time.perf_counter() - before) * (not is_decoding)
        for reply in [reply for reply in batch.running if reply.generation.finish_reason]:
            if reply.generation.error is not None:
                raise reply.generation.error
            reply.finish()
            batch.remove(reply)
            stats.prompt_tokens += len(reply.prompt)
            del reply.generation  # and its cache with it
    stats.wall_time, stats.peak_memory = time.perf_counter() - started, mx.get_peak_memory() / 1e9
    if verbose:
        print(f"[batch_generate] Prompt: {stats.prompt_tokens} tokens, {stats.prompt_tps:.3f} tokens-per-sec")
        print(
            f"[batch_generate] Generation: {stats.generation_tokens} tokens, {stats.generation_tps:.3f} tokens-per-sec"
        )
        print(f"[batch_generate] Peak memory: {stats.peak_memory:.3f} GB")
    return BatchResponse(
        ["".join(pieces) for pieces, _, _ in outputs.values()],
        stats,
        caches if return_prompt_caches else None,
        [tokens for _, tokens, _ in outputs.values()] if return_token_ids else None,
        [logprobs for _, _, logprobs in outputs.values()] if return_logprobs else None,
    )
