"""The public functions that run a loaded model on one prompt."""

import logging
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Unpack

import mlx.core as mx

from mlx_spec.engine.checks import checked_max_tokens
from mlx_spec.engine.loop import prefill
from mlx_spec.engine.ngrams.lookup import KnownText, Lookup
from mlx_spec.engine.protocols import DraftInput, DraftRequest
from mlx_spec.engine.settings import (
    DEFAULT_MAX_TOKENS,
    DEFAULT_PREFILL_STEP_SIZE,
    checked_tree_size,
)
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import ArgumentError
from mlx_spec.generation.asynchronous import in_thread
from mlx_spec.generation.open_streams import close_stream_on, owning
from mlx_spec.generation.request import Request
from mlx_spec.generation.resolve import Tokenizer, resolve
from mlx_spec.generation.response import GenerationResponse
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model, check_model
from mlx_spec.options import GenerationOptions
from mlx_spec.prompting.prompt import PromptInput, checked_tokens, prepare
from mlx_spec.targets.mlx_lm_caches import flatten_caches

logger = logging.getLogger(__name__)

VERBOSE_RULE = "=" * 10


def stream_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: PromptInput,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    **options: Unpack[GenerationOptions],
) -> Generator[GenerationResponse, None, None]:
    """Generate a reply to `prompt`, token by token.

    Args:
        model: A model from `load`.
        tokenizer: Its tokenizer.
        prompt: A list of messages, to which the chat template is applied. Or a string or token ids, which are
            continued as they are.
        max_tokens: The length at which the reply is cut, or -1 for no limit but the model's context length.
        temperature: The sampling temperature. The default, 0, is greedy decoding.
        top_p, top_k, min_p: Filters on the distribution. As in mlx-lm, they apply before the temperature.
        seed: The same seed gives the same text, with any drafter and tree size, except where rounding decides between
            two almost equally likely tokens. By default it is random.
        repetition_penalty, presence_penalty, frequency_penalty, logit_bias: As in mlx-lm's `make_logits_processors`.
        repetition_context_size, presence_context_size, frequency_context_size: How many of the latest tokens each
            penalty looks at. The default is 20.
        sampling_rules: With "vllm", the temperature and top-k come before top-p, and the presence and frequency
            penalties count the whole reply and nothing else. The default is "mlx-lm".
        stop: Strings that end the reply. They are left out of its text.
        json_schema: A dict, or a type such as a Pydantic model, a dataclass or `list[int]`. The answer is then JSON
            that follows it, and the last response has it as `parsed`. With messages, the model is shown the schema.
        tools: JSON schemas, or functions with type hints. Calls of them come back as `tool_calls`. A prompt that is
            not messages has to offer them itself.
        tool_choice: "auto", "none", "required", or the name of the one tool that the reply must call.
        parallel_tool_calls: With False, the reply ends at its first call.
        prediction: A text that much of the reply is expected to repeat. The n-gram cache drafts from it.
        tree_size: The number of nodes to verify in each round, the root included. It is from 1 (plain decoding) to
            64. The default, "auto", chooses the fastest size in each round.
        acceptance: "rejection" drafts chains, and accepts them by rejection sampling. That keeps the distribution,
            but the text for a seed then depends on the drafter. The default is "exact".
        kv_budget: Keep only about this many positions in the KV cache, those that TriAttention finds most important.
            This changes the text once the sequence is longer than that. By default all are kept.
        thinking_budget: End the model's reasoning after this many tokens, so that it answers.
        max_image_tokens: Scale each image down to at most this many tokens, or to the model's least size. By default
            the model decides, up to 2,048.
        enable_thinking, reasoning_effort, chat_template_args: For messages, these set the chat template's variables.
        sampler, logits_processors, prompt_cache, prefill_step_size, prompt_progress_callback, kv_bits, kv_group_size,
            quantized_kv_start, max_kv_size, draft_model, num_draft_tokens: As in mlx-lm's `stream_generate`.

    Returns:
        A generator that yields a `GenerationResponse` for each token.

    Raises:
        MlxSpecError: For a bad argument, at the call itself. The error is a `ValueError` too.
    """
    prompt_cache = options.get("prompt_cache")
    close_stream_on(prompt_cache)
    resolved = resolve(model, tokenizer, options, {"max_tokens": checked_max_tokens(max_tokens)})
    request = Request(prepare(prompt, resolved), resolved)
    return owning(prompt_cache, run_alone(request))


def astream_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: PromptInput,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    **options: Unpack[GenerationOptions],
) -> AsyncGenerator[GenerationResponse, None]:
    """Do what `stream_generate` does, without blocking the event loop.

    Args:
        model, tokenizer, prompt, max_tokens, options: As for `stream_generate`.

    Returns:
        An async generator of responses. A bad argument raises when the first response is awaited.
    """
    # A lazy array can be evaluated only on the thread that made it.
    mx.eval(prompt)
    prompt_cache = options.get("prompt_cache")
    if isinstance(prompt_cache, list):
        mx.eval([cache.state for cache in flatten_caches(prompt_cache)])
    return in_thread(lambda: stream_generate(model, tokenizer, prompt, max_tokens, **options))


def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: PromptInput,
    verbose: bool = False,
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    **options: Unpack[GenerationOptions],
) -> str:
    """Generate a whole reply to `prompt`.

    Args:
        model, tokenizer, prompt, max_tokens, options: As for `stream_generate`.
        verbose: Print the text as it comes, and then the speed.

    Returns:
        The text of the reply.
    """
    responses = stream_generate(model, tokenizer, prompt, max_tokens, **options)
    if verbose:
        print(VERBOSE_RULE)
    pieces = []
    for response in responses:
        pieces.append(response.text)
        if verbose:
            print(response.text, end="", flush=True)
    if verbose:
        _print_speed(response)
    has_ended_at_once = response.generation_tokens == 1 and response.finish_reason == "stop" and not any(pieces)
    if has_ended_at_once and isinstance(prompt, str):
        logger.warning("The reply is empty. To ask a chat model a question, give a list of messages and not a string.")
    return "".join(pieces)


def _print_speed(last: GenerationResponse) -> None:
    """Print a reply's statistics. Scripts read these lines, so they are laid out as mlx-lm's are."""
    print()
    print(VERBOSE_RULE)
    print(f"Prompt: {last.prompt_tokens} tokens, {last.prompt_tps:.3f} tokens-per-sec")
    print(f"Generation: {last.generation_tokens} tokens, {last.generation_tps:.3f} tokens-per-sec")
    print(f"Peak memory: {last.peak_memory:.3f} GB")
    print(f"Tokens per pass: {last.stats.tokens_per_pass:.2f}")


def draft(model: Model, token_ids: Sequence[int] | mx.array, tree_size: int = 16) -> Tree:
    """Show what the model's drafter would propose after some text.

    The drafter runs as it was published: with its whole block and vocabulary, and without sampling noise. The
    n-gram cache takes part only if there is no trained drafter.

    Args:
        model: A model from `load`.
        token_ids: The text so far, at least two tokens. The last is the root of the tree.
        tree_size: The number of nodes, the root included.

    Returns:
        The drafter's best tree of that size.
    """
    check_model(model)
    tokens = checked_tokens(token_ids, model.vocab_size, model.context_length)
    size = checked_tree_size(tree_size, auto=model.target.backend.first_draft_budget)
    drafter = model.default_drafter
    if drafter is None:
        raise ArgumentError("This model was loaded without a drafter. Give load() one, or lookup=True.")
    if len(tokens) < 2:
        raise ArgumentError("A draft needs at least two tokens: some context, and the root.")
    with engine_stream():
        state = SequenceState(model.target, drafter)
    prefill(model.target, state, tokens[:-1], DEFAULT_PREFILL_STEP_SIZE)
    if size == 1 or state.draft_state is None:
        return Tree.chain(tokens[-1:])
    chain = model.chains_only or not state.cache.may_branch(size)
    lookup = Lookup(model.ngrams, KnownText(tokens), SamplingParams()) if model.trained_drafter is None else None
    with engine_stream():
        request = DraftRequest(size, size - 1, chain=chain, lookup=lookup, as_published=True)
        (pending,) = drafter.submit([DraftInput(state.draft_state, tokens, request, state.cache)])
        return pending.wait()
