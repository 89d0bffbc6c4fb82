"""Launches the kernel that looks up a drafter's tokens in a quantized table."""

import mlx.core as mx

from mlx_spec.kernels.linear import EmbeddingTable, stored_matrix
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.dispatcher import Dispatcher
from mlx_spec.kernels.metal.library import SIMD_WIDTH


def embed(dispatcher: Dispatcher, table: EmbeddingTable, ids: mx.array) -> mx.array:
    """Return what `Backend.embed` does. The kernel takes the affine tables of 4 or 8 bits."""

    def reference() -> mx.array:
        return table.rows(ids).astype(dispatcher.dtype)

    matrix = stored_matrix(table)
    if matrix is None or matrix.mode != "affine" or matrix.bits not in (4, 8):
        return reference()
    case = dispatcher.case("embed", size=matrix.shape[1], bits=matrix.bits)
    return dispatcher.run(case, kernel=lambda: _launch(dispatcher, matrix, ids), reference=reference)


def _launch(dispatcher: Dispatcher, matrix: Matrix, ids: mx.array) -> mx.array:
    _, size = matrix.shape
    (values,) = dispatcher.library.launch(
        "embed",
        inputs=[matrix.weight, matrix.scales, matrix.biases, ids],
        template=[("T", dispatcher.dtype), ("BITS", matrix.bits), ("GROUP", matrix.group_size)],
        grid=(size, ids.size, 1),
        threadgroup=(SIMD_WIDTH, 1, 1),
        outputs=[((ids.size, size), dispatcher.dtype)],
    )
    return values
