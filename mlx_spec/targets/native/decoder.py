"""The forward pass of a native model, which verifies the trees of several sequences at once."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.engine.cache import FULL_CACHE, CacheSettings
from mlx_spec.engine.images import ImageRows
from mlx_spec.engine.protocols import NEWEST_STATE, VerifyInput, VerifyOutput
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.linear import EmbeddingTable
from mlx_spec.kernels.matrix import Norm
from mlx_spec.targets.mlx_lm_caches import MlxLmCache
from mlx_spec.targets.native.cache import NativeCache, make_mlx_lm_cache, make_state
from mlx_spec.targets.native.layers import DecoderLayer, MixerState

# After every so many layers the graph is handed to the device, which then works while Python builds the rest.
LAYERS_PER_SUBMIT = 4


class Batch(NamedTuple):
    """The sequences of a pass, as its layers need them."""

    token_ids: mx.array  # `[rows]`
    trees: list[Tree]
    layouts: list[TreeLayout]
    caches: list[NativeCache]
    image: ImageRows | None

    def states(self, index: int) -> list[MixerState]:
        """Return each sequence's state with this index."""
        return [cache.states[index] for cache in self.caches]


@dataclass
class NativeTarget:
    """A `TreeTarget` that runs on our own layers.

    A pass has no batch axis. The nodes of all sequences are concatenated into one `[rows, hidden_size]` array.
    A family that does more than run one layer after another has a subclass, which overrides `_layer_outputs`.

    Attributes:
        can_evict: Whether `kv_budget` may drop keys from the caches.
    """

    backend: Backend
    embedding: EmbeddingTable
    layers: list[DecoderLayer]
    norm: Norm | None
    head: EmbeddingTable
    vocab_size: int
    embedding_scale: float = 1.0
    can_run_ahead = True
    can_evict = True

    @property
    def hidden_size(self) -> int:
        assert self.norm is not None
        return self.norm.weight.size

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def cached_layers(self) -> list[DecoderLayer]:
        """The first layers, each of which has a state in the cache."""
        return self.layers

    @property
    def prefills_faster_without_logits(self) -> bool:
        return False

    def make_cache(self, settings: CacheSettings = FULL_CACHE) -> NativeCache:
        states = [make_state(layer, settings) for layer in self.cached_layers]
        return NativeCache(states, layers=self.layers, backend=self.backend)

    def make_prompt_cache(self, max_kv_size: int | None = None) -> list[MlxLmCache]:
        return [make_mlx_lm_cache(layer, max_kv_size) for layer in self.cached_layers]

    def verify(self, inputs: Sequence[VerifyInput]) -> list[VerifyOutput]:
        """Run one pass for all text, and one for each image."""
        texts = [part for part in inputs if part.image is None]
        text_outputs = iter(self._run_pass(texts) if texts else [])
        return [next(text_outputs) if part.image is None else self._run_pass([part])[0] for part in inputs]

    def _run_pass(self, inputs: Sequence[VerifyInput]) -> list[VerifyOutput]:
        # Sequences with the same drafter read the same layers, and share one array of auxiliary hidden states.
        layer_id_groups = {tuple(part.target_layer_ids) for part in inputs if part.target_layer_ids}
        x, layer_outputs = self._run_layers(inputs, kept_layer_ids=set().union(*layer_id_groups))
        logits = self._logits(x, inputs)
        aux_hidden = {}
        for layer_ids in layer_id_groups:
            aux_hidden[layer_ids] = mx.concatenate([layer_outputs[layer_id] for layer_id in layer_ids], axis=1)
        # Only a drafter reads this.
        final_hidden = self.backend.rms_norm(x, self.norm) if aux_hidden and self.norm is not None else x

        outputs = []
        first_row = 0
        first_scored = 0
        for part in inputs:
            rows = slice(first_row, first_row + len(part.tree))
            own_logits = logits[first_scored : first_scored + part.scored]
            if part.target_layer_ids:
                own_aux_hidden = aux_hidden[tuple(part.target_layer_ids)][rows]
                outputs.append(VerifyOutput(own_logits, own_aux_hidden, final_hidden[rows]))
            else:
                outputs.append(VerifyOutput(own_logits))
            first_row = rows.stop
            first_scored += part.scored
        return outputs

    def _run_layers(
        self, inputs: Sequence[VerifyInput], kept_layer_ids: Collection[int]
    ) -> tuple[mx.array, dict[int, mx.array]]:
        """Return the last layer's output, and the outputs of the layers `kept_layer_ids` by their ids."""
        caches = []
        for part in inputs:
            assert isinstance(part.cache, NativeCache)
            caches.append(part.cache)
        layouts = [_layout(part) for part in inputs]
        token_ids = mx.concatenate([part.token_ids for part in inputs])
        batch = Batch(token_ids, [part.tree for part in inputs], layouts, caches, inputs[0].image)

        layer_outputs = {}
        for index, x in self._layer_outputs(batch):
            if index in kept_layer_ids:
                layer_outputs[index] = x
            if index % LAYERS_PER_SUBMIT == 0:
                self.backend.submit(x)
        return x, layer_outputs | {NEWEST_STATE: x}

    def _layer_outputs(self, batch: Batch) -> Iterator[tuple[int, mx.array]]:
        """Yield the id and the output of each layer in turn. The last output is what the final norm takes."""
        x = self._embed(batch)
        for index, layer in enumerate(self.layers):
            x = layer(x, batch.states(index), batch.layouts)
            yield index, x

    def _embed(self, batch: Batch) -> mx.array:
        x = self.embedding.rows(batch.token_ids) if batch.image is None else batch.image.embeddings
        return x.astype(self.backend.dtype)

    def _logits(self, x: mx.array, inputs: Sequence[VerifyInput]) -> mx.array:
        """Run the head on the last `scored` rows of each sequence, and on no other row."""
        scored_rows: list[int] = []
        end = 0
        for part in inputs:
            end += len(part.tree)
            scored_rows.extend(range(end - part.scored, end))
        if not scored_rows:
            # Evaluating the logits has to run the pass even when there are none.
            return mx.depends(mx.zeros((0, self.vocab_size)), [x])
        if len(scored_rows) < end:
            x = x[mx.array(scored_rows)]
        return self._head(x)

    def _head(self, x: mx.array) -> mx.array:
        return self.head.logits(x, self.norm)


def _layout(part: VerifyInput) -> TreeLayout:
    length = part.cache.length
    offset = 0 if part.mrope is None else part.mrope.offset_at(length)
    layout = TreeLayout.tree(length + offset, part.tree.parents)
    if part.mrope is None and part.image is None:
        return layout
    return replace(layout, mrope=part.mrope, position_offset=offset, is_image=part.image is not None)
