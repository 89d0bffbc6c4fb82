"""Launches the matmul, fused with the steps around it. `metal/matmul.metal` describes the inputs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_spec.kernels.linear import rms_norm
from mlx_spec.kernels.matrix import Matrix, Norm
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase, row_bucket
from mlx_spec.kernels.metal.library import MAX_THREADGROUP, Template
from mlx_spec.kernels.metal.matmul_variants import (
    STRIP_COLUMNS,
    WIDE,
    MatmulVariant,
    exact_variant,
    matmul_source,
    raced_variants,
)
from mlx_spec.kernels.metal.steps import NO_STEPS, STEPS_BEFORE, Step, launch_rotate_in, norm_inputs, norm_steps

# The kernel's name for each bucket of rows. A user can switch each name off.
KERNEL_NAMES = {
    1: "matmul_1",
    2: "matmul_4",
    3: "matmul_4",
    4: "matmul_4",
    8: "matmul_8",
    16: "matmul_16",
    32: "matmul_32",
}
MAX_ROWS = max(KERNEL_NAMES)
EXACT_ROWS = 16  # The exact mode has one case for all numbers of rows, which is that of this bucket.
THREADGROUP = (MAX_THREADGROUP, 1, 1)


class _MatmulLaunch(NamedTuple):
    """All of a launch that does not change from call to call."""

    case: KernelCase
    variant: MatmulVariant
    template: Template
    tiles: int


class _MatmulPlan(NamedTuple):
    """The variants for one kind of call, and how to launch each."""

    cases: tuple[KernelCase, ...]
    launches: dict[KernelCase, _MatmulLaunch]


class Matmul:
    """Multiplies by one matrix with our kernels, and applies all the steps that belong to it.

    Args:
        dispatcher: Chooses among the variants and the reference implementation.
        matrix: The weights, with the bias and the rotations if there are any. Its floats have the dispatcher's type.
        gated: Whether `matrix` holds a gate projection and then an up projection, which SwiGLU combines.
    """

    def __init__(self, dispatcher: Dispatcher, matrix: Matrix, gated: bool) -> None:
        outputs, _ = matrix.shape
        self._dispatcher = dispatcher
        self._matrix = matrix
        self._gated = gated
        self._output_size = outputs // 2 if gated else outputs
        self._source = matmul_source(dispatcher)
        # The weights of an unquantized matrix are also the placeholder for its scales and biases.
        biases = matrix.biases if matrix.zero_points is None else matrix.zero_points
        self._weights = [matrix.weight] * 3 if matrix.scales is None else [matrix.weight, matrix.scales, biases]
        self._signs = None
        self._steps = NO_STEPS
        if matrix.input_signs is not None and matrix.output_signs is not None:
            self._signs = mx.concatenate([matrix.input_signs, matrix.output_signs]).astype(dispatcher.dtype)
            self._steps |= Step.ROTATE_INPUT | Step.ROTATE_OUTPUT
        if matrix.bias is not None:
            self._steps |= Step.BIAS
        if gated:
            self._steps |= Step.SWIGLU
        self._plans: dict[tuple[int, Step, bool, bool], _MatmulPlan] = {}
        mx.eval(matrix.arrays, self._signs)

    def __call__(
        self,
        x: mx.array,
        norm: Norm | None,
        residual: mx.array | None,
        reference: Callable[[], mx.array],
        float32_output: bool = False,
    ) -> mx.array:
        """Return what a `Linear` does, or call `reference` if no kernel is faster at this number of rows."""
        dispatcher = self._dispatcher
        rows = x.shape[0]
        if rows > MAX_ROWS and not dispatcher.exact:
            return reference()
        bucket = EXACT_ROWS if dispatcher.exact else row_bucket(rows)
        key = (bucket, norm_steps(norm), residual is not None, float32_output)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._make_plan(*key)
            self._plans[key] = plan
        output_dtype = mx.float32 if float32_output else dispatcher.dtype

        def kernel(case: KernelCase) -> mx.array:
            return self._launch(plan.launches[case], x, norm, residual, output_dtype)

        if dispatcher.exact:
            return dispatcher.run_exact(plan.cases, kernel)
        return dispatcher.run_fastest(plan.cases, kernel, reference) if plan.cases else reference()

    def _make_plan(self, rows: int, steps_of_norm: Step, has_residual: bool, float32_output: bool) -> _MatmulPlan:
        dispatcher = self._dispatcher
        matrix = self._matrix
        outputs, inputs = matrix.shape
        steps = self._steps | steps_of_norm
        if has_residual:
            steps |= Step.RESIDUAL
        shape = {"outputs": outputs, "inputs": inputs, "bits": matrix.bits, "group_size": matrix.group_size}
        # With these flags the workload launches the very code that this layer does. Those that are off are left out.
        flags = {
            "normed": Step.NORM in steps,
            "norm_bias": Step.NORM_BIAS in steps,
            "rotated": Step.ROTATE_INPUT in steps,
            "biased": Step.BIAS in steps,
            "residual": has_residual,
            "zero_points": matrix.zero_points is not None,
            "float32_output": float32_output,
            "exact": dispatcher.exact,
        }
        shape |= {name: True for name, is_set in flags.items() if is_set}
        # A bias must be added to normalized inputs. In float16, inputs that are not normalized could overflow.
        if steps_of_norm == Step.NORM and dispatcher.dtype != mx.float16:
            steps |= Step.LATE_NORM
        unfused_steps = steps & ~(STEPS_BEFORE | Step.LATE_NORM)
        if dispatcher.exact:
            assert self._source is not None, "A layer that cannot be exact is refused when it is built."
            variants = {WIDE: exact_variant(self._source, matrix)}
        else:
            variants = raced_variants(dispatcher, self._source, matrix, self._gated, rows)

        launches = {}
        for number, variant in variants.items():
            case = dispatcher.case(KERNEL_NAMES[rows], rows=rows, gated=self._gated, variant=number, **shape)
            template: Template = [
                ("T", dispatcher.dtype),
                ("OUT", mx.float32 if float32_output else dispatcher.dtype),
                ("BITS", matrix.bits),
                ("GROUP", matrix.group_size),
                ("ROWS", variant.rows),
                ("STRIPS", variant.columns // STRIP_COLUMNS),
                ("STEPS", int(steps if variant.fuses_steps_before else unfused_steps)),
            ]
            launches[case] = _MatmulLaunch(case, variant, template, tiles=math.ceil(outputs / variant.columns))
        return _MatmulPlan(tuple(launches), launches)

    def _launch(
        self, launch: _MatmulLaunch, x: mx.array, norm: Norm | None, residual: mx.array | None, output_dtype: mx.Dtype
    ) -> mx.array:
        library = self._dispatcher.library
        dtype = self._dispatcher.dtype
        matrix = self._matrix
        variant = launch.variant
        rows = x.shape[0]
        if not variant.fuses_steps_before:
            if self._signs is not None:
                x = launch_rotate_in(library, x.astype(dtype), norm, self._signs)
            elif norm is not None:
                x = rms_norm(x, norm)
            norm = None
        x = x.astype(dtype)
        # `x` is the placeholder for an absent input, because it has the same dtype and address space.
        inputs = [
            x,
            *self._weights,
            *norm_inputs(x, norm),
            x if self._signs is None else self._signs,
            x if matrix.bias is None else matrix.bias,
            x if residual is None else residual.astype(dtype),
        ]
        # The blocks of rows are on the first axis, so those that share weights run together and find them in a cache.
        grid = (MAX_THREADGROUP * math.ceil(rows / variant.rows), launch.tiles, 1)
        outputs = [((rows, self._output_size), output_dtype)]
        key = (launch.case, rows, None if norm is None else norm.eps)
        (y,) = library.launch(variant.source, inputs, launch.template, grid, THREADGROUP, outputs, key)
        return y
