"""The accepting half of rejection sampling (Leviathan et al., 2023). `drafters/rejection.py` is the drafting half.

It is used only with `acceptance="rejection"`. By default a draft token is accepted if the target samples that token.
"""

import numpy as np

from mlx_spec.engine.tree import DraftDistribution, Origin


def accept_or_resample(probabilities: np.ndarray, proposal: tuple[int, Origin] | None, rng: np.random.Generator) -> int:
    """Return a token that is distributed as the target's `probabilities`.

    A draft token `x` that was sampled from `q` is accepted with probability `min(1, p(x) / q(x))`. If it is rejected,
    the token is sampled from `max(0, p - q)`.

    Args:
        probabilities: The target's distribution `p`, of shape `[V]`. It is overwritten.
        proposal: The draft token and its origin, if there is one.
        rng: The sequence's random generator.
    """
    if proposal is not None:
        token, origin = proposal
        draft = origin.distribution
        if draft is None:  # Prompt lookup does not sample, so its token had probability 1.
            draft = DraftDistribution(np.array([token]), np.ones(1))
        draft_probability = draft.probabilities[draft.tokens == token].sum()
        if rng.random() * draft_probability < probabilities[token]:
            return token
        probabilities[draft.tokens] = np.maximum(probabilities[draft.tokens] - draft.probabilities, 0)
    cumulative = np.cumsum(probabilities)
    token = int(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right"))
    return min(token, len(probabilities) - 1)
