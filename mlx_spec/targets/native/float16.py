"""A native model whose layers run in float16 although its weights are in bfloat16, which an M1 or M2 only emulates.

Float16 ends at 65,504. A larger value becomes infinite, and stays infinite or NaN in the residual stream. So each pass
checks its last hidden states. If they are not finite, the layers are read again in bfloat16, and the pass is repeated.
Nothing of a pass is committed or sampled before that check, so an overflow never gives a token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import mlx.nn as nn

from mlx_spec.engine.cache import FULL_CACHE, CacheSettings
from mlx_spec.engine.protocols import VerifyInput, VerifyOutput
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import ReferenceDeltaState
from mlx_spec.kernels.kv_cache import LayerKVCache
from mlx_spec.kernels.reference_cache import QuantizedReferenceKVCache, ReferenceKVCache
from mlx_spec.targets.native.cache import NativeCache
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.targets.native.families import family_of
from mlx_spec.targets.native.from_mlx_lm import read_layers
from mlx_spec.targets.native.layers import DecoderLayer, MixerState, SelfAttention

ReadAgain = Callable[[], nn.Module]  # is called at an overflow, and returns mlx-lm's model with lazy weights


class _Overflow(Exception):
    """A pass has given hidden states that are not finite."""


@dataclass(kw_only=True)
class Float16Target(NativeTarget):
    """A `NativeTarget` whose `backend` and layers are in float16 until a pass overflows.

    The embedding and the head stay in bfloat16, so that drafters can go on sharing them.

    Attributes:
        bfloat16_backend: The backend of the embedding and the head, and of the layers after an overflow.
        read_again: Gives the weights for those layers.
    """

    bfloat16_backend: Backend
    read_again: ReadAgain = field(repr=False)

    @property
    def has_overflowed(self) -> bool:
        return self.backend is self.bfloat16_backend

    def make_cache(self, settings: CacheSettings = FULL_CACHE) -> NativeCache:
        cache = super().make_cache(settings)
        cache.backend = self.bfloat16_backend  # A `prompt_cache` gets the dtype that it would have in mlx-lm.
        return cache

    def verify(self, inputs: Sequence[VerifyInput]) -> list[VerifyOutput]:
        if not self.has_overflowed:
            try:
                return super().verify(inputs)
            except _Overflow:
                for part in inputs:
                    part.cache.commit([])
            self.leave_float16()
        for part in inputs:
            assert isinstance(part.cache, NativeCache)
            part.cache.states[:] = map(_in_bfloat16, part.cache.states, self.layers)
        return super().verify(inputs)

    def leave_float16(self) -> None:
        """Replace the layers by ones in bfloat16. The old ones are freed first, so no weights are held twice."""
        self.backend.expect_slow_round()
        model = self.read_again()
        family = family_of(model)
        mlx_lm_layers = family.language_model(model).model.layers
        self.layers.clear()  # The caches share this list.
        self.backend = self.bfloat16_backend
        description = "Float16 has overflowed. Reading the weights again"
        self.layers += read_layers(family.read_layer, mlx_lm_layers, self.backend, description)

    def _logits(self, x: mx.array, inputs: Sequence[VerifyInput]) -> mx.array:
        if self.has_overflowed or self.backend.is_dry_run:
            return super()._logits(x, inputs)
        is_finite = mx.isfinite(x).all()
        self.backend.submit(is_finite)
        # The device runs the head while Python reads the flag and goes on, so this wait leaves it no idle time.
        logits = super()._logits(x, inputs)
        self.backend.submit(logits)
        if not is_finite:
            raise _Overflow
        return logits


def _in_bfloat16(state: MixerState, layer: DecoderLayer) -> MixerState:
    """Return a state for a layer in bfloat16. One that was made before the overflow is converted."""
    assert isinstance(state, ReferenceKVCache | QuantizedReferenceKVCache | ReferenceDeltaState)
    if state.dtype != mx.float16:
        return state
    converted: MixerState
    if isinstance(state, LayerKVCache):
        assert isinstance(layer.mixer, SelfAttention)
        converted = layer.mixer.attention.make_cache(state.quantization)
        converted.window = state.window
        converted.has_budget = state.has_budget
    else:
        converted = layer.mixer.new_state()
    converted.restore_snapshot(state.snapshot())
    return converted
