"""The workloads of the kernels that sample tokens and grow a draft tree."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import Guessing
from mlx_spec.kernels.linear import ReferenceLinear
from mlx_spec.kernels.matrix import Matrix
from mlx_spec.kernels.metal.dispatcher import Dispatcher, KernelCase
from mlx_spec.kernels.metal.rescoring import ONE_THREADGROUP_PER_NODE, SPLIT_POOL
from mlx_spec.kernels.metal.sampling import SPLIT_ROWS, WHOLE_ROWS
from mlx_spec.kernels.metal.workloads.base import Workload, WorkloadLimits, normal, one_after_another
from mlx_spec.kernels.sampling import SamplingParams, log_softmax

DRAFT_DEPTH = 7
FRONTIER_STEPS = 3
EMBEDDING_ROWS = 64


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


def _embed(backend: Backend, limits: WorkloadLimits, size: int, bits: int) -> Workload:
    table = ReferenceLinear(Matrix(normal(EMBEDDING_ROWS, size)).astype(backend.dtype).quantized(bits), backend.dtype)
    ids = mx.arange(EMBEDDING_ROWS - 1, 0, -4)
    return one_after_another([partial(backend.embed, table)] * limits.layers, ids)


def _rescore(backend: Backend, limits: WorkloadLimits, rows: int, pool: int, size: int, bits: int) -> Workload:
    table_rows = min(DRAFT_DEPTH * pool, max(pool, limits.matrix_weights // size))
    matrix = Matrix(normal(table_rows, size) / size**0.5).astype(backend.dtype)
    table = ReferenceLinear(matrix.quantized(bits) if bits else matrix, backend.dtype)
    pool_ids = (mx.arange(DRAFT_DEPTH * pool) % table_rows).reshape(DRAFT_DEPTH, pool)
    logits = normal(DRAFT_DEPTH, pool)
    step_depths = [(1 + step + mx.arange(rows)) % DRAFT_DEPTH for step in range(limits.layers)]
    queries = normal(rows, size, seed=1).astype(backend.dtype)
    mx.eval(pool_ids, logits, step_depths)

    def run() -> list[mx.array]:
        rescore = backend.rescorer(table, pool_ids, logits)  # What it prepares for a round is part of its time.
        return one_after_another([partial(rescore, depths=depths) for depths in step_depths], queries)()

    return run


def _frontier(backend: Backend, limits: WorkloadLimits, pool: int) -> Workload:
    pool_ids = mx.arange(DRAFT_DEPTH * pool).reshape(DRAFT_DEPTH, -1)
    logprobs = log_softmax(3 * normal(DRAFT_DEPTH, pool))
    # The guesses come from similar scores, so that some are right and some are wrong.
    guessing = Guessing(log_softmax(logprobs + 2 * normal(DRAFT_DEPTH, pool, seed=1)), first_width=DRAFT_DEPTH)
    children = min(4, pool)
    width = min(4, pool)
    capacity = DRAFT_DEPTH + FRONTIER_STEPS * width

    def run() -> list[mx.array]:
        frontier = backend.frontier(0, pool_ids, children, capacity, guessing)
        outputs: list[mx.array] = []
        for _ in range(FRONTIER_STEPS):
            # The factor depends on the token, so that two nodes of one depth give their children different scores.
            factor = 1 + 0.01 * frontier.step.tokens[:, None] % 0.7
            frontier.grow(logprobs[frontier.step.depths] * factor, width)
            outputs.extend(frontier.step)
        return [array.astype(mx.int32) for array in outputs]

    return run


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "embed": _embed,
    "frontier": _frontier,
    "gumbel": _gumbel,
    "rescore": _rescore,
    "sample": _sample,
    "top_k": _top_k,
}


def survey(dispatcher: Dispatcher) -> list[KernelCase]:
    """Return the cases that `mlx-spec doctor` autotunes: some shapes of Qwen3.5-9B and its drafter."""
    return [
        dispatcher.case("embed", size=4096, bits=4),
        dispatcher.case("frontier", pool=512),
        dispatcher.case("gumbel", pool=512),
        dispatcher.case("rescore", variant=ONE_THREADGROUP_PER_NODE, rows=8, pool=512, size=4096, bits=4),
        dispatcher.case("rescore", variant=SPLIT_POOL, rows=8, pool=512, size=4096, bits=4),
        dispatcher.case("sample", rows=8, size=248320),
        dispatcher.case("top_k", variant=WHOLE_ROWS, rows=8, size=2**17, k=512),
        dispatcher.case("top_k", variant=SPLIT_ROWS, rows=8, size=2**17, k=512),
    ]
