"""Qwen4's layer and its forward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from mlx_spec.engine.cache import FULL_CACHE, CacheSettings
from mlx_spec.engine.protocols import LAST_STREAMS
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.targets.mlx_lm_caches import MlxLmCache
from mlx_spec.targets.native.cache import NativeCache
from mlx_spec.targets.native.decoder import Batch, NativeTarget
from mlx_spec.targets.native.layers import DecoderLayer, MixerState
from mlx_spec.targets.native.qwen4.indexer import Indexer, IndexState
from mlx_spec.targets.native.qwen4.ngram_embedding import NGramEmbedding, NGramState
from mlx_spec.targets.native.qwen4.streams import HyperConnection


@dataclass(frozen=True)
class Qwen4Layer(DecoderLayer):
    """A layer whose sublayers have hyper-connections in place of norms and of a residual.

    An attention layer has an `indexer`, and a Gated DeltaNet layer may have an `ngram_embedding` before it.
    """

    mixer_connection: HyperConnection
    feed_forward_connection: HyperConnection
    indexer: Indexer | None
    ngram_embedding: NGramEmbedding | None

    def run(
        self,
        streams: mx.array,
        states: Sequence[MixerState],
        index_states: Sequence[IndexState],
        layouts: Sequence[TreeLayout],
    ) -> tuple[mx.array, mx.array]:
        """Return the new streams, and the mixer's input. The n-gram embedding must have been added already."""
        mixer_input, gates = self.mixer_connection.read(streams)
        if self.indexer is not None:
            layouts, index_arrays = self.indexer(mixer_input, index_states, layouts)
            gates = mx.depends(gates, index_arrays)  # Within the budget nothing reads them, and they would pile up.
        streams = self.mixer_connection.write(streams, self.mixer(mixer_input, states, layouts, None), gates)
        x, gates = self.feed_forward_connection.read(streams)
        return self.feed_forward_connection.write(streams, self.feed_forward(x, None), gates), mixer_input


@dataclass(kw_only=True)
class Qwen4Target(NativeTarget):
    """A `NativeTarget` whose layers are `Qwen4Layer`s, and in which `final_mixer` takes the place of the final norm.

    In its cache, the states of the indexers and of the n-gram embeddings follow those of the layers' mixers.

    As a layer's output, a drafter gets the next mixer's input. That is what SGLang gives Qwen4's DFlash drafters. It is
    unconfirmed that they were trained on it: mlx-vlm gives them the final mixer of the layer's streams.
    """

    final_mixer: HyperConnection
    can_evict = False  # The indexer finds keys by their positions.

    def __post_init__(self) -> None:
        # The host needs each token itself to read its n-grams from disk.
        self.can_run_ahead = not any(layer.ngram_embedding for layer in self._layers)

    @property
    def hidden_size(self) -> int:
        return self.final_mixer.norm.weight.shape[1]

    @property
    def streams(self) -> int:
        return self.final_mixer.norm.weight.shape[0]

    @property
    def _layers(self) -> list[Qwen4Layer]:
        return cast("list[Qwen4Layer]", self.layers)

    def _parts_with_states(self) -> list[Indexer | NGramEmbedding]:
        return [part for layer in self._layers for part in (layer.ngram_embedding, layer.indexer) if part is not None]

    def make_cache(self, settings: CacheSettings = FULL_CACHE) -> NativeCache:
        cache = super().make_cache(settings)
        cache.states += [part.new_state() for part in self._parts_with_states()]
        return cache

    def make_prompt_cache(self, max_kv_size: int | None = None) -> list[MlxLmCache]:
        return super().make_prompt_cache() + [ArraysCache(size=2) for _ in self._parts_with_states()]

    def _layer_outputs(self, batch: Batch) -> Iterator[tuple[int, mx.array]]:
        x = self._embed(batch)
        streams = mx.repeat(x[:, None], self.streams, axis=1)
        further_states = map(batch.states, range(len(self.layers), len(self.layers) + len(self._parts_with_states())))
        for index, layer in enumerate(self._layers):
            if layer.ngram_embedding is not None:
                ngram_states = cast("list[NGramState]", next(further_states))
                streams = layer.ngram_embedding(streams, batch.trees, ngram_states, batch.layouts)
            index_states = cast("list[IndexState]", [] if layer.indexer is None else next(further_states))
            streams, mixer_input = layer.run(streams, batch.states(index), index_states, batch.layouts)
            if index > 0:
                yield index - 1, mixer_input
        yield LAST_STREAMS, streams.flatten(1)
        yield len(self.layers) - 1, self.final_mixer.read(streams)[0]
