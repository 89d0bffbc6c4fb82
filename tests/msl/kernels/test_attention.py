"""The attention kernels against the reference implementation, on awkward shapes and the 9B's."""

import pytest

from mlx_spec.kernels.attention import AttentionSpec, Rope
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.matrix import Norm
from tests.msl.kernels.common import BF16, F16, F32, assert_near, random_parents
from tests.support.arrays import normal
from tests.support.metal import metal_backend
from tests.support.trees import path_to

pytestmark = pytest.mark.metal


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


SHAPES = {
    "attention": {
        "rows": 16,
        "context": 64,
        "heads": 2,
        "kv_heads": 1,
        "head_dim": 64,
        "rope_dims": 32,
        "window": 0,
        "normed": True,
        "gated": True,
    }
}
FAULTS = [("attention", "visible[row * pending + key]", "key <= row")]
BARRIER_CHECKS = {"attention_split.metal": lambda: test_attention("9b", F32, nodes=2, length=40)}
