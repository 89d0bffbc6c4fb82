"""Launches the 4-bit matmul for 2 to 16 rows. MLX's built-in matmul takes every other number of rows."""

import math

import mlx.core as mx

from mlx_spec.kernels.backend import TF32
from mlx_spec.kernels.linear import ReferenceLinear, rms_norm, swiglu
from mlx_spec.kernels.matrix import Matrix, Norm, stack
from mlx_spec.kernels.metal.dispatcher import Dispatcher, row_bucket
from mlx_spec.kernels.metal.library import MAX_THREADGROUP, Template

# The kernel's name for each number of rows. One source serves all three, but a user can switch each name off.
KERNEL_NAMES = {
    **dict.fromkeys(range(2, 5), "matmul_4"),
    **dict.fromkeys(range(5, 9), "matmul_8"),
    **dict.fromkeys(range(9, 17), "matmul_16"),
}
OUTPUTS_PER_THREADGROUP = 32
INPUTS_PER_STEP = 64
SIMD_MATRIX_ROWS = 8


def supports_matmul(matrix: Matrix) -> bool:
    """Return whether the kernels can multiply by a matrix of this quantization and shape."""
    outputs, inputs = matrix.shape
    is_affine_4_bit = matrix.bits == 4 and matrix.mode == "affine"
    return is_affine_4_bit and inputs % INPUTS_PER_STEP == 0 and outputs >= OUTPUTS_PER_THREADGROUP


def matmul_source(dispatcher: Dispatcher) -> str | None:
    """Return the Metal source of our matmul for this chip and dtype, or None if MLX's built-in matmul must be used."""
    if not dispatcher.chip.has_neural_accelerators:
        return "matmul_simd"
    if not dispatcher.chip.has_tensor_operations:
        return None  # SIMD-group matrices may hang this chip: see stalls.py
    # Tensor operations round float32 to TF32, which has ten bits of mantissa.
    allows_tf32 = not dispatcher.precise and mx.config.get(TF32, 1)
    if dispatcher.dtype == mx.float32 and not allows_tf32:
        return None
    return "matmul_tensor"


def make_linear(dispatcher: Dispatcher, matrix: Matrix) -> "MetalLinear | None":
    """Return a layer that multiplies by `matrix`, or None if no kernel can."""
    source = matmul_source(dispatcher)
    if source is None or not supports_matmul(matrix):
        return None
    return MetalLinear(dispatcher, source, matrix)


def make_gated_linear(dispatcher: Dispatcher, gate: Matrix, up: Matrix) -> "MetalLinear | None":
    """Return a layer that also combines its two matrices by SwiGLU, or None if no kernel can."""
    source = matmul_source(dispatcher)
    is_rotated = gate.input_signs is not None
    if source is None or gate.format != up.format or not supports_matmul(gate) or is_rotated:
        return None
    return MetalLinear(dispatcher, source, stack([gate, up]), gated=True)


class MetalLinear(ReferenceLinear):
    """A quantized linear layer whose kernel also applies the bias, SwiGLU and the residual.

    Args:
        dispatcher: Chooses between the kernel and the reference implementation.
        source: The Metal source for this chip, "matmul_simd" or "matmul_tensor".
        matrix: The weights.
        gated: Whether `matrix` holds a gate projection and then an up projection, which SwiGLU combines.
    """

    def __init__(self, dispatcher: Dispatcher, source: str, matrix: Matrix, gated: bool = False) -> None:
        super().__init__(matrix, dispatcher.dtype)
        outputs, inputs = matrix.shape
        self._dispatcher = dispatcher
        self._source = source
        self._gated = gated
        self._output_size = outputs // 2 if gated else outputs
        self._grid = (MAX_THREADGROUP, math.ceil(outputs / OUTPUTS_PER_THREADGROUP), 1)
        self._template: Template = [
            ("T", dispatcher.dtype),
            ("GROUP", matrix.group_size),
            ("GATED", gated),
            ("BIASED", matrix.bias is not None),
        ]
        shape = {"outputs": outputs, "inputs": inputs, "group_size": matrix.group_size, "gated": gated}
        self._cases_by_rows = {
            rows: dispatcher.case(name, rows=row_bucket(rows), **shape) for rows, name in KERNEL_NAMES.items()
        }

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        if norm is not None:
            x = rms_norm(x, norm)
        x = x.astype(self._dtype)
        case = self._cases_by_rows.get(x.shape[0])
        if case is None:
            return self._reference(x, residual)
        return self._dispatcher.run(
            case, kernel=lambda: self._launch(x, residual), reference=lambda: self._reference(x, residual)
        )

    def _reference(self, x: mx.array, residual: mx.array | None) -> mx.array:
        y = super().__call__(x)
        if self._gated:
            y = swiglu(*mx.split(y, 2, axis=-1))
        return y if residual is None else residual + y

    def _launch(self, x: mx.array, residual: mx.array | None) -> mx.array:
        matrix = self._matrix
        rows = x.shape[0]
        # `x` is the placeholder for an absent input, because it has the same dtype and address space.
        bias_input = x if matrix.bias is None else matrix.bias
        residual_input = x if residual is None else residual.astype(self._dtype)
        template = [*self._template, ("RESIDUAL", residual is not None)]
        if self._source == "matmul_simd":
            template.append(("ROW_TILES", math.ceil(rows / SIMD_MATRIX_ROWS)))
        (y,) = self._dispatcher.library.launch(
            self._source,
            inputs=[x, matrix.weight, matrix.scales, matrix.biases, bias_input, residual_input],
            template=template,
            grid=self._grid,
            threadgroup=(MAX_THREADGROUP, 1, 1),
            outputs=[((rows, self._output_size), self._dtype)],
        )
        return y
