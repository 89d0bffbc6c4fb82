"""Launches the kernel that rescores a candidate pool. It reads the candidates' rows straight from the table."""

import math

import mlx.core as mx

from mlx_spec.kernels.linear import EmbeddingTable, stored_matrix
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, coarse_row_bucket
from mlx_spec.kernels.metal.library import MAX_THREADGROUP
from mlx_spec.kernels.rescoring import ReferenceRescorer, Rescorer
from mlx_spec.kernels.sampling import log_softmax

VALUES_PER_LOAD = 16
CANDIDATES_PER_THREADGROUP = 32

# The numbers of the variants. The first is one dispatch. The second can occupy more of a large GPU.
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
    """A `Rescorer` that launches the faster variant of the kernel, or else calls `reference`."""

    def __init__(
        self, dispatcher: Dispatcher, matrix: Matrix, pool_ids: mx.array, logits: mx.array, reference: Rescorer
    ) -> None:
        self._dispatcher = dispatcher
        self._matrix = matrix
        self._pool_ids = pool_ids
        self._logits = logits
        self._reference = reference
        self._variants_by_rows: dict[int, list[KernelCase]] = {}

    def __call__(self, queries: mx.array, depths: mx.array) -> mx.array:
        return self._dispatcher.run_fastest(
            self._variants(coarse_row_bucket(queries.shape[0])),
            kernel=lambda case: self._launch(case.variant, queries, depths),
            reference=lambda: self._reference(queries, depths),
        )

    def _variants(self, rows: int) -> list[KernelCase]:
        if rows not in self._variants_by_rows:
            pool = self._pool_ids.shape[1]
            shape = {"rows": rows, "pool": pool, "size": self._matrix.shape[1], "bits": self._matrix.bits}
            variants = [ONE_THREADGROUP_PER_NODE]
            if pool > CANDIDATES_PER_THREADGROUP:
                variants.append(SPLIT_POOL)
            self._variants_by_rows[rows] = [self._dispatcher.case("rescore", variant=v, **shape) for v in variants]
        return self._variants_by_rows[rows]

    def _launch(self, variant: int, queries: mx.array, depths: mx.array) -> mx.array:
        matrix = self._matrix
        nodes = queries.shape[0]
        pool = self._pool_ids.shape[1]
        normalizes = variant == ONE_THREADGROUP_PER_NODE
        threadgroups = 1 if normalizes else math.ceil(pool / CANDIDATES_PER_THREADGROUP)
        # A dense table has neither scales nor biases, so it is also the placeholder for both.
        scales_and_biases = [matrix.weight] * 2 if matrix.scales is None else [matrix.scales, matrix.biases]
        (scores,) = self._dispatcher.library.launch(
            "rescore",
            inputs=[queries, matrix.weight, *scales_and_biases, self._pool_ids, self._logits, depths],
            template=[("BITS", matrix.bits), ("GROUP", matrix.group_size or 1), ("NORMALIZE", normalizes)],
            grid=(threadgroups * MAX_THREADGROUP, nodes, 1),
            threadgroup=(MAX_THREADGROUP, 1, 1),
            outputs=[((nodes, pool), mx.float32)],
        )
        return scores if normalizes else log_softmax(scores)
