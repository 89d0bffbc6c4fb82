"""Launches the kernel that looks up a drafter's tokens in a quantized table."""

import mlx.core as mx

from mlx_spec.kernels.linear import EmbeddingTable, stored_matrix
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.dispatcher import FLOAT_TYPES, Dispatcher
from mlx_spec.kernels.metal.library import SIMD_WIDTH, padded


def embed(dispatcher: Dispatcher, table: EmbeddingTable, ids: mx.array) -> mx.array:
    """Return what `Backend.embed` does. The kernel takes the affine tables of 4 or 8 bits."""

    def reference() -> mx.array:
        return table.rows(ids).astype(dispatcher.dtype)

    matrix = stored_matrix(table)
    if matrix is None or matrix.mode != "affine" or matrix.bits not in (4, 8):
        return reference()
    cases = (dispatcher.case("embed", size=matrix.shape[1], **table_format(matrix)),)
    return dispatcher.run(cases, kernel=lambda _: _launch(dispatcher, matrix, ids), reference=reference)


def table_format(matrix: Matrix) -> dict[str, int]:
    """Return the keys of a case's shape that describe a table."""
    return {"bits": matrix.bits, "group_size": matrix.group_size, "table_type": FLOAT_TYPES.index(matrix.float_type)}


def _launch(dispatcher: Dispatcher, matrix: Matrix, ids: mx.array) -> mx.array:
    _, size = matrix.shape
    (values,) = dispatcher.library.launch(
        "embed",
        inputs=[matrix.weight, matrix.scales, matrix.biases, padded(ids.astype(mx.int32))],
        template=[("T", dispatcher.dtype), ("BITS", matrix.bits), ("GROUP", matrix.group_size)],
        grid=(size, ids.size, 1),
        threadgroup=(SIMD_WIDTH, 1, 1),
        outputs=[((ids.size, size), dispatcher.dtype)],
    )
    return values
