"""Launches the kernel that rescores a candidate pool. It reads the candidates' rows straight from the table."""

import math

import mlx.core as mx

from mlx_spec.kernels.linear import EmbeddingTable, stored_matrix
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.dispatcher import Dispatcher, Variants, coarse_row_bucket
from mlx_spec.kernels.metal.embedding import table_format
from mlx_spec.kernels.metal.library import MAX_THREADGROUP, padded
from mlx_spec.kernels.rescoring import ReferenceRescorer, Rescorer
from mlx_spec.kernels.sampling import log_softmax

VALUES_PER_LOAD = 16
CANDIDATES_PER_THREADGROUP = 32

# The numbers of the variants. The first is one dispatch. The second occupies more of the GPU, and is the default.
ONE_THREADGROUP_PER_NODE = 0
SPLIT_POOL = 1


def make_rescorer(dispatcher: Dispatcher, table: EmbeddingTable, pool_ids: mx.array, logits: mx.array) -> Rescorer:
    """Return a `Rescorer` that uses the kernel if the table is dense, or affine with 4 or 8 bits."""
    reference = ReferenceRescorer(table, pool_ids, logits)
    matrix = stored_matrix(table)
    if matrix is None or matrix.shape[1] % VALUES_PER_LOAD != 0:
        return reference
    if matrix.scales is not None and (matrix.mode != "affine" or matrix.bits not in (4, 8)):
        return reference
    return MetalRescorer(dispatcher, matrix, pool_ids, logits, reference)


class MetalRescorer:
    """A `Rescorer` that launches a variant of the kernel, or else calls `reference`."""

    def __init__(
        self, dispatcher: Dispatcher, matrix: Matrix, pool_ids: mx.array, logits: mx.array, reference: Rescorer
    ) -> None:
        self._dispatcher = dispatcher
        self._matrix = matrix
        self._pool_ids = pool_ids
        self._logits = logits
        self._reference = reference
        self._variants_by_rows: dict[int, Variants] = {}

    def __call__(self, queries: mx.array, depths: mx.array) -> mx.array:
        return self._dispatcher.run(
            self._variants(coarse_row_bucket(queries.shape[0])),
            kernel=lambda case: self._launch(case.variant, queries, depths),
            reference=lambda: self._reference(queries, depths),
        )

    def _variants(self, rows: int) -> Variants:
        if rows not in self._variants_by_rows:
            pool = self._pool_ids.shape[1]
            shape = {"rows": rows, "pool": pool, "size": self._matrix.shape[1], **table_format(self._matrix)}
            numbers = [ONE_THREADGROUP_PER_NODE]
            if pool > CANDIDATES_PER_THREADGROUP:
                numbers.insert(0, SPLIT_POOL)
            self._variants_by_rows[rows] = tuple(self._dispatcher.case("rescore", variant=n, **shape) for n in numbers)
        return self._variants_by_rows[rows]

    def _launch(self, variant: int, queries: mx.array, depths: mx.array) -> mx.array:
        matrix = self._matrix
        nodes = queries.shape[0]
        pool = self._pool_ids.shape[1]
        normalizes = variant == ONE_THREADGROUP_PER_NODE
        threadgroups = 1 if normalizes else math.ceil(pool / CANDIDATES_PER_THREADGROUP)
        # A dense table has neither scales nor biases, so it is also the placeholder for both.
        scales_and_biases = [matrix.weight] * 2 if matrix.scales is None else [matrix.scales, matrix.biases]
        pool_inputs = [self._pool_ids.astype(mx.int32), self._logits.astype(mx.float32), depths.astype(mx.int32)]
        (scores,) = self._dispatcher.library.launch(
            "rescore",
            inputs=[
                queries.astype(self._dispatcher.dtype),
                matrix.weight,
                *scales_and_biases,
                *map(padded, pool_inputs),
            ],
            template=[("BITS", matrix.bits), ("GROUP", matrix.group_size or 1), ("NORMALIZE", normalizes)],
            grid=(threadgroups * MAX_THREADGROUP, nodes, 1),
            threadgroup=(MAX_THREADGROUP, 1, 1),
            outputs=[((nodes, pool), mx.float32)],
        )
        return scores if normalizes else log_softmax(scores)
