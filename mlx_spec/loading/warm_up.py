"""Gets a model's Metal kernels ready at load, so that the first reply does not go without them.

Dry runs show which kernels the model needs. They only build graphs, and nothing of the model is computed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.ngrams.cache import LIKELIEST_TOKENS
from mlx_spec.engine.protocols import Drafter, DraftInput, DraftRequest, Target, VerifyInput
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.sampling import SamplingParams, with_temperature_first
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.loading.drafter_kinds import kind_of
from mlx_spec.model import Model

PREFILL_ROWS = 160  # more than any of our matmul kernels takes
SAMPLING = SamplingParams(temperature=0.7, top_p=0.8, top_k=20)


class _Draft(NamedTuple):
    size: int
    depth: int
    new_rows: int  # the target's hidden states that the drafter gets before it


# Between them, these passes and drafts need every kernel of a reply.
ROWS = (1, 8, 16, 32, PREFILL_ROWS)
DRAFTS = (_Draft(16, 15, PREFILL_ROWS), _Draft(2, 1, 1), _Draft(8, 7, 1), _Draft(32, 31, 32))
# These have the further shapes at which kernels are raced.
MORE_ROWS = (2, 3, 4)
MORE_DRAFTS = (_Draft(2, 1, 2), _Draft(3, 2, 3), _Draft(4, 3, 4), _Draft(8, 7, 8), _Draft(16, 15, 16))


def warm_up(model: Model, thoroughly: bool = False) -> None:
    """Compile and check the kernels of any reply, and race those that matter most, or with `thoroughly` all."""
    backend = model.target.backend
    if not backend.compiles_kernels:
        return
    targets = [model.target]
    drafters: Sequence[Drafter] = []
    if model.trained_drafter is not None:
        kind = kind_of(model.trained_drafter)
        targets += kind.warm_up_targets(model.trained_drafter)
        drafters = kind.warm_up_drafters(model.trained_drafter)

    for target in targets:
        for rows in ROWS + MORE_ROWS if thoroughly else ROWS:
            with engine_stream(), backend.dry_run():
                _build_pass(target, rows)
    for drafter in drafters:
        with engine_stream(), backend.dry_run():
            _build_drafts(model.target, drafter, DRAFTS + MORE_DRAFTS if thoroughly else DRAFTS)
    with engine_stream(gives_way=True):
        backend.prepare_kernels(thoroughly)
        if backend.exact:
            _build_pass(model.target, rows=1)  # This raises an error if a kernel cannot run.


def _build_pass(target: Target, rows: int) -> None:
    """Build a pass, over a tree if the target takes one, and the sampling."""
    tree = Tree.chain([0] * rows)
    cache = target.make_cache()
    if 2 < rows < PREFILL_ROWS and cache.may_branch(rows):
        tree = Tree(tree.tokens, [*tree.parents[:-1], 0], tree.logprobs)  # The last node is a child of the root.
    scored = 1 if rows == PREFILL_ROWS else rows
    (output,) = target.verify([VerifyInput(cache, tree, scored)])
    logits, sampling = with_temperature_first(output.logits, SAMPLING, target.backend.top_k)
    target.backend.sample(logits, sampling, sampling.keys(range(scored)))
    target.backend.top_k(output.logits, LIKELIEST_TOKENS)


def _build_drafts(target: Target, drafter: Drafter, drafts: Sequence[_Draft]) -> None:
    state = SequenceState(target, drafter)
    assert state.draft_state is not None
    (output,) = target.verify([state.verify_input(Tree.chain([0]), scored=1)])
    state.cache.commit([0])  # A drafter may read the target's cache.
    tokens = [0]
    for size, depth, new_rows in drafts:
        tokens += [0] * new_rows
        if output.aux_hidden is not None and output.final_hidden is not None:
            # Zeros stand in for the hidden states, because a drafter may evaluate what it is shown.
            hidden = [mx.zeros((new_rows, x.shape[1]), x.dtype) for x in (output.aux_hidden, output.final_hidden)]
            state.draft_state.observe(*hidden)
        request = DraftRequest(size, depth, position=len(tokens) - 1, sampling=SAMPLING)
        drafter.submit([DraftInput(state.draft_state, tokens, request, state.cache)])
