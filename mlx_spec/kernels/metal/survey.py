"""The cases that `mlx-spec doctor` autotunes without loading a model: some shapes of Qwen3.5-9B and its drafter."""

import mlx.core as mx

from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.records import read_switched_off
from mlx_spec.kernels.metal.workloads import SURVEYS


def survey_cases(autotuner: Autotuner) -> list[KernelCase]:
    """Return the cases in each dtype, without the kernels that are switched off or that this Mac would never use."""
    dispatchers = [autotuner.backend(dtype).dispatcher for dtype in (mx.bfloat16, mx.float16, mx.float32)]
    dispatchers.append(autotuner.backend(mx.bfloat16, exact=True).dispatcher)
    switched_off = read_switched_off()
    cases: list[KernelCase] = []
    for dispatcher in dispatchers:
        for survey in SURVEYS:
            cases.extend(case for case in survey(dispatcher) if case.kernel not in switched_off)
    return list(dict.fromkeys(cases))
