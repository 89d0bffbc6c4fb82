"""Finds out which elements of a tensor operation each lane holds. Two kernels assume a layout that Apple may change."""

import mlx.core as mx

from mlx_spec.kernels.metal.library import SIMD_WIDTH, MetalLibrary

Layout = list[list[list[int]]]  # for each lane and each of its elements, the column and the row


def assumed_tensor_layout() -> Layout:
    """Return the layout on which `matmul_tensor` and `attention_tensor` rely, as tensor_layout.metal gives it."""
    layout = []
    for lane in range(SIMD_WIDTH):
        row = 4 * (lane // 16) + lane // 2 % 4
        column = 8 * (lane // 8 % 2) + 4 * (lane % 2)
        left = [[column + i % 4, row + 8 * (i // 4)] for i in range(8)]
        right = [[column + i % 4, row + 8 * (i // 4)] for i in range(16)]
        products = [[column + i % 4 + 16 * (i // 8), row + 8 * (i // 4 % 2)] for i in range(16)]
        layout.append(left + right + products)
    return layout


def read_tensor_layout(library: MetalLibrary) -> Layout:
    """Return this GPU's layout.

    Raises:
        KernelFailed: If the GPU has no tensor operations.
    """
    threads = (SIMD_WIDTH, 1, 1)
    with library.checking():
        (coordinates,) = library.launch(
            "tensor_layout", [0], [("T", mx.bfloat16)], threads, threads, outputs=[((SIMD_WIDTH, 40, 2), mx.int32)]
        )
    return [[[int(value) for value in element] for element in lane] for lane in coordinates]
