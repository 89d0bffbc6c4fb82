"""When a Metal kernel is used, and what happens when it is wrong, slow or broken."""

import platform
from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_spec import load, stream_generate
from mlx_spec.kernels.metal import autotuner as autotuner_module
from mlx_spec.kernels.metal import library as library_module
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.chip import Chip
from mlx_spec.kernels.metal.compare import AutotuneResult
from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.workloads import WORKLOADS
from mlx_spec.loading import load as loading
from tests.support.arrays import matrix, normal
from tests.support.mac import M2, M5, SMALL_WORKLOADS, FixedAutotuner
from tests.support.metal import compiler, make_autotuner, use_autotuner
from tests.support.models import FIXTURES, HYBRID

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("empty_cache")]

HEADS = {"heads": 2, "kv_heads": 1, "head_dim": 64, "rope_dims": 32, "window": 0, "normed": True, "gated": True}
MATRIX = {"outputs": 128, "inputs": 128, "group_size": 64, "gated": True}
SHAPES = {
    "attention": {"rows": 16, "context": 64, **HEADS},
    "delta_net": {
        "rows": 16,
        "chain": False,
        "key_heads": 1,
        "value_heads": 2,
        "key_dim": 64,
        "value_dim": 64,
        "taps": 4,
    },
    "frontier": {"pool": 16},
    "gumbel": {"pool": 16},
    "matmul_4": {"rows": 4, **MATRIX},
    "matmul_8": {"rows": 8, **MATRIX},
    "matmul_16": {"rows": 16, **MATRIX},
    "rescore": {"rows": 8, "pool": 16, "size": 128},
    "rotate": {"rows": 1, "inputs": 128, "outputs": 256, "gated": True},
    "sample": {"rows": 8, "size": 1100},
    "top_k": {"rows": 8, "size": 1100, "k": 16},
}


class ForgetfulDict(dict):
    def __setitem__(self, key, value):
        pass


def case(name, dtype=mx.bfloat16):
    return KernelCase.of(name, dtype, **SHAPES[name])


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_correct_and_fast_kernel_is_used(name, dtype, caplog):
    autotuner = make_autotuner()
    assert autotuner.result(case(name, dtype)) == AutotuneResult("admitted", "", 1000, 2000)
    assert autotuner.library.launches > 0
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("attention", "visible[row * pending + key]", "key <= row"),
        ("delta_net", "known += gram[t][j] * u[j];", ""),
        ("delta_net", "g * s[i] + u", "s[i] + u"),
        ("frontier", "+ logprob;", ";"),
        ("gumbel", "keys[2 * row + 1]", "0u"),
        ("matmul_8", "& 15u", "& 7u"),
        ("rescore", "depths[node] * pool + ", ""),
        ("rotate", "* signs[up]", ""),
        ("sample", "temperature * ", "0.0f * "),
        ("top_k", " - precise::log(sum)", " * INFINITY"),
    ],
)
def test_a_wrong_kernel_gives_one_warning(name, old, new, caplog):
    autotuner = make_autotuner(lambda source: source.replace(old, new))
    assert not autotuner.should_use(case(name))
    assert autotuner.result(case(name)).outcome == "wrong"
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("seconds", "outcome"), [(3.0, "slower"), (1.96, "slower"), (1.92, "admitted")])
def test_a_kernel_must_win_by_three_percent(seconds, outcome, caplog):
    autotuner = make_autotuner(kernel_seconds=seconds)
    assert autotuner.result(case("gumbel")).outcome == outcome
    assert autotuner.should_use(case("gumbel")) == (outcome == "admitted")
    assert not caplog.text


def test_each_shape_is_autotuned_on_its_own():
    """By this timer our matmul takes 3.5 seconds for any number of rows, and MLX's takes one for each row."""
    timed_shapes = []

    def timer(workload):
        timed_shapes.append(workload()[0].shape)
        is_kernel = len(timed_shapes) % 2 == 1
        rows = timed_shapes[-1][0]
        return 3.5 if is_kernel else rows

    autotuner = Autotuner(MetalLibrary(compiler()), M2, SMALL_WORKLOADS, timer)
    layer = autotuner.backend(mx.bfloat16).linear(matrix(96, 128, dtype=mx.bfloat16))
    layer(normal(3, 128))
    layer(normal(5, 128))
    assert set(timed_shapes) == {(3, 96), (8, 96)}
    launched = []
    for rows in (3, 5, 8):
        before = autotuner.library.launches
        layer(normal(rows, 128))
        launched.append(autotuner.library.launches > before)
    assert launched == [False, True, True]


def test_results_are_kept_for_the_chip_the_macos_and_the_sources(caplog, empty_cache, monkeypatch):
    assert "error:" in make_autotuner(lambda source: source + "nonsense").result(case("gumbel")).detail
    assert make_autotuner().result(case("gumbel")).outcome == "failed"
    assert len(caplog.records) == 1
    assert make_autotuner(chip=replace(M2, macos="26.0")).should_use(case("gumbel"))
    with monkeypatch.context() as patch:
        patch.setattr(autotuner_module, "sources_digest", lambda: "after a git pull")
        assert make_autotuner().should_use(case("gumbel"))
    for path in empty_cache.rglob("*.json"):
        path.write_text('{"format_version": 1, "verdicts": [{"kernel": 3}]}')
    assert make_autotuner().should_use(case("gumbel"))


def test_the_digest_follows_the_metal_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(library_module, "files", lambda package: tmp_path)
    digests = set()
    for text in ("one", "two"):
        (tmp_path / "grow.metal").write_text(text)
        digests.add(library_module.sources_digest())
    assert len(digests) == 2


@pytest.mark.parametrize(
    "message",
    [
        "[METAL] Command buffer execution failed: Insufficient Memory",
        "[metal::malloc] Resource limit (499000) exceeded.",
        "[metal::Device] Unable to load kernel gumbel\nCompilation failed: XPC_ERROR_CONNECTION_INTERRUPTED",
    ],
)
def test_a_temporary_error_is_not_saved(message, monkeypatch, caplog):
    compile_kernel = compiler()
    errors = [RuntimeError(message)]

    def fails_once(**source):
        kernel = compile_kernel(**source)

        def launch(**arguments):
            if errors:
                raise errors.pop()
            return kernel(**arguments)

        return launch

    autotuner = make_autotuner(compile_kernel=fails_once)
    assert not autotuner.should_use(case("gumbel"))
    assert not autotuner.should_use(case("gumbel"))
    assert len(caplog.records) == 1
    assert make_autotuner().should_use(case("gumbel"))  # in the next process

    later = autotuner_module.time.monotonic() + autotuner_module.RETRY_SECONDS
    monkeypatch.setattr(autotuner_module.time, "monotonic", lambda: later)
    assert autotuner.should_use(case("gumbel"))


@pytest.mark.parametrize("source", ["attention_merge", "delta_commit", "grow", "matmul_simd", "sample"])
@pytest.mark.slow
def test_a_kernel_that_fails_later_falls_back_in_mid_reply(source, monkeypatch, caplog):
    options = {"drafter": FIXTURES / "dflash", "weaver": FIXTURES / "weaver_v2", "bits": 4, "precise": True}
    settings = {"max_tokens": 6, "temperature": 0.8, "seed": 1, "tree_size": 4}
    autotuner = FixedAutotuner(compiler(), M2)
    monkeypatch.setattr(loading, "warm_up", lambda _: None)
    use_autotuner(monkeypatch, autotuner)
    model, tokenizer = load(HYBRID, **options)
    reference, _ = load(HYBRID, backend="mlx", **options)
    expected = [response.token for response in stream_generate(reference, tokenizer, "abc d", **settings)]

    responses = stream_generate(model, tokenizer, "abc d", **settings)
    taken = [next(responses).token, next(responses).token]
    working = autotuner.library._kernels[source]
    calls = iter([True])

    def breaks_at_its_second_call(**arguments):
        if next(calls, False):
            autotuner.library._largest_threadgroups = ForgetfulDict()  # so that each launch is a first one
            return working(**arguments)
        raise RuntimeError("Thread group size (256) is greater than the maximum allowed")

    autotuner.library._kernels[source] = breaks_at_its_second_call
    assert taken + [response.token for response in responses] == expected
    assert [f"{source}.metal: Thread group size" in record.message for record in caplog.records] == [True]
    assert {result.outcome for result in make_autotuner().results().values()} == {"admitted"}  # for the next process


@pytest.mark.parametrize(
    ("architecture", "macos", "source"),
    [
        ("applegpu_g17g", "26.2", "matmul_tensor"),
        ("applegpu_g18s", "27.0", "matmul_tensor"),
        ("applegpu_g17g", "26.1.1", None),
        ("applegpu_g16s", "26.2", "matmul_simd"),
        ("air64_v27", "26.2", "matmul_simd"),
    ],
)
def test_tensor_operations_need_m5_and_a_recent_macos(monkeypatch, architecture, macos, source):
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Apple", "architecture": architecture})
    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
    backend = make_autotuner(chip=Chip.detect()).backend(mx.bfloat16)
    assert backend.matmul_source == source
    assert backend.first_draft_budget == (16 if source == "matmul_tensor" else 8)


def test_precise_on_an_m5_keeps_float32_away_from_the_tensor_operations():
    autotuner = make_autotuner(chip=M5)
    with mx.config.scoped_update(MLX_ENABLE_TF32=1):
        assert autotuner.backend(mx.float32).matmul_source == "matmul_tensor"
        precise = autotuner.backend(mx.bfloat16, precise=True)
        assert precise.matmul_source is None
        with precise.running_round(lambda: 1):
            assert not mx.config.get("MLX_ENABLE_TF32", 1)  # which MLX's own operations obey
    assert autotuner.backend(mx.float32).matmul_source is None  # conftest.py has switched it off, as a user may
