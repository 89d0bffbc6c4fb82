"""The one decode loop: draft, verify, accept, commit.

Plain decoding is a tree of one node, a prefill chunk is a chain, and a single user is a batch of one.
"""

from collections.abc import Generator
from time import perf_counter

import mlx.core as mx

from mlx_spec.engine.protocols import Target
from mlx_spec.engine.sequence import SampledToken, Sequence
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.engine.tree_size.policy import cut_trees
from mlx_spec.kernels.stream import engine_stream


def run_round(target: Target, sequences: list[Sequence]) -> Generator[tuple[Sequence, SampledToken], None, None]:
    """Advance all `sequences` by one pass of the target, and yield each new token with its sequence.

    A token is accepted only when it is taken from the generator. So if the generator is closed early, or a sequence's
    `finish_reason` is set between two tokens, the state holds exactly the tokens that were taken.

    If drafting or accepting fails for one sequence, it ends with the exception as its `error`, and the others go on. An
    exception in the pass or in a commit is raised, and spoils all sequences of the round.
    """
    trees: list[Tree] = []
    with engine_stream(), target.backend.running_round(lambda: _count_rows(trees)):
        trees = _draft(sequences)
        _verify(target, sequences, trees)
    try:
        for sequence in sequences:
            while (sampled := _accept(sequence)) is not None:
                yield sequence, sampled
    finally:
        with engine_stream():
            for sequence in sequences:
                sequence.commit()


def _draft(sequences: list[Sequence]) -> list[Tree]:
    """Return the tree to verify for each sequence."""
    trees = [_propose(sequence) for sequence in sequences]

    # The trees of automatic size compete for the rows of the pass. Prefill chunks are left out of that calculation,
    # because their rows cost less than a tree's and are soon gone.
    indices = []
    policies = []
    fixed_rows = 0
    for index, sequence in enumerate(sequences):
        if not sequence.is_decoding:
            continue
        if sequence.policy is None:
            fixed_rows += len(trees[index])
        else:
            indices.append(index)
            policies.append(sequence.policy)
    if policies:
        cut = cut_trees(policies, [trees[index] for index in indices], fixed_rows)
        for index, tree in zip(indices, cut, strict=True):
            trees[index] = tree
    return trees


def _propose(sequence: Sequence) -> Tree:
    """Return one sequence's draft, and record how long it took."""
    started = perf_counter()
    tree = Tree.chain(sequence.tokens[-1:])  # If drafting fails, the sequence ends, but the pass needs its row.
    with sequence.ending_on_error():
        tree = sequence.propose()
    seconds = perf_counter() - started
    if sequence.is_decoding:
        sequence.draft_seconds += seconds
        policy = sequence.policy
        if policy is not None and policy.draft_budget > 1:
            policy.costs.record_draft(policy.draft_budget, seconds)
    return tree


def _verify(target: Target, sequences: list[Sequence], trees: list[Tree]) -> None:
    """Run the target once over all trees, wait for the result, and record how long it took."""
    started = perf_counter()
    inputs = [sequence.verify_input(tree) for sequence, tree in zip(sequences, trees, strict=True)]
    outputs = target.verify(inputs)
    results = []
    for sequence, verify_input, output in zip(sequences, inputs, outputs, strict=True):
        results.append(sequence.sample_tree(verify_input, output))
    mx.eval(results)
    seconds = perf_counter() - started

    for sequence in sequences:
        if sequence.is_decoding:
            sequence.verify_seconds += seconds
    policies = [sequence.policy for sequence in sequences if sequence.policy is not None]
    if policies and all(sequence.is_decoding for sequence in sequences):
        policies[0].costs.record_verify(_count_rows(trees), seconds)  # All policies of a model share their costs.


def _accept(sequence: Sequence) -> SampledToken | None:
    with engine_stream(), sequence.ending_on_error():
        return sequence.accept()
    return None  # The sequence has ended with an error.


def _count_rows(trees: list[Tree]) -> int:
    return sum(len(tree) for tree in trees)


def prefill(target: Target, state: SequenceState, tokens: list[int], step_size: int) -> None:
    """Commit `tokens` to `state` in chunks of `step_size`, without sampling a token after them."""
    for start in range(0, len(tokens), step_size):
        chunk = Tree.chain(tokens[start : start + step_size])
        with engine_stream(), target.backend.running_round(chunk.__len__):
            (output,) = target.verify([state.verify_input(chunk, scored=0)])
            mx.eval(output.logits)
            state.commit(chunk, output, range(len(chunk)))
