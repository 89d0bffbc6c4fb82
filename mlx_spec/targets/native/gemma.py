"""What Gemma 3 and 4 add to the native decoder: norms after the sublayers, per-layer inputs and shared KV caches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import mlx.core as mx

from mlx_spec.engine.protocols import NEWEST_STATE, VerifyInput, VerifyOutput
from mlx_spec.kernels.activation import Activation
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.compilation import compiled
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable, Linear
from mlx_spec.kernels.matrix import Norm
from mlx_spec.targets.native.decoder import Batch, NativeTarget
from mlx_spec.targets.native.layers import MLP, DecoderLayer, MixerState, SelfAttention, SparseMLP
from mlx_spec.targets.native.value_range import LARGEST_FLOAT16


@compiled(shapeless=True)
def _add(x: mx.array, y: mx.array, scale: mx.array | None) -> mx.array:
    """Return `(x + y) * scale`. Gemma's residual stream outgrows float16, so there it is clipped, as in mlx-lm."""
    total = mx.clip(x + y, -LARGEST_FLOAT16, LARGEST_FLOAT16) if x.dtype == mx.float16 else x + y
    return total if scale is None else total * scale


@compiled(shapeless=True)
def _combine_inputs(projected: mx.array, embedded: mx.array, embedding_scale: float) -> mx.array:
    return (projected + embedded * embedding_scale) * 2**-0.5


@dataclass(frozen=True)
class DenseAndSparseMLP:
    """A dense MLP beside a mixture of experts. Their outputs are normed, and then added."""

    backend: Backend
    dense: MLP
    dense_norm: Norm
    sparse: SparseMLP
    sparse_norm: Norm

    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array:
        dense = self.backend.rms_norm(self.dense(x, None), self.dense_norm)
        y = dense + self.backend.rms_norm(self.sparse(x, None), self.sparse_norm)
        return y if residual is None else residual + y


@dataclass(frozen=True)
class PerLayerBlock:
    """A third sublayer, in which the residual stream gates the layer's own input for each token."""

    gate: Linear
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class GemmaLayer(DecoderLayer):
    """A layer in which each sublayer's output is normed before it is added. `scale [1]` multiplies the result."""

    mixer_norm: Norm
    feed_forward_norm: Norm
    per_layer: PerLayerBlock | None = None
    scale: mx.array | None = None

    def __call__(
        self,
        x: mx.array,
        states: Sequence[MixerState],
        layouts: Sequence[TreeLayout],
        per_layer_input: mx.array | None = None,
    ) -> mx.array:
        backend = self.backend
        x = _add(x, backend.rms_norm(self.mixer(x, states, layouts, None), self.mixer_norm), None)
        y = backend.rms_norm(self.feed_forward(x, None), self.feed_forward_norm)
        if self.per_layer is not None and per_layer_input is not None:
            x = _add(x, y, None)
            gated = backend.activate(self.per_layer.gate(x), per_layer_input, Activation.GEGLU)
            y = backend.rms_norm(self.per_layer.projection(gated), self.per_layer.norm)
        return _add(x, y, self.scale)


@dataclass(frozen=True)
class PerLayerInputs:
    """Gives each layer an input for each token, from a second embedding and from a projection of the first.

    An image's tokens take the row of `pad_token` in the second embedding.
    """

    backend: Backend
    embedding: EmbeddingTable
    projection: Linear
    norm: Norm
    pad_token: int

    def __call__(self, batch: Batch, x: mx.array) -> list[mx.array]:
        """Return an array `[rows, size]` for each layer. `x` is the first layer's input."""
        token_ids = batch.token_ids if batch.image is None else mx.array([self.pad_token] * x.shape[0])
        size = self.norm.weight.size

        def by_layer(y: mx.array) -> mx.array:
            return mx.unflatten(y, 1, (-1, size)).swapaxes(0, 1)

        projected = self.backend.rms_norm(by_layer(self.projection(x) * x.shape[1] ** -0.5), self.norm)
        combined = _combine_inputs(projected, by_layer(self.embedding.rows(token_ids)), size**0.5)
        return list(mx.unstack(mx.contiguous(combined)))


@dataclass(kw_only=True)
class GemmaTarget(NativeTarget):
    """A `NativeTarget` whose layers are `GemmaLayer`s.

    Attributes:
        input_scale: The factor on the embedding.
        cache_indices: For each layer, the layer whose KV cache it reads. Those that own a cache come first.
        per_layer_inputs: The model's second embedding, if it has one.
        soft_cap: The logits are squeezed into this range, if it is given.
    """

    input_scale: float
    cache_indices: Sequence[int]
    per_layer_inputs: PerLayerInputs | None = None
    soft_cap: float | None = None

    @property
    def cached_layers(self) -> list[DecoderLayer]:
        return self.layers[: max(self.cache_indices) + 1]

    @property
    def prefills_faster_without_logits(self) -> bool:
        return len(self.cached_layers) < len(self.layers)

    def verify(self, inputs: Sequence[VerifyInput]) -> list[VerifyOutput]:
        """Run a pass. A sequence that only fills its cache skips the layers that own none, which are most of an E2B."""
        only_fills = [not part.scored and set(part.target_layer_ids) <= {NEWEST_STATE} for part in inputs]
        if not self.prefills_faster_without_logits or not any(only_fills):
            return super().verify(inputs)
        filling = [part._replace(target_layer_ids=()) for part in compress(inputs, only_fills)]
        others = [part for part, fills in zip(inputs, only_fills, strict=True) if not fills]
        filled = iter(replace(self, layers=self.cached_layers).verify(filling))
        whole = iter(super().verify(others) if others else [])
        return [next(filled if fills else whole) for fills in only_fills]

    def _layer_outputs(self, batch: Batch) -> Iterator[tuple[int, mx.array]]:
        x = self._embed(batch)
        sliding_layouts = batch.layouts
        if batch.image is None:
            x = x * self.input_scale
        elif batch.image.is_bidirectional:
            sliding_layouts = [replace(TreeLayout.block(batch.layouts[0].start, x.shape[0]), is_image=True)]
        inputs = None if self.per_layer_inputs is None else self.per_layer_inputs(batch, x)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, GemmaLayer) and isinstance(layer.mixer, SelfAttention)
            layouts = sliding_layouts if layer.mixer.spec.window else batch.layouts
            x = layer(x, batch.states(self.cache_indices[index]), layouts, inputs[index] if inputs else None)
            yield index, x

    def _head(self, x: mx.array) -> mx.array:
        logits = super()._head(x)
        return logits if self.soft_cap is None else self.backend.soft_cap(logits, self.soft_cap)
