"""A model that cannot take a row back, on its own caches. It decodes plainly."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlx_spec.engine.protocols import CacheCheckpoint, VerifyInput, VerifyOutput
from mlx_spec.kernels.backend import Backend
from mlx_spec.targets.mlx_lm_caches import cached_length, check_kinds, leaves


@dataclass
class FallbackCache:
    layers: list[Any]
    length: int = 0
    can_rewind = False

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in leaves(self.layers))

    def may_branch(self, nodes: int) -> bool:
        return False

    def commit(self, path: Sequence[int]) -> None:
        """The pass has already kept every row, and only chains that are certain are passed."""
        self.length += len(path)

    def fork(self) -> "FallbackCache":
        return FallbackCache(deepcopy(self.layers), self.length)

    def checkpoint(self) -> CacheCheckpoint:
        return CacheCheckpoint(self.length, dict(enumerate(self.fork().layers)))

    def rewind(self, mark: CacheCheckpoint) -> None:
        self.layers, self.length = deepcopy(list(mark.states.values())), mark.length

    def quantize(self, group_size: int, bits: int) -> None:
        self.layers = [c.to_quantized(group_size, bits) if type(c) is KVCache else c for c in self.layers]

    def copy_from(self, prompt_cache: list[Any]) -> None:
        check_kinds(prompt_cache, self.layers)
        self.layers, self.length = list(prompt_cache), cached_length(prompt_cache)

    def copy_to(self, prompt_cache: list[Any]) -> None:
        prompt_cache[:] = self.layers
        mx.eval([cache.state for cache in leaves(prompt_cache)])


@dataclass
class FallbackTarget:
    backend: Backend
    model: Any

    def make_cache(self) -> FallbackCache:
        return FallbackCache(self.make_prompt_cache())

    def make_prompt_cache(self) -> list[Any]:
        return make_prompt_cache(self.model)

    def verify(self, requests: Sequence[VerifyInput]) -> list[VerifyOutput]:
        return [VerifyOutput(self._run(request)) for request in requests]

    def _run(self, request: VerifyInput) -> mx.array:
        tokens, cache = mx.array([request.tree.tokens]), request.cache.layers
        unscored = len(request.tree) - request.scored
        if unscored:
            self.model(tokens[:, :unscored], cache=cache)  # its logits are never evaluated
            mx.eval([layer.state for layer in leaves(cache)])
        return self.model(tokens[:, unscored:], cache=cache)[0] if request.scored else mx.zeros((0,))
