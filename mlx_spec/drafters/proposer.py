"""What every trained drafter gives the tree builder."""

from collections.abc import Sequence
from typing import Protocol

import mlx.core as mx

from mlx_spec.drafters.builder import PerDepthScorer, PerNodeScorer
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.sampling import log_softmax

UNREAD_LIMIT = 256  # positions whose hidden states may wait for the next draft


class Proposer(Protocol):
    """Its state for one sequence. All but `prepare` are as those of the engine's DraftState."""

    @property
    def nbytes(self) -> int: ...

    def fork(self) -> "Proposer": ...

    def rewind(self, length: int) -> None: ...

    def observe(self, features: mx.array, final: mx.array) -> None: ...

    def prepare(self, tokens: Sequence[int], wanted: DraftRequest) -> PerDepthScorer | PerNodeScorer | None:
        """For a tree on `tokens[-1]`. A Pooled has the sampling's noise in it, and a Stepwise has not."""


class Stepper(Protocol):
    """A drafter that takes a step for each depth."""

    @property
    def target_layer_ids(self) -> Sequence[int]: ...

    def start(self) -> Proposer: ...


def leaning(backend: Backend, ids: mx.array, logprobs: mx.array, keys: mx.array, temperature: float) -> mx.array:
    """The target will add this same noise, so it says which of several likely tokens will be picked."""
    return log_softmax(logprobs + temperature * backend.gumbel(ids, keys))
