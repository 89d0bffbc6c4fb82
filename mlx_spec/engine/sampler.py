"""The target's token at a node of the accepted path."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_spec.engine.settings import SequenceSettings
from mlx_spec.engine.tree import Origin
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.sampling import SamplingParams, filtered, log_softmax


class Sampler:
    """Unless the caller's functions take part, all nodes are picked at once, before the path is known."""

    def __init__(self, settings: SequenceSettings, backend: Backend) -> None:
        self._settings, self._backend, sampling = settings, backend, settings.sampling
        self.guide = settings.guide  # where the grammar stands, after the last token
        rejects = settings.rejection and sampling.temperature > 0
        self.dice = np.random.default_rng(sampling.seed % 2**64) if rejects else None
        self.picks_ahead = settings.sampler is None and not settings.logits_processors and not rejects
        # Without filters, a pick that the grammar allows is the pick among the tokens that it allows.
        unfiltered = SamplingParams(sampling.temperature, seed=sampling.seed)
        self._trusts_ahead = sampling.temperature == 0 or sampling == unfiltered

    def sample(self, logits: mx.array, positions: Sequence[int]) -> mx.array:
        sampling = self._settings.sampling
        if sampling.temperature == 0:
            return self._backend.argmax(logits)
        return self._backend.sample(logits, sampling, sampling.keys(positions))

    def stands(self, token: int) -> bool:
        """Whether a token that was picked ahead may be taken."""
        return self.guide is None or (self._trusts_ahead and self.guide.allows(token))

    def pick(
        self, logits: mx.array, history: list[int], position: int, proposal: tuple[int, Origin] | None
    ) -> tuple[int, mx.array]:
        """From one row of logits. Returns them too, as the processors and the grammar left them."""
        for processor in self._settings.logits_processors:
            logits = processor(mx.array(history), logits)
        if self.guide is not None:
            logits = self.guide.restrict(logits)
        if self.dice is not None:
            chances = log_softmax(filtered(logits, self._settings.sampling) / self._settings.sampling.temperature)
            return accept_or_redraw(np.exp(np.array(chances[0], np.float64)), proposal, self.dice), logits
        if self._settings.sampler is None:
            token = self.sample(logits, [position])
        else:
            token = self._settings.sampler(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        mx.eval(token, logits)
        return int(token.item()), logits  # type: ignore[arg-type]


def accept_or_redraw(chances: np.ndarray, proposal: tuple[int, Origin] | None, dice: np.random.Generator) -> int:
    """Leviathan et al.'s rule. The result is distributed as `chances`, which it overwrites."""
    if proposal is not None:
        token, origin = proposal
        tokens, offered = origin.drawn_from or (np.array([token]), np.ones(1))
        if dice.random() * offered[tokens == token].sum() < chances[token]:
            return token
        chances[tokens] = np.maximum(chances[tokens] - offered, 0)
    totals = np.cumsum(chances)
    return min(int(np.searchsorted(totals, dice.random() * totals[-1], side="right")), len(chances) - 1)
