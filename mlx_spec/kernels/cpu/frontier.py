"""Launches the `rescore` and `grow` kernels in frontier.h."""

import mlx.core as mx

from mlx_spec.kernels.cpu.library import READS_INPUTS_ONLY, WRITES_LAST_INPUT, CpuLibrary
from mlx_spec.kernels.frontier import ExpansionStep, TableFrontier
from mlx_spec.kernels.linear import EmbeddingTable


class CpuRescorer:
    """A `Rescorer` that unpacks the pool's rows of the table once for all expansion steps."""

    def __init__(self, library: CpuLibrary, table: EmbeddingTable, pool_ids: mx.array, logits: mx.array) -> None:
        self._kernel = library["rescore"]
        self._vectors = table.rows(pool_ids.flatten()).astype(mx.float32)
        self._logits = logits

    def __call__(self, queries: mx.array, depths: mx.array) -> mx.array:
        nodes, dim = queries.shape
        pool = self._logits.shape[1]
        inputs = [queries, self._vectors, self._logits, depths]
        return self._kernel(inputs, [((nodes, pool), mx.float32)], (nodes, pool, dim), READS_INPUTS_ONLY)[0]


class CpuFrontier(TableFrontier):
    """A `Frontier` that updates its table in place, with one launch for each expansion step."""

    def __init__(self, library: CpuLibrary, root: int, pool_ids: mx.array, children: int, capacity: int) -> None:
        super().__init__(root, pool_ids, children, capacity)
        self._kernel = library["grow"]
        self._children = children

    def grow(self, logprobs: mx.array, width: int) -> None:
        first_node = self._expanded_count
        node_count = logprobs.shape[0]
        self._expanded_count += node_count
        inputs = [logprobs, self._pool_ids, self._table]
        numbers = (first_node, node_count, width, self._children, *self._pool_ids.shape)
        if not width:
            (self._table,) = self._kernel(inputs, [], numbers, WRITES_LAST_INPUT)
            return
        outputs = [((width,), mx.int32), ((width,), mx.int32), ((width, self._expanded_count + width), mx.bool_)]
        tokens, depths, mask, self._table = self._kernel(inputs, outputs, numbers, WRITES_LAST_INPUT)
        self.step = ExpansionStep(tokens, depths, mask)
