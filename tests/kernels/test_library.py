"""On a GPU, `MetalLibrary` replays a launch from a trace."""

import mlx.core as mx
import pytest

from mlx_spec.kernels import compilation, select
from mlx_spec.kernels.metal import library as library_module
from mlx_spec.kernels.metal.library import MetalLibrary
from tests.support import mac
from tests.support.arrays import matrix, normal


@pytest.fixture
def launch(monkeypatch):
    """Give a function that launches a stand-in kernel, whose result lists all that it was given."""
    monkeypatch.setattr(compilation, "should_compile", lambda: True)

    def kernel(inputs, template, grid, threadgroup, output_shapes, output_dtypes):
        launch.calls += 1
        first, second, number = inputs
        constants = [number, dict(template)["N"], grid[0], threadgroup[0], output_shapes[0][0]]
        return [mx.concatenate([first, second, mx.array(constants)])]

    library = MetalLibrary(lambda **_: kernel)

    def launch(first, second, number=1, n=2, grid=3, threadgroup=4, size=5):
        outputs = [((size,), mx.int32)]
        sizes = [(grid, 1, 1), (threadgroup, 1, 1)]
        (result,) = library.launch("gumbel", [first, second, number], [("N", n)], *sizes, outputs)
        assert result.tolist() == [*first.tolist(), *second.tolist(), number, n, grid, threadgroup, size]

    launch.calls = 0
    return launch


def test_a_trace_serves_other_arrays_of_the_same_shapes(launch):
    placeholder = mx.array([7, 8])
    for _ in range(3):
        launch(placeholder, placeholder)
    calls = launch.calls
    launch(mx.array([1, 2]), mx.array([3, 4]))
    assert launch.calls == calls


@pytest.mark.parametrize("name", ["number", "n", "grid", "threadgroup", "size"])
def test_a_launch_with_another_constant_has_its_own_trace(launch, name):
    x = mx.array([1, 2])
    for value in [9, 9, 9, 9, 8, 8, 8, 8, 9]:
        launch(x, x, **{name: value})


def test_only_the_newest_traces_are_kept(launch, monkeypatch):
    monkeypatch.setattr(library_module, "MAX_TRACED_LAUNCHES", 2)
    for length in (1, 1, 1, 2, 2, 3, 3):
        launch(mx.arange(length), mx.arange(2))
    calls = launch.calls
    launch(mx.arange(3), mx.arange(2))
    assert launch.calls == calls
    launch(mx.arange(1), mx.arange(2))
    assert launch.calls == calls + 1


def test_a_simulated_mac_can_repeat_a_launch_where_mlx_runs_on_a_gpu(monkeypatch, empty_cache):
    monkeypatch.setattr(compilation, "should_compile", lambda: True)
    mac.simulate(mac.M2, monkeypatch.setattr)
    autotuner = select.metal_autotuner()
    layer = autotuner.backend(mx.float32).linear(matrix(64, 64))
    autotuner.prepare()
    outputs = []
    for _ in range(4):
        outputs.append(layer(normal(1, 64)).tolist())
        autotuner.prepare()
    assert autotuner.library.launches >= 3
    assert outputs[-1] == outputs[-2]
