from unittest.mock import Mock

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given

from mlx_spec.kernels import compilation, delta_ops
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


def states_along(x, path):
    """Return the outputs of the rows `path`, and the window and the state after them, starting from zeros."""
    outputs = []
    window = np.zeros((3, 352))
    state = np.zeros((4, 64, 24))
    for node in path:
        output, window, state = step(x[node], window, state)
        outputs.append(output)
    return outputs, window, state


@pytest.mark.parametrize(
    ("parents", "path"),
    [([-1, 0, 0], [0, 2]), ([-1, 0, 0], []), ([-1, 0, 1], [0, 1]), (range(-1, 69), range(70)), (range(-1, 69), [0])],
)
def test_a_fork_commits_its_own_path_after_the_original_has_moved_on(parents, path):
    x = np.random.default_rng(0).standard_normal((len(parents), 616))
    net = ReferenceDeltaNet(SPEC, mx.float32)
    state = net.new_state()
    net(mx.array(x, mx.float32), state, TreeLayout.tree(0, parents))
    fork = state.fork()
    state.commit([0, 1])
    net(mx.array(x[:3], mx.float32), state, TreeLayout.chain(2, 3))
    state.commit([0, 1, 2])
    fork.commit(path)
    _, *expected = states_along(x, path)
    for ours, theirs in zip(fork.export(), expected, strict=True):
        assert_close(ours, theirs, 1e-4)


def test_a_deep_tree_of_equal_keys_stays_accurate():
    """With no decay and full writes, the nodes depend on each other as strongly as they can."""
    row = np.random.default_rng(0).standard_normal(616)
    row[608:612] = 10
    row[612:] = -20
    x = np.tile(row, (64, 1))
    net = ReferenceDeltaNet(SPEC, mx.float32)
    outputs = net(mx.array(x, mx.float32), net.new_state(), TreeLayout.tree(0, [-1, *range(62), 0]))
    expected, _, _ = states_along(x, range(63))
    assert_close(outputs[:63], np.stack(expected), 2e-3)


def test_trees_of_one_size_share_a_trace(monkeypatch):
    monkeypatch.setattr(compilation, "should_compile", lambda: True)
    traced = Mock(wraps=delta_ops._invert_triangular)
    monkeypatch.setattr(delta_ops, "_invert_triangular", traced)
    for parents in ([-1, 0, 0, 0, 0, 0], [-1, 0, 1, 2, 3, 0]):
        net = ReferenceDeltaNet(SPEC, mx.float32)
        net(mx.zeros((6, 616)), net.new_state(), TreeLayout.tree(0, parents))
    assert traced.call_count == 1


@pytest.mark.slow  # On a CPU, each fused kernel starts a C++ compiler.
@pytest.mark.parametrize(
    ("parents", "path"),
    [([-1], [0]), ([-1, 0, 1, 2], [0, 1, 2, 3]), ([-1, 0, 0, 2, 1], [0, 2, 3]), ([-1, 0, 1, 1, 3], [0])],
)
def test_the_compiled_reference_implementation_is_right(monkeypatch, parents, path):
    monkeypatch.setattr(compilation, "should_compile", lambda: True)
    x = np.random.default_rng(0).standard_normal((len(parents), 616))
    net = ReferenceDeltaNet(SPEC, mx.float32)
    state = net.new_state()
    outputs = net(mx.array(x, mx.float32), state, TreeLayout.tree(0, parents))
    state.commit(path)
    for ours, theirs in zip((outputs[mx.array(path)], *state.export()), states_along(x, path), strict=True):
        assert_close(ours, np.array(theirs), 2e-3)
