"""The public functions that run a loaded model."""

from collections.abc import AsyncGenerator, Generator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_spec.engine.loop import prefill
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.engine.settings import SequenceSettings, checked_tree_size
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.asynchronous import in_thread
from mlx_spec.generation.options import check_model, checked_tokens
from mlx_spec.generation.request import Request
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.targets.mlx_lm_caches import leaves

Prompt = str | Sequence[int] | mx.array


def stream_generate(
    model: Model, tokenizer: Any, prompt: Prompt, max_tokens: int = 256, **options: Any
) -> Generator[GenerationResponse, None, None]:
    """Yield a response for each token. As in mlx-lm, no chat template is applied to `prompt`.

    Args:
        max_tokens: -1 for no limit but the model's context length.
        temperature, top_p, top_k, min_p: The default is greedy. Filters apply before temperature.
        seed: The same seed gives the same text, with any drafter and tree size. Random if omitted.
        stop: Strings that end the reply, and are left out of its text.
        json_schema: A dict or a Pydantic model, which the answer then follows.
        tools: The JSON schemas that the prompt offers, so that calls of them come back as `tool_calls`.
        logit_bias, repetition_penalty, presence_penalty, frequency_penalty: As in mlx-lm's `make_logits_processors`,
            and so are `repetition_context_size` and its two fellows.
        tree_size: Nodes verified in each round, the root included: 1 (plain decoding) to 64, or "auto".
        acceptance: "rejection" samples a chain by Leviathan's rule: the same distribution, but other text for a seed.
        sampler, logits_processors, prompt_cache, prefill_step_size, prompt_progress_callback, kv_bits, kv_group_size,
            quantized_kv_start, draft_model, num_draft_tokens: As in mlx-lm.

    Raises:
        MlxSpecError: For a bad argument, at the call. It is a ValueError too.
    """
    return Request(model, tokenizer, prompt, max_tokens, **options).stream()


def astream_generate(
    model: Model, tokenizer: Any, prompt: Prompt, max_tokens: int = 256, **options: Any
) -> AsyncGenerator[GenerationResponse, None]:
    """`stream_generate`, without blocking the event loop. A bad argument raises at the first response."""
    caches = options.get("prompt_cache")
    mx.eval(prompt, [cache.state for cache in leaves(caches)] if isinstance(caches, list) else [])  # in their thread
    return in_thread(lambda: stream_generate(model, tokenizer, prompt, max_tokens, **options))


def generate(model: Model, tokenizer: Any, prompt: Prompt, verbose: bool = False, **options: Any) -> str:
    """The whole text of `stream_generate`. With `verbose`, it is printed as it comes, and then the speed."""
    pieces, responses, rule = [], stream_generate(model, tokenizer, prompt, **options), "=" * 10
    if verbose:
        print(rule)
    for last in responses:
        pieces.append(last.text)
        if verbose:
            print(last.text, end="", flush=True)
    if verbose:  # scripts read these lines, so they are laid out as mlx-lm's are
        print(f"\n{rule}\nPrompt: {last.prompt_tokens} tokens, {last.prompt_tps:.3f} tokens-per-sec")
        print(f"Generation: {last.generation_tokens} tokens, {last.generation_tps:.3f} tokens-per-sec")
        print(f"Peak memory: {last.peak_memory:.3f} GB\nTokens per pass: {last.stats.tokens_per_pass:.2f}")
    return "".join(pieces)


def draft(model: Model, token_ids: Sequence[int] | mx.array, tree_size: int = 16) -> Tree:
    """The drafter's best tree of `tree_size` nodes, whose root is the last of `token_ids`.

    It shows the drafter alone, as it was published. Lookup takes part only if there is no other drafter.
    """
    check_model(model)
    tokens, size = checked_tokens(model, token_ids), checked_tree_size(tree_size, model.target.backend.tree_size)
    if model.speculator is None:
        raise ArgumentError("This model was loaded without a drafter. Give load() one, or lookup=True.")
    if len(tokens) < 2:
        raise ArgumentError("A draft needs at least two tokens: some context, and the root.")
    speculator = replace(model.speculator, exact=True, lookup=model.drafter is None)
    with engine_stream():
        context = SequenceState(model.target, speculator)
    prefill(model.target, context, tokens[:-1], SequenceSettings.prefill_step_size)
    if size == 1 or context.draft is None:
        return Tree.chain(tokens[-1:])
    with engine_stream():
        return context.draft.propose(tokens, DraftRequest(size, size - 1, chain=not context.cache.may_branch(size)))
