"""Any other mlx-lm model, through its own code. It cannot take a row back, so it decodes plainly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlx_spec.engine.protocols import Request, Verified
from mlx_spec.kernels.backend import Backend


@dataclass
class StockCache:
    layers: list[Any]
    length: int = 0

    def commit(self, path: Sequence[int]) -> None:
        """The pass has already kept every row, and only chains that are certain are passed."""
        self.length += len(path)

    def copy_from(self, prompt_cache: list[Any]) -> None:
        self.layers, self.length = prompt_cache, max(getattr(cache, "offset", 0) for cache in prompt_cache)

    def copy_to(self, prompt_cache: list[Any]) -> None:
        mx.eval([cache.state for cache in prompt_cache])  # they were used in place


@dataclass
class StockTarget:
    backend: Backend
    model: Any

    def make_cache(self) -> StockCache:
        return StockCache(self.make_prompt_cache())

    def make_prompt_cache(self) -> list[Any]:
        return make_prompt_cache(self.model)

    def verify(self, requests: Sequence[Request]) -> list[Verified]:
        return [Verified(self._run(request)) for request in requests]

    def _run(self, request: Request) -> mx.array:
        tokens, cache = mx.array([request.tree.tokens]), request.cache.layers
        unscored = len(request.tree) - request.scored
        if unscored:
            self.model(tokens[:, :unscored], cache=cache)  # its logits are never evaluated
            mx.eval([layer.state for layer in cache])
        return self.model(tokens[:, unscored:], cache=cache)[0] if request.scored else mx.zeros((0,))
