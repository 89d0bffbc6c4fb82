"""The repetition, presence and frequency penalties and `logit_bias`, for all nodes of a tree at once.

They give each node what mlx-lm's logits processors of those names would give it. The host knows the path to every
node, so it lists the logits to change, and nothing has to be read back from the device.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

DEFAULT_CONTEXT_SIZE = 20  # as in mlx-lm


@dataclass(frozen=True)
class Penalties:
    """The fields are the arguments of mlx-lm's `make_logits_processors`. A context size of 0 means the whole text.

    The presence and frequency penalties see no token before `reply_start`. In mlx-lm, that is 0.
    """

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    repetition_context_size: int = DEFAULT_CONTEXT_SIZE
    presence_penalty: float = 0.0
    presence_context_size: int = DEFAULT_CONTEXT_SIZE
    frequency_penalty: float = 0.0
    frequency_context_size: int = DEFAULT_CONTEXT_SIZE
    reply_start: int = 0

    def apply(self, logits: mx.array, history: Sequence[int], paths: Sequence[Sequence[int]]) -> mx.array:
        """Return `logits [rows, V]` with the bias and the penalties applied.

        Args:
            logits: The logits of some nodes.
            history: The prompt and the reply so far.
            paths: For each row, the draft tokens that lead from the end of `history` to its node.
        """
        vocab_size = logits.shape[1]
        if self.logit_bias:
            biases = mx.array(list(self.logit_bias.values()))
            logits = logits.at[:, mx.array(list(self.logit_bias))].add(biases)
        flat = logits.flatten()
        if self.repetition_penalty not in (0, 1):  # As in mlx-lm, 0 switches it off.
            indices = _recent_tokens(history, paths, self.repetition_context_size, vocab_size, keeps_repeats=False)
            seen = flat[indices]
            flat[indices] = mx.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        counted = history[self.reply_start :] if self.reply_start else history
        if self.presence_penalty:
            indices = _recent_tokens(counted, paths, self.presence_context_size, vocab_size, keeps_repeats=False)
            flat[indices] = flat[indices] - self.presence_penalty
        if self.frequency_penalty:
            # One subtraction for each occurrence rounds alike, whether a token is in the history or in a path.
            indices = _recent_tokens(counted, paths, self.frequency_context_size, vocab_size, keeps_repeats=True)
            flat = flat.at[indices].subtract(self.frequency_penalty)
        return flat.reshape(logits.shape)


def _recent_tokens(
    history: Sequence[int], paths: Sequence[Sequence[int]], context_size: int, vocab_size: int, keeps_repeats: bool
) -> mx.array:
    """Return the last `context_size` tokens of each row's text, as indices into the flattened logits.

    Without `keeps_repeats`, a whole history is listed with each of its tokens once, which is far shorter.
    """
    recent = np.array(history[-context_size:], np.int32)
    if context_size == 0 and not keeps_repeats:
        recent = np.unique(recent)
    indices = []
    for row, path in enumerate(paths):
        text = np.concatenate([recent, np.array(path, np.int32)])
        indices.append(text[-context_size:] + row * vocab_size)
    return mx.array(np.concatenate(indices))
