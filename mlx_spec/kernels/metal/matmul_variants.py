"""The variants of the matmul kernel, and the chips and matrices for which each one is offered."""

from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.backend import TF32
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.dispatcher import Dispatcher
from mlx_spec.kernels.metal.library import MIN_DEVICE_INPUT_SIZE

SUPPORTED_BITS = (4, 6, 8)
BLOCK_INPUTS = 32  # the inputs that a thread loads at once
STRIP_COLUMNS = 32  # the columns of one SIMD-group, and also the size of a block of the Hadamard rotation
SIMD_MATRIX_ROWS = 8
TENSOR_ROWS = 16

# The numbers of the variants, which are the values of the shape key `variant`.
# Each threadgroup reads all the activations, so wide tiles read fewer bytes. This variant also applies the norm and the
# input rotation, which saves a dispatch but is repeated in each threadgroup.
WIDE = 0
NARROW = 1  # Tiles of half the width make more threadgroups, which a large GPU needs in order to fill its cores.
PACKED = 2  # The tensor operations unpack the 4-bit codes themselves.

# With fewer rows, MLX's vector kernels are hard to beat except by fusion, and more variants would slow the first load.
MIN_ROWS_FOR_ALL_VARIANTS = 4
MIN_OUTPUTS_FOR_WIDEST_TILE = 8192  # These still make 64 threadgroups.
MAX_PACKED_INPUT_SUMS = 4096  # `matmul_packed` keeps one for each row and group, in threadgroup memory.


class MatmulVariant(NamedTuple):
    """One way to launch the matmul.

    Attributes:
        source: The name of the Metal source.
        rows: The rows of the tile that a threadgroup computes.
        columns: The columns of that tile.
        fuses_steps_before: Whether the kernel applies the norm and the input rotation. If not, they run before it.
    """

    source: str
    rows: int
    columns: int
    fuses_steps_before: bool = False


def supports_matmul(matrix: Matrix, exact: bool) -> bool:
    """Return whether the kernels multiply by this matrix. Only the exact mode needs them for an unquantized one."""
    outputs, inputs = matrix.shape
    if outputs < MIN_DEVICE_INPUT_SIZE or inputs % BLOCK_INPUTS != 0:
        return False
    if matrix.scales is None:
        return exact
    return matrix.bits in SUPPORTED_BITS and matrix.mode == "affine"


def matmul_source(dispatcher: Dispatcher) -> str | None:
    """Return the Metal source for several rows on this chip, or None if MLX's built-in matmul must take those."""
    if not dispatcher.chip.has_neural_accelerators:
        return "matmul_simd"
    if not dispatcher.chip.has_tensor_operations:
        return None  # SIMD-group matrices may hang this chip: see stalls.py
    # Tensor operations round float32 to TF32, which has ten bits of mantissa.
    allows_tf32 = not dispatcher.precise and mx.config.get(TF32, 1)
    if dispatcher.dtype == mx.float32 and not allows_tf32:
        return None
    return "matmul_tensor"


def has_packed_matmul(dispatcher: Dispatcher) -> bool:
    """Return whether the variant `PACKED` can run on this chip, in this dtype."""
    return dispatcher.chip.has_packed_tensors and dispatcher.dtype != mx.float32


def exact_variant(source: str, matrix: Matrix) -> MatmulVariant:
    """Return the only variant of the exact mode. Its tile has the rows that one matrix operation takes in any case."""
    rows = TENSOR_ROWS if source == "matmul_tensor" else SIMD_MATRIX_ROWS
    return MatmulVariant(source, rows, _wide_columns(matrix), fuses_steps_before=True)


def raced_variants(
    dispatcher: Dispatcher, source: str | None, matrix: Matrix, gated: bool, rows: int
) -> dict[int, MatmulVariant]:
    """Return the variants that the autotuner compares, by their numbers.

    Args:
        dispatcher: Gives the chip and the dtype.
        source: What `matmul_source` returned.
        matrix: The weights.
        gated: Whether SwiGLU combines the two halves of the outputs.
        rows: The bucket of rows.
    """
    # The output rotation needs whole blocks in a tile, of the gate and of the up projection.
    fewest_columns = 2 * STRIP_COLUMNS if gated and matrix.input_signs is not None else STRIP_COLUMNS
    if rows == 1:
        return {WIDE: MatmulVariant("matmul_vector", rows, fewest_columns, fuses_steps_before=True)}
    if source is None:
        return {}

    tile_rows = max(rows, SIMD_MATRIX_ROWS)
    columns = _wide_columns(matrix)
    variants = {WIDE: MatmulVariant(source, tile_rows, columns, fuses_steps_before=True)}
    if rows < MIN_ROWS_FOR_ALL_VARIANTS:
        return variants
    variants[NARROW] = MatmulVariant(source, tile_rows, max(columns // 2, fewest_columns))
    packed = MatmulVariant("matmul_packed", max(rows, TENSOR_ROWS), columns)
    if _supports_packed(dispatcher, matrix, gated, packed.rows):
        variants[PACKED] = packed
    return variants


def _wide_columns(matrix: Matrix) -> int:
    outputs, _ = matrix.shape
    return 4 * STRIP_COLUMNS if outputs >= MIN_OUTPUTS_FOR_WIDEST_TILE else 2 * STRIP_COLUMNS


def _supports_packed(dispatcher: Dispatcher, matrix: Matrix, gated: bool, tile_rows: int) -> bool:
    if not has_packed_matmul(dispatcher) or matrix.bits != 4:
        return False
    outputs, inputs = matrix.shape
    width = outputs // 2 if gated else outputs
    input_sums = tile_rows * inputs // matrix.group_size
    return width % STRIP_COLUMNS == 0 and input_sums <= MAX_PACKED_INPUT_SUMS
