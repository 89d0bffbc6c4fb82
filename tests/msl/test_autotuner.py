"""When a Metal kernel is used, and what happens when it is wrong, slow or broken."""

from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_spec import load, stream_generate
from mlx_spec.kernels.metal import autotuner as autotuner_module
from mlx_spec.kernels.metal import library as library_module
from mlx_spec.kernels.metal.compare import AutotuneResult
from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.workloads import WORKLOADS
from mlx_spec.loading import load as loading
from tests.msl.kernels import test_attention, test_delta, test_drafting, test_linear
from tests.support.mac import M2, FixedAutotuner
from tests.support.metal import compiler, is_used, make_autotuner, use_autotuner
from tests.support.models import FIXTURES, HYBRID

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("empty_cache")]

SHAPES = test_attention.SHAPES | test_delta.SHAPES | test_linear.SHAPES | test_drafting.SHAPES
FAULTS = test_attention.FAULTS + test_delta.FAULTS + test_linear.FAULTS + test_drafting.FAULTS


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


@pytest.mark.parametrize(("name", "old", "new"), FAULTS)
def test_a_wrong_kernel_gives_one_warning(name, old, new, caplog):
    autotuner = make_autotuner(lambda source: source.replace(old, new))
    assert not is_used(autotuner, case(name))
    assert autotuner.result(case(name)).outcome == "wrong"
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("seconds", "outcome"), [(3.0, "slower"), (1.96, "slower"), (1.92, "admitted")])
def test_a_kernel_must_win_by_three_percent(seconds, outcome, caplog):
    autotuner = make_autotuner(kernel_seconds=seconds)
    assert autotuner.result(case("gumbel")).outcome == outcome
    assert is_used(autotuner, case("gumbel")) == (outcome == "admitted")
    assert not caplog.text


def test_results_are_kept_for_the_chip_the_macos_and_the_sources(caplog, empty_cache, monkeypatch):
    assert "error:" in make_autotuner(lambda source: source + "nonsense").result(case("gumbel")).detail
    assert make_autotuner().result(case("gumbel")).outcome == "failed"
    assert len(caplog.records) == 1
    assert is_used(make_autotuner(chip=replace(M2, macos="26.0")), case("gumbel"))
    with monkeypatch.context() as patch:
        patch.setattr(autotuner_module, "sources_digest", lambda: "after a git pull")
        assert is_used(make_autotuner(), case("gumbel"))
    for path in empty_cache.rglob("*.json"):
        path.write_text('{"format_version": 1, "verdicts": [{"kernel": 3}]}')
    assert is_used(make_autotuner(), case("gumbel"))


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
    assert not is_used(autotuner, case("gumbel"))
    assert not is_used(autotuner, case("gumbel"))
    assert len(caplog.records) == 1
    assert is_used(make_autotuner(), case("gumbel"))  # in the next process

    later = autotuner_module.time.monotonic() + autotuner_module.RETRY_SECONDS
    monkeypatch.setattr(autotuner_module.time, "monotonic", lambda: later)
    assert is_used(autotuner, case("gumbel"))


@pytest.mark.parametrize("source", ["attention_merge", "delta_tree", "grow", "matmul_simd", "sample"])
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
            autotuner.library._traced_launches.clear()
            return working(**arguments)
        raise RuntimeError("Thread group size (256) is greater than the maximum allowed")

    autotuner.library._kernels[source] = breaks_at_its_second_call
    assert taken + [response.token for response in responses] == expected
    assert [f"{source}.metal: Thread group size" in record.message for record in caplog.records] == [True]
    assert {result.outcome for result in make_autotuner().results().values()} == {"admitted"}  # for the next process
