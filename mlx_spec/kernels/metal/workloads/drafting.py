"""The workloads of the kernels that sample tokens and grow a draft tree."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase
from mlx_spec.kernels.metal.workloads.base import Workload, WorkloadLimits, normal, one_after_another
from mlx_spec.kernels.sampling import SamplingParams, log_softmax

DRAFT_DEPTH = 7


def _top_k(backend: Backend, limits: WorkloadLimits, rows: int, size: int, k: int) -> Workload:
    size = min(size, limits.vocabulary)

    def layer(logits: mx.array) -> mx.array:
        ids, logprobs = backend.top_k(logits, min(k, size))
        # The ids may differ at a tie, so the logits at those ids are compared.
        return mx.stack([logprobs, mx.take_along_axis(logits, ids, axis=1)])

    return one_after_another([layer] * limits.layers, normal(rows, size).astype(backend.dtype))


def _sample(backend: Backend, limits: WorkloadLimits, rows: int, size: int) -> Workload:
    settings = [SamplingParams(temperature=0.7, top_p=0.9, top_k=20, min_p=0.01), SamplingParams(temperature=1.0)]
    layers = [partial(backend.sample, sampling=sampling, keys=sampling.keys(range(rows))) for sampling in settings]
    logits = 4 * normal(rows, min(size, limits.vocabulary))  # A target's logits are float32 in every dtype.
    return one_after_another(layers, logits)


def _gumbel(backend: Backend, limits: WorkloadLimits, pool: int) -> Workload:
    layer = partial(backend.gumbel, keys=SamplingParams().keys(range(DRAFT_DEPTH)))
    tokens = mx.arange(DRAFT_DEPTH * pool).reshape(DRAFT_DEPTH, -1)
    return one_after_another([layer] * limits.layers, tokens)


def _rescore(backend: Backend, limits: WorkloadLimits, rows: int, pool: int, size: int) -> Workload:
    depth = limits.layers
    vectors = (normal(depth, pool, size) / size**0.5).astype(backend.dtype)
    logits = normal(depth, pool)
    layers = []
    for first_depth in range(depth):
        depths = (first_depth + mx.arange(rows)) % depth
        layers.append(partial(backend.rescore, vectors=vectors, logits=logits, depths=depths))
    return one_after_another(layers, normal(rows, size).astype(backend.dtype))


def _frontier(backend: Backend, limits: WorkloadLimits, pool: int) -> Workload:
    pool_ids = mx.arange(DRAFT_DEPTH * pool).reshape(DRAFT_DEPTH, -1)
    logprobs = log_softmax(3 * normal(DRAFT_DEPTH, pool))
    children = min(4, pool)
    width = min(2, pool)
    steps = DRAFT_DEPTH - 1
    capacity = 1 + 2 * steps

    def run() -> list[mx.array]:
        frontier = backend.frontier(root=0, pool_ids=pool_ids, children=children, capacity=capacity)
        outputs: list[mx.array] = []
        for _ in range(steps):
            # The factor depends on the token, so that two nodes of one depth give their children different scores.
            factor = 1 + 0.01 * frontier.step.tokens[:, None] % 0.7
            frontier.grow(logprobs[frontier.step.depths] * factor, width)
            outputs.extend(frontier.step)
        return [array.astype(mx.int32) for array in outputs]

    return run


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "frontier": _frontier,
    "gumbel": _gumbel,
    "rescore": _rescore,
    "sample": _sample,
    "top_k": _top_k,
}


def survey(dispatcher: Dispatcher) -> list[KernelCase]:
    """Return the cases that `mlx-spec doctor` autotunes: some shapes of Qwen3.5-9B and its drafter."""
    return [
        dispatcher.case("frontier", pool=512),
        dispatcher.case("gumbel", pool=512),
        dispatcher.case("rescore", rows=8, pool=512, size=4096),
        dispatcher.case("sample", rows=8, size=248320),
        dispatcher.case("top_k", rows=8, size=2**18, k=512),
    ]
