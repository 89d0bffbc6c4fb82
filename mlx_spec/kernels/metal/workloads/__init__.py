"""The workloads on which each kernel is checked against its reference implementation, and raced against it.

A workload imitates consecutive layers of a model: each call waits for the one before it, and in a race the weights are
too large for the GPU's caches. Independent calls would overlap, and a reused matrix would be read from a cache. Either
would flatter a kernel that slows a real model down.

Each function in `WORKLOADS` takes a backend, the limits, and then the shape of a `KernelCase` as keywords.
"""

from functools import cache

from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.matmul import KERNEL_NAMES
from mlx_spec.kernels.metal.workloads import attention, delta, drafting, linear

# The keys are the kernels' names, as in the stored results and in `mlx-spec doctor --disable`.
WORKLOADS = attention.WORKLOADS | delta.WORKLOADS | linear.WORKLOADS | drafting.WORKLOADS
# The keys of each kernel's shape that do not affect its compilation, and their values in a check.
CHECK_SIZES = attention.CHECK_SIZES | delta.CHECK_SIZES | linear.CHECK_SIZES | drafting.CHECK_SIZES


@cache
def check_case(case: KernelCase) -> KernelCase:
    """Return the small case that launches the same specializations as `case`. Many cases have the same one."""
    shape = dict(case.shape) | {"check": True}
    if case.kernel in CHECK_SIZES:
        return KernelCase.of(case.kernel, case.dtype, **shape | CHECK_SIZES[case.kernel])
    shape = linear.matmul_check_shape(shape)
    return KernelCase.of(KERNEL_NAMES[shape["rows"]], case.dtype, **shape)
