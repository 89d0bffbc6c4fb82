"""Measures a drafter on stored replies. The target's tokens are known, so the target does not have to run."""

from collections.abc import Iterable
from pathlib import Path

import mlx.core as mx

from mlx_spec.engine.protocols import Drafter, DraftInput, DraftRequest, TreeTarget
from mlx_spec.generation.repetition import is_looping
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.model import Model
from mlx_spec.training.dataset import StoredReply

GREEDY = SamplingParams()


def tokens_per_pass(
    model: Model, paths: Iterable[Path], tree_size: int, sampling: SamplingParams = GREEDY
) -> float | None:
    """Return the tokens per pass that a model's trained drafter would have given on stored replies.

    Args:
        model: The model that wrote the replies, with the drafter to measure. Prompt lookup is not used.
        paths: The replies' files. Replies that loop are left out, unless all do.
        tree_size: The number of nodes in each draft.
        sampling: How the replies were sampled.

    Returns:
        None if the model has no trained drafter, or if no reply is longer than one token.
    """
    if model.trained_drafter is None or not isinstance(model.target, TreeTarget):
        return None
    replies = [reply for reply in map(StoredReply.read, paths) if reply.length > 1]
    if not all(map(_loops, replies)):
        replies = [reply for reply in replies if not _loops(reply)]
    request = DraftRequest(tree_size, tree_size - 1, sampling=sampling, chain=model.chains_only)
    tokens = 0
    passes = 0
    while replies:
        reply = replies.pop()  # Its hidden states are freed after its turn.
        tokens += reply.length - 1
        passes += _count_passes(model.trained_drafter, model.target, reply, request)
    return tokens / passes if passes else None


def _loops(reply: StoredReply) -> bool:
    return is_looping(reply.tokens[reply.start :].tolist())


def _count_passes(drafter: Drafter, target: TreeTarget, reply: StoredReply, request: DraftRequest) -> int:
    tokens = reply.tokens.tolist()
    states = reply.states.astype(target.backend.for_drafter().dtype)
    mx.eval(states)
    draft_state = drafter.start()
    observed = 0
    root = reply.start
    passes = 0
    while root < len(tokens) - 1:
        new_states = states[observed:root]
        draft_state.observe(new_states[:, : -target.hidden_size], new_states[:, -target.hidden_size :])
        observed = root
        (pending,) = drafter.submit([DraftInput(draft_state, tokens[: root + 1], request._replace(position=root))])
        tree = pending.wait()
        passes += 1
        node: int | None = 0
        while node is not None and root < len(tokens) - 1:
            root += 1
            node = tree.child(node, tokens[root])
    return passes
