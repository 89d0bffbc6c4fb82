"""Compiles and autotunes a model's Metal kernels at load, so that the first reply does not wait for them."""

from dataclasses import replace
from itertools import cycle

import mlx.core as mx

from mlx_spec.drafters.dflash_drafter import DFlashDrafter
from mlx_spec.drafters.small_model import SmallModelDrafter
from mlx_spec.engine.protocols import DraftInput, DraftRequest, Target, VerifyInput
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.engine.tree_size.policy import DRAFT_BUDGETS
from mlx_spec.kernels.metal.dispatcher import ROW_BUCKETS
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model

# MLX compiles a kernel anew when an input has fewer than 8 elements, so all the small sizes are included.
ROWS = sorted({*range(1, 9), 12, 24, *ROW_BUCKETS})
PREFILL_ROWS = 128
# Each draft is a size and a depth. Shallow trees have wide expansion steps, and occur as a reply nears its limit.
SHALLOW_DRAFTS = [(7, 5), (5, 4), (5, 3), (4, 2), (6, 2), (10, 2), (18, 2), (32, 2)]
DRAFTS = [(size, size - 1) for size in DRAFT_BUDGETS[1:]] + SHALLOW_DRAFTS
SAMPLING = SamplingParams(temperature=1.0)


def warm_up(model: Model) -> None:
    """Go through every shape that a reply can have. Most passes are only built, since that is when kernels compile."""
    if not model.target.backend.compiles_kernels:
        return
    targets = [model.target]
    if isinstance(model.trained_drafter, SmallModelDrafter):
        targets.append(model.trained_drafter.model)
    with engine_stream():
        for target in targets:
            with target.backend.warming_up():
                for rows in ROWS:
                    _build_passes(target, rows)
        _run_pass_and_drafts(model)
        drafter = model.trained_drafter
        if isinstance(drafter, DFlashDrafter) and drafter.vocabulary is not None:
            # For text that the draft vocabulary does not suit, the drafter uses the target's whole LM head.
            _run_pass_and_drafts(replace(model, trained_drafter=replace(drafter, vocabulary=None)))
        mx.clear_cache()


def _build_passes(target: Target, rows: int) -> None:
    """Build a pass over a chain with a long accepted path, one over a tree with a short path, and the sampling."""
    chain = Tree.chain([0] * rows)
    cache = target.make_cache()
    (output,) = target.verify([VerifyInput(cache, chain, scored=rows)])
    cache.commit(range(rows))

    cache = target.make_cache()
    if rows > 2 and cache.may_branch(rows):
        branched = Tree(chain.tokens, [*chain.parents[:-1], 0], chain.logprobs)  # The last node is a child of the root.
        (output,) = target.verify([VerifyInput(cache, branched, scored=rows)])
        cache.commit(range(1))

    logits = mx.zeros(output.logits.shape, output.logits.dtype)
    target.backend.sample(logits, SAMPLING, SAMPLING.keys(range(rows)))


def _run_pass_and_drafts(model: Model) -> None:
    """Run one real pass, which also brings the weights into the GPU's memory, and then make each of the drafts."""
    state = SequenceState(model.target, model.default_drafter)
    tree = Tree.chain([0, 0])
    (output,) = model.target.verify([state.verify_input(tree, scored=1)])
    mx.eval(output.logits)
    state.commit(tree, output, [0, 1])
    if state.drafter is None or state.draft_state is None:
        return
    tokens = [0, 0, model.vocab_size - 1]  # The last is so rare that it has to be added to a draft vocabulary.
    for (size, depth), accepted in zip(DRAFTS, cycle([*ROWS, PREFILL_ROWS]), strict=False):
        request = DraftRequest(size, depth, position=len(tokens), sampling=SAMPLING)
        (pending,) = state.drafter.submit([DraftInput(state.draft_state, tokens, request)])
        pending.wait()
        tokens += [0] * accepted
        if output.aux_hidden is not None and output.final_hidden is not None:
            rows = mx.zeros((accepted,), mx.int32)
            state.draft_state.observe(output.aux_hidden[rows], output.final_hidden[rows])
