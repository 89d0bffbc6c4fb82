"""The one decode loop. Plain decoding is a tree of one node, and a single user is a list of one."""

from collections.abc import Generator, Sequence

import mlx.core as mx

from mlx_spec.engine.context import Context
from mlx_spec.engine.generation import Generation, Pick
from mlx_spec.engine.protocols import Target
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.stream import engine_stream


def advance(target: Target, generations: Sequence[Generation]) -> Generator[tuple[Generation, Pick], None, None]:
    """One round: draft, verify, accept, commit.

    Tokens are accepted as they are taken from the iterator. So if it is closed early, or a generation's
    `finish_reason` is set between two tokens, the state holds exactly what was taken.
    """
    with engine_stream():
        requests = [generation.draft() for generation in generations]
        results = target.verify(requests)
        mx.eval(list(map(Generation.receive, generations, requests, results)))
    try:
        for generation in generations:
            while True:
                with engine_stream():
                    pick = generation.accept()
                if pick is None:
                    break
                yield generation, pick
    finally:
        with engine_stream():
            for generation in generations:
                generation.commit()


def prefill(target: Target, context: Context, tokens: Sequence[int], step_size: int) -> None:
    """Commit `tokens` without picking a token after them."""
    for first in range(0, len(tokens), step_size):
        chunk = Tree.chain(tokens[first : first + step_size])
        with engine_stream():
            (verified,) = target.verify([context.request(chunk, scored=0)])
            mx.eval(verified.logits)
            context.commit(chunk, verified, range(len(chunk)))
