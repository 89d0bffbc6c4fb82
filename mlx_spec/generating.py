"""The public functions that run a loaded model."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_spec.engine.context import Context
from mlx_spec.engine.loop import prefill
from mlx_spec.engine.protocols import Wanted
from mlx_spec.engine.response import GenerationResponse
from mlx_spec.engine.settings import Settings, checked_tree_size
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import ArgumentError
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model
from mlx_spec.reply import Reply, check_model, checked_tokens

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
        tree_size: Nodes verified in each round, the root included: 1 (plain decoding) to 64, or "auto".
        sampler, logits_processors, prompt_cache, prefill_step_size, prompt_progress_callback: As in mlx-lm.

    Raises:
        MlxSpecError: For a bad argument, at the call. It is a ValueError too.
    """
    return Reply(model, tokenizer, prompt, max_tokens, **options).stream()


def generate(model: Model, tokenizer: Any, prompt: Prompt, verbose: bool = False, **options: Any) -> str:
    """The whole text of `stream_generate`. With `verbose`, it is printed as it comes, and then the speed."""
    pieces = []
    for response in stream_generate(model, tokenizer, prompt, **options):
        pieces.append(response.text)
        if verbose:
            print(response.text, end="", flush=True)
    if verbose:
        print(f"\n{response.summary()}")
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
    speculator = replace(model.speculator, exact=True, lookup=model.speculator.dflash is None)
    with engine_stream():
        context = Context(model.target, speculator)
    prefill(model.target, context, tokens[:-1], Settings.prefill_step_size)
    if size == 1 or context.draft is None:
        return Tree.chain(tokens[-1:])
    with engine_stream():
        return context.draft.propose(tokens, Wanted(size, size - 1))
