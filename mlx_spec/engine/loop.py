"""The one decode loop. Plain decoding is a tree of one node, and a single user is a list of one."""

from collections.abc import Generator, Sequence
from time import perf_counter

import mlx.core as mx

from mlx_spec.engine.protocols import Target
from mlx_spec.engine.sequence import Generation, SampledToken
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.engine.tree_size.policy import cut_trees
from mlx_spec.kernels.stream import engine_stream


def advance(
    target: Target, generations: Sequence[Generation]
) -> Generator[tuple[Generation, SampledToken], None, None]:
    """One round: draft, verify, accept, commit.

    Tokens are accepted as they are taken from the iterator. So if it is closed early, or a generation's
    `finish_reason` is set between two tokens, the state holds exactly what was taken. If a generation's own
    steps fail, it ends with that as its `error`, and the others go on.
    """
    trees: list[Tree] = []
    with engine_stream(), target.backend.running_round(lambda: sum(map(len, trees))):
        trees += _draft(generations)
        _verify(target, generations, trees)
    try:
        for generation in generations:
            while (pick := _accept(generation)) is not None:
                yield generation, pick
    finally:
        with engine_stream():
            for generation in generations:
                generation.commit()


def _draft(generations: Sequence[Generation]) -> list[Tree]:
    trees = {}
    for generation in generations:
        started = perf_counter()
        trees[generation] = Tree.chain(generation.tokens[-1:])
        with generation.ending_on_error():
            trees[generation] = generation.propose()
        seconds, policy = perf_counter() - started, generation.policy
        if generation.generated:
            generation.draft_seconds += seconds
            if policy is not None and policy.effort > 1:
                policy.costs.record_draft(policy.effort, seconds)
    # A chunk of a prompt is left out of the reckoning: its rows cost less than a tree's, and are soon gone.
    if chosen := {g: g.policy for g in generations if g.policy is not None and g.generated}:
        others = sum(len(tree) for g, tree in trees.items() if g.generated and g not in chosen)
        trees |= zip(chosen, cut_trees(list(chosen.values()), [trees[g] for g in chosen], others), strict=True)
    return list(trees.values())


def _verify(target: Target, generations: Sequence[Generation], trees: list[Tree]) -> None:
    started = perf_counter()
    requests = list(map(Generation.request, generations, trees))
    mx.eval(list(map(Generation.receive, generations, requests, target.verify(requests))))
    seconds = perf_counter() - started
    for generation in generations:
        generation.verify_seconds += seconds * bool(generation.generated)
    policy = next((generation.policy for generation in generations if generation.policy), None)
    if policy is not None and all(generation.generated for generation in generations):
        policy.costs.record_verify(sum(map(len, trees)), seconds)


def _accept(generation: Generation) -> SampledToken | None:
    with engine_stream(), generation.ending_on_error():
        return generation.accept()
    return None


def prefill(target: Target, context: SequenceState, tokens: Sequence[int], step_size: int) -> None:
    """Commit `tokens` without picking a token after them."""
    for first in range(0, len(tokens), step_size):
        chunk = Tree.chain(tokens[first : first + step_size])
        with engine_stream(), target.backend.running_round(chunk.__len__):
            (verified,) = target.verify([context.request(chunk, scored=0)])
            mx.eval(verified.logits)
            context.commit(chunk, verified, range(len(chunk)))
