"""The drafting half of rejection sampling. `engine/rejection.py` is the accepting half."""

import mlx.core as mx
import numpy as np

from mlx_spec.drafters.builder import Candidate, PerDepthScorer, Scorer, grow
from mlx_spec.engine.tree import DraftDistribution, Origin
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import ExpansionStep
from mlx_spec.kernels.sampling import log_softmax


def sample_chain(
    backend: Backend, root_token: int, scorer: Scorer, temperature: float, rng: np.random.Generator
) -> Candidate:
    """Sample a chain from the drafter, and return its root. Each node records the distribution that it came from."""
    per_node = scorer.per_node() if isinstance(scorer, PerDepthScorer) else scorer
    distributions = []

    def score(step: ExpansionStep, parents: mx.array | None) -> tuple[mx.array, mx.array]:
        # The builder follows the best child. With Gumbel noise added, the best child is a sample.
        ids, logprobs = per_node.score(step, parents)
        tempered = log_softmax(logprobs[0] / temperature)
        distributions.append((ids[0], tempered))
        noise = mx.array(rng.gumbel(size=(1, per_node.pool_size)), mx.float32)
        return ids, log_softmax(tempered + noise)

    size = per_node.max_depth + 1
    root = grow(backend, root_token, per_node._replace(score=score), size, exhaustive=False, chain=True)
    mx.eval(distributions)
    node = root
    for ids, logprobs in distributions:
        if node.children:
            node = node.children[0]
        probabilities = np.exp(np.array(logprobs, np.float64))
        node.origin = Origin(distribution=DraftDistribution(np.array(ids), probabilities))
    return root
