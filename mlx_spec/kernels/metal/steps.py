"""The steps that a kernel can apply around a matmul, and the inputs that they need."""

from enum import IntFlag

import mlx.core as mx

from mlx_spec.kernels.matrix import Norm
from mlx_spec.kernels.metal.library import MAX_THREADGROUP, MetalLibrary


class Step(IntFlag):
    """The flags of the template parameter `STEPS`, in the steps' order. `metal/matmul_inputs.metal` repeats them."""

    NORM = 1
    NORM_BIAS = 2
    ROTATE_INPUT = 4
    LATE_NORM = 8  # The products are divided by the root mean square, and not the inputs. That saves a pass over those.
    ROTATE_OUTPUT = 16
    BIAS = 32
    SWIGLU = 64
    RESIDUAL = 128


NO_STEPS = Step(0)
NORM_WITH_BIAS = Step.NORM | Step.NORM_BIAS
STEPS_BEFORE = Step.NORM | Step.NORM_BIAS | Step.ROTATE_INPUT


def norm_steps(norm: Norm | None) -> Step:
    """Return the steps of a norm."""
    if norm is None:
        return NO_STEPS
    return Step.NORM if norm.bias is None else NORM_WITH_BIAS


def norm_inputs(x: mx.array, norm: Norm | None) -> tuple[mx.array, mx.array, float]:
    """Return a kernel's `norm_weight`, `norm_bias` and `eps`. `x` is the placeholder for an absent array."""
    if norm is None:
        return x, x, 0.0
    bias = x if norm.bias is None else norm.bias.astype(x.dtype)
    return norm.weight.astype(x.dtype), bias, float(norm.eps)


def launch_rotate_in(library: MetalLibrary, x: mx.array, norm: Norm | None, signs: mx.array) -> mx.array:
    """Return `x [rows, size]` after the norm and the input rotation. `signs` must have the type of `x`."""
    (rotated,) = library.launch(
        "rotate_in",
        inputs=[x, *norm_inputs(x, norm), signs],
        template=[("T", x.dtype), ("STEPS", int(norm_steps(norm) | Step.ROTATE_INPUT))],
        grid=(MAX_THREADGROUP, x.shape[0], 1),
        threadgroup=(MAX_THREADGROUP, 1, 1),
        outputs=[(x.shape, x.dtype)],
    )
    return rotated
