"""The one decode loop: draft, verify, accept, commit.

Plain decoding is a tree of one node, a prefill chunk is a chain, and a single user is a batch of one.

A GPU would be idle while the caller handles a round's tokens. So there a round queues the next round's first work
before it gives out any token: the next draft, or in plain decoding the whole next pass.
"""

from collections.abc import Generator, Mapping

import mlx.core as mx

from mlx_spec.engine.acceptance import SampledToken
from mlx_spec.engine.drafting import queue_drafts, read_trees
from mlx_spec.engine.protocols import NEWEST_STATE, Target, VerifyInput
from mlx_spec.engine.sequence import QueuedPass, Sequence
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.timing import WorkTimer
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.stream import engine_stream


def run_round(target: Target, sequences: list[Sequence]) -> Generator[tuple[Sequence, SampledToken], None, None]:
    """Advance all `sequences` by one pass of the target, and yield each new token with its sequence.

    A token is accepted only when it is taken from the generator. So if the generator is closed early, or a sequence's
    `finish_reason` is set between two tokens, the state holds no token that was not taken.

    If compressing the cache or accepting fails for one sequence, it ends with the exception as its `error`, and the
    others go on. A drafter's failure ends the sequences that it was drafting for. An exception in the pass or in a
    commit is raised, and spoils all sequences of the round.
    """
    trees: list[Tree] = []
    with engine_stream(), target.backend.running_round(lambda: sum(map(len, trees))):
        trees = _draft(target, sequences)
        _verify(target, sequences, trees)
        if target.backend.overlaps_python:
            _draft_ahead(target, sequences)
    try:
        for sequence in sequences:
            while (sampled := _accept(sequence)) is not None:
                yield sequence, sampled
    finally:
        with engine_stream():
            for sequence in sequences:
                sequence.commit()


def _draft(target: Target, sequences: list[Sequence]) -> list[Tree]:
    """Queue the drafts that the last round has not queued, and return the tree to verify for each sequence."""
    decoding = [sequence for sequence in sequences if sequence.is_decoding]
    texts = {sequence: sequence.tokens for sequence in decoding if sequence.queued_draft is None}
    queue_drafts(target.backend, texts)
    return read_trees(sequences)


def _draft_ahead(target: Target, sequences: list[Sequence]) -> None:
    """Queue the next round's drafts, on the assumption that the caller will take all of this round's tokens."""
    texts = {}
    for sequence in sequences:
        with sequence.ending_on_error():
            if sequence.error is None and (tokens := sequence.look_ahead()) is not None:
                texts[sequence] = tokens
    queue_drafts(target.backend, texts)


def _verify(target: Target, sequences: list[Sequence], trees: list[Tree]) -> None:
    """Run the target once over all trees, wait for its tokens, and record how long that took.

    A sequence whose pass was queued by the last round keeps that pass, which has only the root of its tree.
    """
    runs_ahead = _should_run_ahead(target, sequences, trees)
    inputs = {}
    for sequence, tree in zip(sequences, trees, strict=True):
        if not sequence.has_pass:
            with sequence.ending_on_error():  # This may encode an image, quantize the cache, or evict from it.
                inputs[sequence] = sequence.verify_input(tree)
    _queue_pass(target, inputs)
    sequences = [sequence for sequence in sequences if sequence.has_pass]
    timers = {sequence: sequence.queued_pass.timer for sequence in sequences if sequence.queued_pass is not None}
    results = [array for sequence in sequences for array in sequence.sample_tree(runs_ahead)]

    next_timer = None
    if runs_ahead:
        target.backend.submit(results)
        inputs = {}
        for sequence in sequences:
            with sequence.ending_on_error():
                if sequence.error is None:
                    inputs[sequence] = sequence.next_verify_input()
        next_timer = _queue_pass(target, inputs, submit=True)
    _wait(results, timers)
    if next_timer is not None:
        next_timer.restart()


def _should_run_ahead(target: Target, sequences: list[Sequence], trees: list[Tree]) -> bool:
    """Return whether to queue the next pass on this one's tokens before they are read, as mlx-lm does."""
    if not target.backend.overlaps_python or not target.can_run_ahead:
        return False
    return all(len(tree) == 1 for tree in trees) and all(sequence.may_run_ahead for sequence in sequences)


def _queue_pass(target: Target, inputs: Mapping[Sequence, VerifyInput], submit: bool = False) -> WorkTimer:
    """Build one pass over `inputs`, make it each sequence's `queued_pass`, and return its timer."""
    timer = WorkTimer(size=sum(len(part.tree) for part in inputs.values()))
    if not inputs:
        return timer
    with timer.running():
        outputs = target.verify(list(inputs.values()))
        if submit:
            target.backend.submit([output.logits for output in outputs])
    for (sequence, verify_input), output in zip(inputs.items(), outputs, strict=True):
        sequence.queued_pass = QueuedPass(verify_input, output, timer)
    return timer


def _wait(results: list[mx.array], timers: Mapping[Sequence, WorkTimer]) -> None:
    """Evaluate `results`, and record the time of each sequence's pass."""
    distinct_timers = list(dict.fromkeys(timers.values()))
    for timer in distinct_timers:
        timer.wait(results)
    for sequence, timer in timers.items():
        if sequence.is_decoding:
            sequence.verify_seconds += timer.seconds()
    policies = [sequence.policy for sequence in timers if sequence.policy is not None]
    if policies and len(distinct_timers) == 1 and all(sequence.is_decoding for sequence in timers):
        costs = policies[0].costs  # All policies of a model share their costs.
        (timer,) = distinct_timers
        costs.record_verify(timer.size, timer.seconds(estimate=costs.verify(timer.size)))


def _accept(sequence: Sequence) -> SampledToken | None:
    with engine_stream(), sequence.ending_on_error():
        return sequence.accept()
    return None  # The sequence has ended with an error.


def prefill(target: Target, state: SequenceState, tokens: list[int], step_size: int) -> None:
    """Commit `tokens` to `state` in chunks of at most `step_size`, without sampling a token after them."""
    start = 0
    while start < len(tokens):
        chunk = Tree.chain(tokens[start : start + state.rows_that_fit(step_size)])
        start += len(chunk)
        with engine_stream(), target.backend.running_round(chunk.__len__):
            scored = int(start == len(tokens) and NEWEST_STATE in state.target_layer_ids)
            (output,) = target.verify([state.verify_input(chunk, scored)])
            mx.eval(output.logits)
            state.commit(chunk, output, range(len(chunk)))
