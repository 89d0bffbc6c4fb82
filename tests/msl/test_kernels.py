"""Each Metal kernel against its reference implementation in float32, on awkward shapes and on those of Qwen3.5-9B."""

import random

import mlx.core as mx
import numpy as np
import pytest
import scipy.special

from mlx_spec.drafters.builder import PerDepthScorer, grow
from mlx_spec.drafters.pruning import prune
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.matrix import Norm
from mlx_spec.kernels.sampling import SamplingParams, log_softmax
from tests.support.arrays import matrix, normal
from tests.support.mac import stand_in_compiler
from tests.support.metal import CHIPS, metal_backend
from tests.support.models import assert_close
from tests.support.trees import path_to

pytestmark = pytest.mark.metal

F32 = mx.float32
F16 = mx.float16
BF16 = mx.bfloat16
TOLERANCES = {F32: 2e-3 if mx.metal.is_available() else 5e-5, F16: 4e-3, BF16: 3e-2}


def assert_near(actual, expected, dtype):
    assert_close(actual, expected, TOLERANCES[dtype] * mx.abs(expected).max().item())


def random_parents(size):
    rng = random.Random(size)
    return [-1] + [rng.choice([node - 1, rng.randrange(node)]) for node in range(1, size)]


def attention_spec(name):
    norm = Norm(1 + 0.1 * normal(256 if name == "9b" else 128), 1e-6)
    return {
        "9b": AttentionSpec(16, 4, 256, 1 / 16, Rope.plain(64, 1e7), (norm, norm), gated=True),
        "windowed": AttentionSpec(4, 2, 128, 0.09, Rope(Rope.plain(128, 1e4).periods, 1.2), (norm, norm), window=5),
        "wide window": AttentionSpec(2, 1, 64, 0.1, window=140),
        "odd": AttentionSpec(3, 1, 64, 0.125, Rope(Rope.plain(64, 1e4).periods, 1.0, interleaved=True)),
    }[name]


@pytest.mark.parametrize(
    ("name", "dtype", "nodes", "length"),
    [
        ("9b", BF16, 16, 300),
        ("9b", F16, 64, 33),
        ("9b", F32, 7, 129),
        ("9b", BF16, 1, 5),
        ("windowed", F32, 23, 40),
        ("windowed", BF16, 8, 2),
        ("wide window", F32, 9, 300),
        ("odd", F32, 2, 0),
        ("odd", F32, 3, 4200),
        ("odd", F16, 33, 128),
    ],
    ids=str,
)
def test_attention(name, dtype, nodes, length):
    spec = attention_spec(name)
    parents = random_parents(nodes)
    results = []
    query_heads = 2 * spec.heads if spec.gated else spec.heads
    x = normal(nodes, (query_heads + 2 * spec.kv_heads) * spec.head_dim).astype(dtype)
    for backend in (metal_backend(dtype), Backend()):
        attention = backend.attention(spec)
        cache = attention.make_cache()
        cache.restore(*(normal(spec.kv_heads, length, spec.head_dim, seed=s).astype(dtype) for s in (1, 2)))
        block = attention(x.astype(backend.dtype), [cache], [TreeLayout.block(length, nodes)]) if nodes < 10 else x
        tree = attention(x.astype(backend.dtype), [cache], [TreeLayout.tree(length, parents)])
        cache.commit(path_to(parents, nodes - 1))
        results.append((block, tree, *cache.export()))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, dtype)


@pytest.mark.parametrize(
    ("sizes", "dtype", "nodes"),
    [
        *(((16, 32, 128, 128), BF16, n) for n in (1, 16, 64)),
        *(((1, 2, 64, 32), F32, n) for n in (1, 2, 9, 64)),
        ((3, 3, 32, 96), F16, 33),
    ],
    ids=str,
)
def test_delta_net(sizes, dtype, nodes):
    key_heads, heads, key_dim, dim = sizes
    channels = 2 * key_heads * key_dim + heads * dim
    parents = random_parents(nodes)
    results = []
    constants = normal(4, channels), 2 * normal(heads) - 1, 3 * normal(heads, seed=1)
    x = normal(nodes, channels + heads * (dim + 2)).astype(dtype)
    for backend in (metal_backend(dtype), Backend()):
        net = backend.delta_net(DeltaSpec(*sizes, *constants, backend.norm(1 + 0.1 * normal(dim), 1e-6)))
        state = net.new_state()
        state.restore(normal(3, channels).astype(dtype), normal(heads, dim, key_dim))
        outputs = net(x.astype(backend.dtype), state, TreeLayout.tree(0, parents))
        state.commit(path_to(parents, nodes - 1))
        results.append((outputs, *state.export()))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, dtype)


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group", "dtype", "gated"),
    [
        (16, 4096, 4096, 64, BF16, False),
        (9, 12288, 128, 64, BF16, False),
        (8, 4096, 96, 64, F16, True),
        (2, 64, 33, 32, F32, False),
        (13, 640, 41, 128, F32, True),
        (1, 64, 32, 64, F32, True),
        (17, 64, 32, 64, F32, False),
    ],
    ids=str,
)
def test_matmul(chip, rows, inputs, outputs, group, dtype, gated):
    matrices = [matrix(outputs, inputs, 4, group, dtype, seed) for seed in range(2 if gated else 1)]
    x = normal(rows, inputs).astype(dtype)
    residual = normal(rows, outputs).astype(dtype)
    backends = metal_backend(dtype, chip), metal_backend(dtype, chip, stand_in_compiler), Backend()
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):  # without it, float32 does not get the tensor operations
        layers = [(backend.gated_linear if gated else backend.linear)(*matrices) for backend in backends]
    actual, stand_in, reference = (layer(x, residual=residual) for layer in layers)
    assert_near(actual, reference, dtype)
    assert backends[0]._library.launches == (1 if 2 <= rows <= 16 else 0)
    assert_near(stand_in, actual, F16 if dtype == F32 else dtype)  # what --mac runs; it rounds float32 as an M5 does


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


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"), [(16, 4096, 64, BF16), (1, 64, 96, F16), (3, 192, 32, F32)], ids=str
)
def test_rotations(rows, inputs, outputs, dtype):
    signs = {"input_signs": mx.sign(normal(inputs)), "output_signs": mx.sign(normal(outputs, seed=1))}
    gate, up = (matrix(outputs, inputs, dtype=F32, seed=seed).with_arrays(signs) for seed in (0, 1))
    x = normal(rows, inputs).astype(dtype)
    residual = normal(rows, outputs).astype(dtype)
    results = []
    for backend in (metal_backend(dtype), Backend()):
        norm = backend.norm(1 + 0.1 * normal(inputs), 1e-6, 0.1 * normal(inputs))
        results.append(mx.stack([backend.gated_linear(gate, up)(x, norm), backend.linear(up)(x, residual=residual)]))
    assert_near(*results, dtype)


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
            return log_softmax(3 * logits[step.tokens] + 0.1 * logits[step.depths + step.mask.sum(axis=1)])

        candidates = grow(backend, depths * pool, PerDepthScorer(ids, score), size, exhaustive, chain=False)
        return prune(candidates, DraftRequest(size, size - 1), size)

    assert tree(metal_backend()) == tree(Backend())
