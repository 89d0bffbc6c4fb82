"""Compiles and races a model's kernels at load, so that the first reply does not wait for them."""

from itertools import cycle

import mlx.core as mx

from mlx_spec.drafters.small_model import SmallModelDrafter
from mlx_spec.engine.protocols import DraftRequest, Target, VerifyInput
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
# The size and the depth of each draft. Shallow trees have wide waves, and they occur as a reply nears its limit.
SHALLOW_DRAFTS = [(7, 5), (5, 4), (5, 3), (4, 2), (6, 2), (10, 2), (18, 2), (32, 2)]
DRAFTS = [(size, size - 1) for size in DRAFT_BUDGETS[1:]] + SHALLOW_DRAFTS
SAMPLING = SamplingParams(temperature=1.0)


def warm_up(model: Model) -> None:
    """Meet every shape that a reply can have. Most passes are only built, since that is when a kernel compiles."""
    backend = model.target.backend
    if not backend.compiles_kernels:
        return
    targets = [model.target]
    if model.speculator is not None and isinstance(model.speculator.stepper, SmallModelDrafter):
        targets.append(model.speculator.stepper.model)
    with engine_stream():
        for target in targets:
            with target.backend.warming_up():
                for rows in ROWS:
                    _build_passes(target, rows)
        _run_pass_and_drafts(model)
        mx.clear_cache()


def _build_passes(target: Target, rows: int) -> None:
    """Build the passes over a chain and over a tree of so many rows, with a short and with a long accepted path."""
    chain = Tree.chain([0] * rows)
    fork = Tree(chain.tokens, [*chain.parents[:-1], 0], chain.logprobs)  # the last node is a child of the root
    for tree in (chain, fork) if rows > 2 else (chain,):
        cache = target.make_cache()
        if tree is fork and not cache.may_branch(rows):
            continue
        (verified,) = target.verify([VerifyInput(cache, tree, rows)])
        cache.commit(range(rows if tree is chain else 1))
    logits = mx.zeros(verified.logits.shape, verified.logits.dtype)
    target.backend.sample(logits, SAMPLING, SAMPLING.keys(range(rows)))


def _run_pass_and_drafts(model: Model) -> None:
    """Run one real pass, which also brings the weights into the GPU's memory, and then make each of the drafts."""
    context = SequenceState(model.target, model.speculator)
    tree = Tree.chain([0, 0])
    (verified,) = model.target.verify([context.request(tree, scored=1)])
    mx.eval(verified.logits)
    context.commit(tree, verified, [0, 1])
    if context.draft is None:
        return
    tokens = [0, 0, model.vocab_size - 1]  # the last is so rare that it has to be added to a draft vocabulary
    for (size, depth), accepted in zip(DRAFTS, cycle([*ROWS, PREFILL_ROWS]), strict=False):
        context.draft.propose(tokens, DraftRequest(size, depth, len(tokens), SAMPLING))
        tokens += [0] * accepted
        if verified.aux_hidden is not None and verified.final_hidden is not None:
            rows = mx.zeros((accepted,), mx.int32)
            context.draft.observe(verified.aux_hidden[rows], verified.final_hidden[rows])
