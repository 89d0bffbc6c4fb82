"""The Gated DeltaNet kernels against the reference implementation, on awkward shapes and the 9B's."""

import pytest

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.layout import TreeLayout
from tests.msl.kernels.common import BF16, F16, F32, assert_near, random_parents
from tests.support.arrays import normal
from tests.support.metal import metal_backend
from tests.support.trees import path_to

pytestmark = pytest.mark.metal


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


SHAPES = {
    "delta_net": {
        "rows": 16,
        "chain": False,
        "key_heads": 1,
        "value_heads": 2,
        "key_dim": 64,
        "value_dim": 64,
        "taps": 4,
    }
}
FAULTS = [("delta_net", "known += gram[t][j] * u[j];", ""), ("delta_net", "g * s[i] + u", "s[i] + u")]
BARRIER_CHECKS = {"delta_tree.metal": lambda: test_delta_net((1, 2, 32, 64), F32, nodes=9)}
