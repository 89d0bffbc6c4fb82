"""The cases that `mlx-spec doctor` autotunes without loading a model: some shapes of Qwen3.5-9B and its drafter."""

import mlx.core as mx

from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.records import read_switched_off

_ATTENTION = {"heads": 16, "kv_heads": 4, "head_dim": 256, "rope_dims": 64, "window": 0, "normed": True, "gated": True}
_DELTA_NET = {"key_heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128, "taps": 4}
_GATE_UP = {"outputs": 24576, "inputs": 4096, "group_size": 64, "gated": True}
_DOWN = {"outputs": 4096, "inputs": 12288, "group_size": 64, "gated": False}

SHAPES: list[tuple[str, dict[str, int]]] = [
    ("attention", {"rows": 16, "context": 1024, **_ATTENTION}),
    ("attention", {"rows": 8, "context": 8192, **_ATTENTION}),
    ("delta_net", {"rows": 1, "chain": True, **_DELTA_NET}),
    ("delta_net", {"rows": 16, "chain": False, **_DELTA_NET}),
    ("frontier", {"pool": 512}),
    ("gumbel", {"pool": 512}),
    ("matmul_4", {"rows": 4, **_GATE_UP}),
    ("matmul_8", {"rows": 8, **_DOWN}),
    ("matmul_16", {"rows": 16, **_GATE_UP}),
    ("rescore", {"rows": 8, "pool": 512, "size": 4096}),
    ("rotate", {"rows": 1, "inputs": 2048, "outputs": 4096, "gated": True}),
    ("sample", {"rows": 8, "size": 248320}),
    ("top_k", {"rows": 8, "size": 2**18, "k": 512}),
]


def survey_cases(autotuner: Autotuner) -> list[KernelCase]:
    """Return `SHAPES` in each dtype, without the kernels that are switched off or that this Mac would never use."""
    switched_off = read_switched_off()
    cases = []
    for kernel, shape in SHAPES:
        if kernel in switched_off:
            continue
        for dtype in (mx.bfloat16, mx.float16, mx.float32):
            if kernel.startswith("matmul") and autotuner.backend(dtype).matmul_source is None:
                continue
            cases.append(KernelCase.of(kernel, dtype, **shape))
    return cases
