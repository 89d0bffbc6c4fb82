"""A drafter's tokens per pass on stored replies. The target's picks are known, so it does not have to run."""

from collections.abc import Iterable
from pathlib import Path

import mlx.core as mx

from mlx_spec.drafters.proposal import Speculator
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.generation.repetition import is_looping
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.training.dataset import StoredReply

GREEDY = SamplingParams()


def tokens_per_pass(
    speculator: Speculator, paths: Iterable[Path], hidden: int, tree_size: int, sampling: SamplingParams = GREEDY
) -> float | None:
    """Over the replies that do not loop; if all do, over all. `sampling` is that with which they were written."""
    replies = [reply for reply in map(StoredReply.read, paths) if len(reply.label_ids) > 1]
    replies = [reply for reply in replies if not is_looping(reply.tokens[reply.first :].tolist())] or replies
    tokens = passes = 0
    while replies:
        reply = replies.pop()
        tokens += len(reply.label_ids) - 1
        passes += _passes(speculator, reply, hidden, DraftRequest(tree_size, tree_size - 1, sampling=sampling))
    return tokens / passes if passes else None


def _passes(speculator: Speculator, reply: StoredReply, hidden: int, wanted: DraftRequest) -> int:
    tokens, states = reply.tokens.tolist(), reply.states.astype(speculator.backend.dtype)
    mx.eval(states)
    state, seen, root, passes = speculator.start(), 0, reply.first, 0
    while root < len(tokens) - 1:
        state.observe(states[seen:root, :-hidden], states[seen:root, -hidden:])
        tree, seen, passes = state.propose(tokens[: root + 1], wanted._replace(position=root)), root, passes + 1
        node: int | None = 0
        while node is not None and root < len(tokens) - 1:
            root += 1
            node = tree.child(node, tokens[root])
    return passes
