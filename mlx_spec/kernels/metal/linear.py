"""The linear layers of the `metal` backend. Beyond 32 rows they use MLX's built-in matmul, except in the exact mode."""

import mlx.core as mx

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.linear import ReferenceLinear
from mlx_spec.kernels.matrix import Matrix, Norm, stack
from mlx_spec.kernels.metal.dispatcher import Dispatcher
from mlx_spec.kernels.metal.matmul import Matmul
from mlx_spec.kernels.metal.matmul_variants import matmul_source, supports_matmul


def make_linear(dispatcher: Dispatcher, matrix: Matrix) -> "MetalLinear | None":
    """Return a layer that multiplies by `matrix`, or None if no kernel can.

    Raises:
        MlxSpecError: If the dispatcher is exact, and no kernel can.
    """
    if dispatcher.exact:
        _require_exact_kernel(dispatcher, matrix)
    return MetalLinear(dispatcher, matrix) if supports_matmul(matrix, dispatcher.exact) else None


def make_gated_linear(dispatcher: Dispatcher, gate: Matrix, up: Matrix) -> "MetalLinear | None":
    """Return a layer that also combines its two matrices by SwiGLU, or None if no kernel can."""
    if dispatcher.exact:
        _require_exact_kernel(dispatcher, gate)
    is_rotated = gate.input_signs is not None
    if gate.format != up.format or not supports_matmul(gate, dispatcher.exact) or is_rotated:
        return None
    return MetalLinear(dispatcher, stack([gate, up]), gated=True)


def _require_exact_kernel(dispatcher: Dispatcher, matrix: Matrix) -> None:
    """Raise an `MlxSpecError` that names the cause, unless our matmul can take any number of rows."""
    chip = dispatcher.chip
    if chip.has_neural_accelerators and not chip.has_tensor_operations:
        raise MlxSpecError(
            f"The exact mode needs macOS 26.2 or later on an {chip.name}. Update macOS, or load the model without "
            "`exact`."
        )
    if matmul_source(dispatcher) is None:
        raise MlxSpecError(
            f"The exact mode has no matmul in full float32 on an {chip.name}. Run the model in 16 bits, or load it "
            "without `exact`."
        )
    if not supports_matmul(matrix, exact=True):
        outputs, inputs = matrix.shape
        kind = "an unquantized" if matrix.scales is None else f"a {matrix.bits}-bit {matrix.mode}"
        raise MlxSpecError(
            f"The exact mode has no kernel for {kind} matrix of {outputs} x {inputs}. Use a model in 16 bits or with "
            "affine quantization to 4, 6 or 8 bits, or load this one without `exact`."
        )


class MetalLinear(ReferenceLinear):
    """A linear layer whose kernel also applies the norm, the bias, SwiGLU and the residual.

    Args:
        dispatcher: Chooses between the kernel and the reference implementation.
        matrix: The weights.
        gated: Whether `matrix` holds a gate projection and then an up projection, which SwiGLU combines.
    """

    def __init__(self, dispatcher: Dispatcher, matrix: Matrix, gated: bool = False) -> None:
        super().__init__(matrix, dispatcher.dtype, gated)
        self._matmul = Matmul(dispatcher, self._matrix, gated)

    def __call__(self, x: mx.array, norm: Norm | None = None, residual: mx.array | None = None) -> mx.array:
        return self._matmul(x, norm, residual, reference=lambda: ReferenceLinear.__call__(self, x, norm, residual))

    def logits(self, x: mx.array, norm: Norm | None = None) -> mx.array:
        return self._matmul(x, norm, None, reference=lambda: ReferenceLinear.logits(self, x, norm), float32_output=True)
