"""The Gated DeltaNet kernels against the reference implementation, on awkward shapes and the 9B's."""

import itertools
from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.delta import DeltaSpec
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.metal.delta import MetalDeltaNet
from tests.msl.kernels.common import BF16, F16, F32, assert_near, random_parents
from tests.support.arrays import normal
from tests.support.metal import UseEveryKernel, metal_backend
from tests.support.trees import path_to

pytestmark = pytest.mark.metal

SMALL = (1, 2, 32, 64)  # key heads, value heads, key dim and value dim
TREE = [-1, 0, 0, 1, 2, 1, 5, 3, 4]  # The walk has to go back twice.


def chain(rows):
    return list(range(-1, rows - 1))


def make_spec(backend, sizes, conv_width=4):
    key_heads, value_heads, key_dim, value_dim = sizes
    conv = normal(conv_width, 2 * key_heads * key_dim + value_heads * value_dim)
    a_log = normal(value_heads) - 3
    dt_bias = 3 * normal(value_heads, seed=1)
    return DeltaSpec(*sizes, conv, a_log, dt_bias, backend.norm(1 + 0.1 * normal(value_dim), 1e-6))


class Layer:
    """A layer with random weights, and random inputs and states that are the same on every backend."""

    def __init__(self, backend, sizes, dtype, conv_width=4):
        self.spec = make_spec(backend, sizes, conv_width)
        self.net = backend.delta_net(self.spec)
        self._backend = backend
        self._dtype = dtype

    def state(self):
        spec = self.spec
        state = self.net.new_state()
        window = normal(spec.conv_width - 1, spec.channels).astype(self._dtype)
        state.restore(window, 0.1 * normal(spec.value_heads, spec.value_dim, spec.key_dim))
        return state

    def inputs(self, rows, seed=0):
        return normal(rows, self.spec.input_size, seed=seed).astype(self._dtype).astype(self._backend.dtype)

    def run(self, state, parents, seed=0):
        return self.net(self.inputs(len(parents), seed), state, TreeLayout.tree(0, parents))


def run_rounds(layer, rounds):
    """Return the outputs of all rounds and the final state. A round is a tree and the last node to commit, if any."""
    state = layer.state()
    results = []
    for seed, (parents, last) in enumerate(rounds):
        results.append(layer.run(state, parents, seed))
        if last is not None:
            state.commit(path_to(parents, last))
    return [*results, *state.export()]


def assert_all_near(actual, expected, dtype):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, dtype)


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert mx.array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("sizes", "dtype", "nodes", "variant", "conv_width"),
    [
        ((2, 4, 128, 128), BF16, 16, 0, 4),
        ((2, 4, 128, 128), BF16, 16, 1, 4),
        (SMALL, F32, 64, 0, 4),
        (SMALL, F32, 9, 1, 4),
        ((2, 2, 64, 96), F16, 33, 0, 2),
        *(pytest.param((16, 32, 128, 128), BF16, 64, variant, 4, marks=pytest.mark.slow) for variant in (0, 1)),
    ],
    ids=str,
)
def test_delta_net(sizes, dtype, nodes, variant, conv_width):
    rounds = [(random_parents(nodes), nodes - 1), (TREE, 0), (chain(1), 0)]
    actual = run_rounds(Layer(metal_backend(dtype, variant=variant), sizes, dtype, conv_width), rounds)
    assert_all_near(actual, run_rounds(Layer(Backend(), sizes, dtype, conv_width), rounds), dtype)


# Each kind of pass is committed in whole or in part, dropped with the empty path (-1), and never committed (None).
MIXED_ROUNDS = [
    *((TREE, 7), (chain(1), 0), (chain(66), 65), (TREE, -1), (TREE, 6), (chain(66), None), (chain(5), 2)),
    *((TREE, None), (chain(65), 1), (chain(1), None), (chain(65), -1), (chain(1), -1), (chain(3), 2), (TREE, 8)),
]


class UseKernelInTurns(UseEveryKernel):
    """A kernel selector that chooses the kernel or its reference implementation by a repeating pattern."""

    def __init__(self, pattern):
        super().__init__()
        self._turns = itertools.cycle(pattern)

    def fastest(self, variants):
        return variants[0] if next(self._turns) else None


@pytest.mark.parametrize("pattern", [(1,), (1, 0), (1, 1, 0), (1, 0, 0)], ids=str)
def test_the_kernel_and_the_reference_implementation_continue_from_each_others_state(pattern):
    backend = metal_backend()
    layer = Layer(backend, SMALL, F32)
    layer.net = MetalDeltaNet(replace(backend.dispatcher, selector=UseKernelInTurns(pattern)), layer.spec)
    assert_all_near(run_rounds(layer, MIXED_ROUNDS), run_rounds(Layer(Backend(), SMALL, F32), MIXED_ROUNDS), F32)


@pytest.mark.parametrize(("parents", "last"), [(TREE, 8), (TREE, -1), (chain(1), -1), (chain(65), 3)])
def test_a_fork_launches_nothing_and_commits_its_own_path_later(parents, last):
    backend = metal_backend()
    layer = Layer(backend, SMALL, F32)
    state = layer.state()
    layer.run(state, TREE, seed=0)
    state.commit(path_to(TREE, 6))
    layer.run(state, parents, seed=1)
    launches = backend.dispatcher.library.launches
    fork = state.fork()
    assert backend.dispatcher.library.launches == launches

    state.commit([0])
    layer.run(state, TREE, seed=9)
    state.commit([0, 1])
    state.export()
    fork.commit(path_to(parents, last))
    actual = [layer.run(fork, TREE, seed=2), *fork.export()]
    expected = run_rounds(Layer(Backend(), SMALL, F32), [(TREE, 6), (parents, last), (TREE, None)])
    assert_all_near(actual, expected[2:], F32)


@pytest.mark.parametrize("parents", [chain(1), TREE, chain(65)], ids=len)
def test_a_pass_and_its_commit_are_one_launch(parents):
    backend = metal_backend(variant=0)
    layer = Layer(backend, SMALL, F32)
    state = layer.state()
    for _ in range(2):
        layer.run(state, parents)
        state.commit(path_to(parents, len(parents) - 1))
    assert backend.dispatcher.library.launches == 2


def one_row_at_a_time(layer, x):
    """Return the outputs of plain decoding over the rows `x`, and then its state."""
    state = layer.state()
    outputs = []
    for row in x:
        outputs.append(layer.net(row[None], state, TreeLayout.chain(0, 1)))
        state.commit([0])
    return [mx.concatenate(outputs), *state.export()]


def test_in_the_exact_mode_a_tree_has_the_bits_of_plain_decoding():
    layer = Layer(metal_backend(BF16, exact=True), SMALL, BF16)
    parents = random_parents(64)
    x = layer.inputs(len(parents))
    state = layer.state()
    outputs = layer.net(x, state, TreeLayout.tree(0, parents))
    for leaf in sorted(set(range(len(parents))) - set(parents))[::4]:
        path = path_to(parents, leaf)
        fork = state.fork()
        fork.commit(path)
        rows = mx.array(path)
        assert_same_bits([outputs[rows], *fork.export()], one_row_at_a_time(layer, x[rows]))


def test_in_the_exact_mode_a_chain_has_the_bits_of_plain_decoding_wherever_it_is_cut():
    layer = Layer(metal_backend(BF16, exact=True), SMALL, BF16)
    x = layer.inputs(80)
    expected = one_row_at_a_time(layer, x)
    # Each chunk is the number of its rows, and the number that are committed.
    for chunks in ([(80, 80)], [(3, 3), (67, 67), (10, 10)], [(70, 13), (64, 62), (2, 2), (3, 3)]):
        state = layer.state()
        outputs = []
        start = 0
        for rows, committed in chunks:
            outputs.append(layer.net(x[start : start + rows], state, TreeLayout.chain(start, rows))[:committed])
            state.commit(range(committed))
            start += committed
        assert_same_bits([mx.concatenate(outputs), *state.export()], expected)


@pytest.mark.parametrize("sizes", [(1, 2, 48, 64), (1, 2, 32, 256), (1, 3, 32, 32)], ids=str)
def test_the_exact_mode_refuses_a_layer_that_the_kernel_cannot_run(sizes):
    backend = metal_backend(BF16, exact=True)
    with pytest.raises(MlxSpecError, match="exact mode needs Gated DeltaNet heads"):
        MetalDeltaNet(backend.dispatcher, make_spec(backend, sizes))


SHAPES = {
    "delta_net": {
        "rows": 16,
        "chain": False,
        "key_heads": 1,
        "value_heads": 2,
        "key_dim": 32,
        "value_dim": 64,
        "taps": 4,
    }
}
FAULTS = [
    ("delta_net", "(actions & RELOAD) != 0", "false"),
    ("delta_net", "rows_to_save[at / ROW_SIZE]", "rows_to_save[0]"),
]
BARRIER_CHECKS = {"delta_tree.metal": lambda: run_rounds(Layer(metal_backend(), SMALL, F32), [(TREE, None)])}
