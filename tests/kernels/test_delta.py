import mlx.core as mx
import numpy as np
from hypothesis import example, given

from mlx_spec.kernels.delta import DeltaSpec, ReferenceDeltaNet
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.matrix import Norm
from tests.support.models import assert_close
from tests.support.trees import parent_lists, path_to

RNG = np.random.default_rng(0)
CONV = RNG.standard_normal((4, 352))
A_LOG = np.array([-6, -2, 0, 4.0])
DT_BIAS = RNG.standard_normal(4)
SPEC = DeltaSpec(2, 4, 24, 64, *(mx.array(a, mx.float32) for a in (CONV, A_LOG, DT_BIAS)), Norm(mx.ones(64), 1e-6))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def step(x, window, state):
    """Run one step of the published recurrence in float64, and return the output, the window and the state."""
    raw, z, b, a = np.split(x, [352, 608, 612])
    window = np.vstack([window, raw])
    mixed = (window * CONV).sum(axis=0)
    q, k, v = np.split(mixed * sigmoid(mixed), [48, 96])
    q, k = (np.repeat(p.reshape(2, 24), 2, axis=0) for p in (q, k))
    q, k = (p / np.sqrt((p**2).sum(axis=1, keepdims=True) + 1e-6) for p in (q, k))
    state = state * np.exp(-np.exp(A_LOG) * np.logaddexp(a + DT_BIAS, 0))[:, None, None]
    u = sigmoid(b)[:, None] * (v.reshape(4, 64) - np.einsum("hvk,hk->hv", state, k))
    state = state + u[:, :, None] * k[:, None]
    o = np.einsum("hvk,hk->hv", state, q) / 24**0.5
    return (o / np.sqrt((o**2).mean(axis=1, keepdims=True) + 1e-6)).flatten() * z * sigmoid(z), window[1:], state


@given(parents=parent_lists(64))
@example(parents=[-1, *range(62), 0])
def test_each_node_has_the_window_and_state_of_its_ancestors(backend, parents):
    rng = np.random.default_rng(len(parents))
    # The rows share a common part, because similar keys make the nodes depend strongly on each other.
    x = rng.standard_normal(616) + 0.5 * rng.standard_normal((len(parents), 616))
    after = {-1: (None, rng.standard_normal((3, 352)), rng.standard_normal((4, 64, 24)))}
    for node, parent in enumerate(parents):
        after[node] = step(x[node], *after[parent][1:])

    net = backend.delta_net(SPEC)
    for last in {0, len(parents) // 2, len(parents) - 1}:
        state = net.new_state()
        state.restore(*(mx.array(a, mx.float32) for a in after[-1][1:]))
        outputs = net(mx.array(x, mx.float32), state, TreeLayout.tree(9, parents))
        untouched = state.export()
        state.commit(path_to(parents, last))
        for ours, expected in zip((*state.export(), *untouched), (*after[last][1:], *after[-1][1:]), strict=True):
            assert_close(ours, expected, 1e-4)
        assert_close(outputs, np.stack([after[node][0] for node in range(len(parents))]), 2e-3)


def test_a_fork_commits_its_own_path_after_the_original_has_moved_on():
    x = RNG.standard_normal((3, 616))
    net = ReferenceDeltaNet(SPEC, mx.float32)
    state = net.new_state()
    net(mx.array(x, mx.float32), state, TreeLayout.tree(0, [-1, 0, 0]))
    fork = state.fork()
    state.commit([0, 1])
    net(mx.array(x, mx.float32), state, TreeLayout.chain(2, 3))
    state.commit([0, 1, 2])
    fork.commit([0, 2])
    _, *after_root = step(x[0], np.zeros((3, 352)), np.zeros((4, 64, 24)))
    _, *expected = step(x[2], *after_root)
    for ours, theirs in zip(fork.export(), expected, strict=True):
        assert_close(ours, theirs, 1e-4)
