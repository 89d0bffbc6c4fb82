"""Chooses the tokens of a trained pair's draft vocabulary."""

import numpy as np

MIN_DRAFT_VOCABULARY = 8192  # tokens
DRAFT_VOCABULARY_SHARE = 1 / 6  # of the target's vocabulary


def choose_draft_vocabulary(token_mass: np.ndarray, earlier_vocabulary: list[int]) -> list[int]:
    """Return the most common tokens in order, or an empty list if the draft vocabulary would be the whole vocabulary.

    Args:
        token_mass: `[vocabulary]`, how common each token was in this run's replies.
        earlier_vocabulary: The draft vocabulary of the pair that the run started from, the most common token first.
    """
    vocab_size = len(token_mass)
    size = max(MIN_DRAFT_VOCABULARY, int(DRAFT_VOCABULARY_SHARE * vocab_size))
    if size >= vocab_size:
        return []
    shares = token_mass / token_mass.sum()
    # Only the order of the earlier vocabulary is known. Zipf's law turns it into shares, which add about half as much
    # mass again.
    shares[earlier_vocabulary] += 0.05 / (10 + np.arange(len(earlier_vocabulary)))
    # Among the tokens that were never seen, those with low ids tend to be more common.
    shares += 0.005 / (100 + np.arange(vocab_size))
    return np.argsort(-shares, kind="stable")[:size].tolist()
