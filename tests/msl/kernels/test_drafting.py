"""The sampling and drafting kernels against the reference implementation, on awkward shapes and the 9B's."""

import mlx.core as mx
import numpy as np
import pytest
import scipy.special

from mlx_spec.drafters.builder import PerDepthScorer, SearchGoal, grow
from mlx_spec.drafters.pruning import prune
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.sampling import SamplingParams, log_softmax
from tests.msl.kernels.common import BF16, F16, F32, assert_near
from tests.support.arrays import normal
from tests.support.metal import make_autotuner, metal_backend
from tests.support.models import assert_close

pytestmark = pytest.mark.metal


@pytest.mark.parametrize(
    ("size", "k", "dtype"),
    [(248320, 512, BF16), (49152, 32, F16), (1025, 512, F32), (1024, 1, F32), (3, 3, F32), (700, 513, F32)],
    ids=str,
)
def test_top_k(size, k, dtype):
    logits = (3 * normal(2, size)).astype(dtype)
    ids, logprobs = metal_backend(dtype).top_k(logits, k)
    assert ids.tolist() == np.argsort(-np.array(logits.astype(F32)), kind="stable")[:, :k].tolist()
    all_logprobs = scipy.special.log_softmax(np.array(logits.astype(F32), float), axis=1)
    assert_close(logprobs, -np.sort(-all_logprobs)[:, :k], 1e-4)


def test_top_k_when_the_best_crowd_into_few_sets_or_all_tie():
    crowded = mx.where(mx.arange(65536) % 1024 < 60, 9 + normal(65536), -mx.inf)
    logits = mx.stack([crowded, mx.zeros(65536)])
    ids, _ = metal_backend().top_k(logits, 64)
    assert ids.tolist() == np.argsort(-np.array(logits), kind="stable")[:, :64].tolist()


@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.6}, {"top_k": 7}, {"top_p": 0.95, "top_k": 40, "min_p": 0.03}], ids=str
)
@pytest.mark.parametrize(
    ("rows", "size", "dtype"), [(1, 248320, BF16), (24, 777, F16), (24, 300, F32), (1, 5, F32)], ids=str
)
def test_sample(rows, size, dtype, filters):
    logits = (2 * normal(rows, size)).astype(dtype)
    sampling = SamplingParams(2.5, seed=rows, **filters)
    keys = sampling.keys(range(rows))
    expected = Backend().sample(logits, sampling, keys)
    assert metal_backend(dtype).sample(logits, sampling, keys).tolist() == expected.tolist()


def test_the_exact_mode_samples_with_the_kernel_even_if_it_is_slower(empty_cache):
    autotuner = make_autotuner(kernel_seconds=3.0)
    backend = autotuner.backend(BF16, exact=True)
    logits = 2 * normal(8, 1100)
    sampling = SamplingParams(1.5, top_p=0.9, top_k=50)
    keys = sampling.keys(range(8))
    together = backend.sample(logits, sampling, keys).tolist()
    launches = autotuner.library.launches
    alone = [backend.sample(logits[row : row + 1], sampling, keys[row : row + 1]).item() for row in range(8)]
    assert alone == together == Backend().sample(logits, sampling, keys).tolist()
    assert autotuner.library.launches == launches + 8


@pytest.mark.parametrize("shape", [(15, 512), (1, 7), (3, 33)], ids=str)
def test_gumbel(shape):
    tokens = (mx.abs(normal(*shape)) * 50000).astype(mx.int32)
    keys = SamplingParams().keys(range(shape[0]))
    assert_close(metal_backend().gumbel(tokens, keys), Backend().gumbel(tokens, keys), 1e-4)


@pytest.mark.parametrize(
    ("pool", "size", "dtype"), [(512, 4096, BF16), (5, 200, F16), (33, 8, F32), (9, 6, F32)], ids=str
)
def test_rescore(pool, size, dtype):
    queries = normal(2, size).astype(dtype)
    vectors = (normal(3, pool, size) / size**0.5).astype(dtype)
    rest = normal(3, pool), mx.array([2, 0])
    expected = Backend().rescore(queries.astype(F32), vectors.astype(F32), *rest)
    assert_near(metal_backend(dtype).rescore(queries, vectors, *rest), expected, F32)


@pytest.mark.parametrize("exhaustive", [False, True])
@pytest.mark.parametrize(("depths", "pool", "size"), [(15, 512, 16), (7, 32, 64), (1, 3, 2), (3, 2, 40), (2, 70, 7)])
def test_frontier(depths, pool, size, exhaustive):
    ids = mx.arange(depths * pool).reshape(depths, pool)
    logits = normal(depths * pool + 1, pool)

    def tree(backend):
        def score(step):  # it depends on each field of the expansion step
            return log_softmax(3 * logits[step.tokens] + 0.1 * logits[step.depths + step.parts[0].mask.sum(axis=1)])

        goal = SearchGoal(depths * pool, size, exhaustive)
        (search,) = grow(backend, [goal], PerDepthScorer([depths], ids, score))
        return prune(search.read(), DraftRequest(size, size - 1), size)

    assert tree(metal_backend()) == tree(Backend())


SHAPES = {
    "frontier": {"pool": 16},
    "gumbel": {"pool": 16},
    "rescore": {"rows": 8, "pool": 16, "size": 128},
    "sample": {"rows": 8, "size": 1100},
    "top_k": {"rows": 8, "size": 1100, "k": 16},
}
FAULTS = [
    ("frontier", "+ logprob;", ";"),
    ("gumbel", "keys[2 * row + 1]", "0u"),
    ("rescore", "depths[node] * pool + ", ""),
    ("sample", "temperature * ", "0.0f * "),
    ("top_k", " - precise::log(sum)", " * INFINITY"),
]
BARRIER_CHECKS = {
    "grow.metal": lambda: test_frontier(depths=3, pool=40, size=12, exhaustive=False),
    "sample.metal": lambda: test_sample(1, 300, F32, {"top_k": 7}),
    "top_k.metal": lambda: test_top_k(2000, 5, F32),
}
