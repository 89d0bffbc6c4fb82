"""The workloads on which each kernel is checked and timed against its reference implementation.

A workload imitates consecutive layers of a model: each call waits for the one before it, and the weights are too
large for the GPU's caches. Independent calls would overlap, and a reused matrix would be read from a cache. Either
would flatter a kernel that slows a real model down.

Each function in `WORKLOADS` takes a backend, the limits, and then the shape of a `KernelCase` as keywords. The names
of those keywords are keys of the stored results, so they must not change.
"""

from mlx_spec.kernels.metal.workloads import attention, delta, drafting, linear

# The keys are the kernels' names, as in the stored results and in `mlx-spec doctor --disable`.
WORKLOADS = attention.WORKLOADS | delta.WORKLOADS | linear.WORKLOADS | drafting.WORKLOADS
SURVEYS = (attention.survey, delta.survey, linear.survey, drafting.survey)
