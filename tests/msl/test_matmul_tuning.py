"""How the matmul is checked and raced, and when a matrix stays in tiles."""

import mlx.core as mx
import pytest

from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.metal import autotuner as autotuner_module
from mlx_spec.kernels.metal.matmul_variants import PACKED, SPLIT, WHOLE
from mlx_spec.kernels.metal.records import write_switched_off
from mlx_spec.kernels.metal.workloads import linear as linear_workloads
from tests.msl.kernels.common import BF16, F16, assert_near, slow
from tests.msl.kernels.test_linear import Layer, needs_tiles
from tests.support.arrays import matrix, normal
from tests.support.mac import M2, M3_MAX, M5, quantized_matmul_as_on_a_gpu, stand_in_compiler, stop_tracing_launches
from tests.support.metal import compiler, make_autotuner

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("empty_cache")]


@pytest.fixture(autouse=True)
def ready_for_stand_ins(monkeypatch):
    stop_tracing_launches(monkeypatch.setattr)
    monkeypatch.setattr(mx, "quantized_matmul", quantized_matmul_as_on_a_gpu)


def tuned(chip, kernel_seconds=1.0):
    """Return an autotuner with the matmul's stand-ins, and the list to which each launch adds its source's name."""
    launched = []

    def recording(name, **source):
        kernel = stand_in_compiler(name, **source)
        return lambda **arguments: launched.append(name.removeprefix("mlx_spec_matmul_")) or kernel(**arguments)

    return make_autotuner(kernel_seconds=kernel_seconds, chip=chip, compile_kernel=recording), launched


def warmed_up(backend, row_counts=(1, 8, 16), inputs=128, outputs=96, seed=0):
    layer = backend.linear(matrix(outputs, inputs, seed=seed))
    with backend.dry_run():
        for rows in row_counts:
            layer(normal(rows, inputs))
    return layer


def sources_of_a_call(layer, launched, rows, inputs=128):
    launched.clear()
    layer(normal(rows, inputs))
    return list(launched)


def races(autotuner):
    return [case for case, result in autotuner.results().items() if result.milliseconds]


@pytest.mark.parametrize(
    ("chip", "rows", "old", "new"),
    [
        (M2, 8, "r % 2 * 4", "0"),
        (M2, 8, "gate * (logistic(steepened) * up)", "gate * up"),
        (M2, 1, "is_normed ? factor : 1.0f", "1.0f"),
        pytest.param(M5, 16, "own_input_sums[own_rows[i]]", "own_input_sums[0]", marks=needs_tiles),
        slow(M2, 8, "y += float(outputs.residual[at])", "y += 0.0f"),
        slow(M2, 8, "block[i] += float(parameters[i])", "block[i] += 0.0f"),
        slow(M2, 8, "y += float(outputs.bias[output])", "y += 0.0f"),
    ],
    ids=str,
)
def test_the_check_finds_a_wrong_matmul_and_the_layer_stays_right(chip, rows, old, new, caplog):
    compile_kernel = compiler()

    def edited(header, source, **others):
        return compile_kernel(header=header.replace(old, new), source=source.replace(old, new), **others)

    autotuner = make_autotuner(chip=chip, compile_kernel=edited)
    backend = autotuner.backend(BF16)
    layer = warmed_up(backend, [rows])
    backend.prepare_kernels()
    assert [dict(case.shape).get("check") for case, result in autotuner.results().items() if result.is_faulty] == [True]
    assert len(caplog.records) == 1
    assert not layer._matmul.is_tiled
    x = normal(rows, 128).astype(BF16)
    assert_near(layer(x), Backend().linear(matrix(96, 128))(x), BF16)


@pytest.mark.parametrize("chip", [M2, M3_MAX, M5], ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    ("layer", "exact"),
    [
        (Layer(1024, 64, BF16, "biased_norm rotations bias swiglu residual"), False),
        (Layer(1024, 64, F16, "norm logits", bits=6), False),
        (Layer(128, 41, BF16, "norm swiglu", group=32), False),
        (Layer(1024, 64, BF16, "norm residual"), True),
        (Layer(128, 64, BF16, "norm residual", bits=0), True),
    ],
    ids=str,
)
def test_the_checks_cover_all_that_a_layer_launches(chip, layer, exact, caplog):
    autotuner, launched = tuned(chip)
    backend = autotuner.backend(layer.dtype, exact=exact)
    run = layer.build(backend)
    with backend.dry_run():
        for rows in (1, 2, 3, 4, 8, 16, 32, 64, 150):
            run(slice(rows))
    backend.prepare_kernels(thoroughly=True)
    compilations = autotuner.library.compilations
    for rows in (1, 2, 7, 9, 17, 32):
        launched.clear()
        run(slice(rows))
        assert launched
    run(slice(150))
    assert autotuner.library.compilations == compilations
    assert not caplog.text


def test_a_load_races_one_row_and_the_first_tree_size_on_the_layers_own_weights(monkeypatch):
    autotuner, _ = tuned(M2)
    backend = autotuner.backend(BF16)
    layers = [warmed_up(backend, inputs=1024, outputs=8, seed=seed) for seed in range(3)]
    drafters = warmed_up(backend.for_drafter(), outputs=64)
    raced_weights = []

    def recording_race(backend, matrices, **shape):
        raced_weights.extend(id(matrix.weight) for matrix in matrices)
        return linear_workloads.matmul_race(backend, matrices, **shape)

    monkeypatch.setattr(autotuner_module, "matmul_race", recording_race)
    backend.prepare_kernels()
    assert sorted((case.rows, case.variant) for case in races(autotuner)) == [(1, WHOLE), (8, WHOLE), (8, SPLIT)]
    assert set(raced_weights) <= {id(layer._matmul.matrix().weight) for layer in layers}
    assert id(drafters._matmul.matrix().weight) not in raced_weights


@pytest.mark.parametrize(("seconds", "follows"), [(1.0, True), (3.0, False)])
def test_shapes_that_were_not_raced_follow_those_that_were(seconds, follows):
    autotuner, launched = tuned(M2, seconds)
    backend = autotuner.backend(BF16)
    layers = [warmed_up(backend), warmed_up(backend.for_drafter(), outputs=64)]
    backend.prepare_kernels()
    for layer in layers:
        used = [bool(sources_of_a_call(layer, launched, rows)) for rows in (1, 2, 3, 4, 8, 16, 32)]
        assert used == [follows, False, False, follows, follows, follows, False]


@pytest.mark.parametrize(("times", "sources"), [([2, 1, 1.5], ["simd", "finish"]), ([2, 1.5, 1], ["simd"])])
def test_the_fastest_variant_runs(times, sources):
    autotuner, launched = tuned(M2)
    autotuner.timer = lambda _: times
    backend = autotuner.backend(BF16)
    layer = warmed_up(backend, [8], inputs=1024)
    backend.prepare_kernels()
    assert sources_of_a_call(layer, launched, 8, inputs=1024) == ["prepare", *sources]


def test_a_rotated_matrix_is_raced_against_the_fallback_that_would_run():
    autotuner, launched = tuned(M2)
    rivals = []

    def timer(workloads):
        launched.clear()
        workloads[0](1)
        rivals.append(list(launched))
        return [2.0, 1.0]

    autotuner.timer = timer
    backend = autotuner.backend(BF16)
    run = Layer(128, 64, BF16, "norm rotations").build(backend)
    with backend.dry_run():
        run(slice(8))
    backend.prepare_kernels()
    assert rivals == [["prepare", "finish"]]


@pytest.mark.parametrize(
    ("one_row_seconds", "tree_seconds", "stays_tiled"), [(1, 1, True), (2.2, 1, True), (3.5, 1, False), (2, 2.1, False)]
)
def test_tiles_stay_only_if_they_beat_mlxs_matmul_on_its_own_layout(one_row_seconds, tree_seconds, stays_tiled):
    def start():
        autotuner, launched = tuned(M5)
        autotuner.timer = lambda workloads: [2.0, one_row_seconds if len(workloads[0](1)[0]) == 1 else tree_seconds]
        backend = autotuner.backend(BF16)
        layers = [warmed_up(backend), warmed_up(backend.for_drafter(), outputs=72)]
        backend.prepare_kernels()
        assert [layer._matmul.is_tiled for layer in layers] == [stays_tiled] * 2
        return autotuner, launched, layers[0]

    _, launched, layer = start()
    assert ("packed" in sources_of_a_call(layer, launched, 16)) == stays_tiled
    later, launched, _ = start()
    assert ("packed" in launched) == stays_tiled  # A later process does not even compile a kernel that has lost.
    assert len(races(later)) == (2 if stays_tiled else 4)


@needs_tiles
def test_a_head_whose_packed_kernel_is_wrong_gets_the_other_variant():
    autotuner = make_autotuner(lambda source: source.replace("64 * size_t(position.y)", "0"), chip=M5)
    backend = autotuner.backend(BF16)
    head = backend.embedding_table(matrix(192, 128))
    x = normal(16, 128).astype(BF16)
    with backend.dry_run():
        head.logits(x)
    backend.prepare_kernels()
    assert [case.variant for case, result in autotuner.results().items() if result.is_faulty] == [PACKED]
    assert [case.variant for case in races(autotuner)] == [WHOLE]
    assert_near(head.logits(x), Backend().embedding_table(matrix(192, 128)).logits(x), BF16)


@pytest.mark.parametrize("cause", ["switch", "stall"])
def test_tiles_are_given_up_when_their_kernel_is(cause):
    if cause == "switch":
        write_switched_off({"matmul_8"})
    autotuner, _ = tuned(M5)
    backend = autotuner.backend(BF16)
    layer = warmed_up(backend)
    backend.prepare_kernels()
    if cause == "stall":
        assert layer._matmul.is_tiled
        autotuner.library.is_stalled = True
        backend.prepare_kernels()
    assert not layer._matmul.is_tiled
