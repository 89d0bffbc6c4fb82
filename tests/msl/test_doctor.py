"""`mlx-spec doctor` on the metal backend."""

import json

import mlx.core as mx
import pytest

from mlx_spec.cli.main import run
from mlx_spec.kernels import select
from mlx_spec.kernels.cpu import library
from mlx_spec.kernels.metal import exact_cost, survey
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.survey import survey_cases
from mlx_spec.kernels.metal.workloads import WORKLOADS
from tests.support.mac import M2, SMALL_WORKLOADS, FixedAutotuner, fixed_timer
from tests.support.metal import compiler, is_used, make_autotuner

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("empty_cache")]

ONLY_GUMBEL = [flag for name in WORKLOADS if name != "gumbel" for flag in ("--disable", name)]


@pytest.fixture
def doctor(monkeypatch, capsys):
    small = exact_cost.LayerSizes(
        128, 128, 2, 1, head_dim=64, delta_head_dim=32, context=9, tree_nodes=3, prefill_rows=66
    )
    monkeypatch.setattr(exact_cost, "QWEN_9B", small)

    def doctor(autotuner_factory, *arguments):
        monkeypatch.setattr(select, "has_metal", lambda: True)
        monkeypatch.setattr(select, "metal_autotuner", autotuner_factory)
        status = run(["doctor", *arguments])
        return status, *capsys.readouterr()

    return doctor


def test_it_reports_and_switches(doctor):
    status, out, _ = doctor(lambda: Autotuner(MetalLibrary(compiler()), M2, SMALL_WORKLOADS), *ONLY_GUMBEL)
    assert (status, out.count("ms, reference"), out.count("\ngumbel ")) == (0, 3, 3)
    assert not is_used(make_autotuner(), KernelCase.of("top_k", mx.float32, rows=1, size=64, k=4))

    _, out, _ = doctor(make_autotuner, "--enable", "top_k", "--recheck", "--json")
    times = [(entry["kernel"], entry["verdict"]["milliseconds"]) for entry in json.loads(out)["verdicts"]]
    assert times == [("gumbel", 1000)] * 3 + [("top_k", 1000)] * 6
    assert doctor(make_autotuner, "--disable", "nonsense")[0] == 2


def test_the_json_keeps_its_released_words_and_the_text_counts_the_cases_of_models(doctor):
    make_autotuner().result(KernelCase.of("gumbel", mx.float32, pool=16))
    _, out, _ = doctor(make_autotuner, *ONLY_GUMBEL)
    assert "gumbel          bfloat16  faster    1000.00 ms, reference 2000.00 ms\n" in out
    assert "have 1 more shapes, and our kernels are faster at 1 of them" in out

    report = json.loads(doctor(make_autotuner, "--json")[1])
    assert list(report)[-5:] == ["switched_off", "backend", "tensor_ops", "exact_mode", "verdicts"]
    assert report["exact_mode"].startswith("unavailable. The exact mode needs our ")
    assert report["verdicts"][0] == {
        "kernel": "gumbel",
        "dtype": "bfloat16",
        "shape": {"pool": 512},
        "verdict": {"outcome": "admitted", "detail": "", "milliseconds": 1000, "twin_milliseconds": 2000},
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kernel_seconds": 3.0}, 0),
        ({"edit": lambda source: source + "nonsense"}, 1),
        ({"edit": lambda source: source.replace("keys[2 * row + 1]", "0u")}, 1),
    ],
    ids=["slower", "failed", "wrong"],
)
def test_strict_fails_for_a_faulty_kernel_and_not_for_a_slow_one(doctor, options, expected):
    assert doctor(lambda: make_autotuner(**options), *ONLY_GUMBEL)[0] == 0
    status, _, err = doctor(make_autotuner, "--strict")
    assert status == expected
    assert ("were wrong: gumbel." in err) == bool(expected)


@pytest.mark.slow
def test_it_reports_what_the_exact_mode_costs(doctor, monkeypatch):
    monkeypatch.setattr(survey, "survey_cases", lambda _: [])
    autotuner = FixedAutotuner(compiler(), M2)
    autotuner.timer = fixed_timer(kernel_seconds=3.0)  # The exact pass is timed first, and the usual one takes 2.
    report = json.loads(doctor(lambda: autotuner, "--json")[1])
    assert report["exact_time_ratios"] == {"plain": 1.5, "tree": 1.5, "prefill": 1.5}
    assert "takes 1.5x the time in plain decoding" in doctor(lambda: autotuner)[1]


def test_strict_fails_where_no_kernel_can_run(monkeypatch, capsys):
    def unavailable():
        raise library.KernelsUnavailable("they were not built")

    monkeypatch.setattr(select, "has_metal", lambda: False)
    monkeypatch.setattr(library, "runnable_builds", unavailable)
    assert (run(["doctor"]), run(["doctor", "--strict"])) == (0, 1)
    assert "None of our kernels" in capsys.readouterr().err


@pytest.mark.slow
def test_every_kernel_is_correct_on_the_cases_that_doctor_runs():
    autotuner = make_autotuner()
    cases = [case for case in survey_cases(autotuner) if case.dtype == mx.bfloat16]
    assert {(case.kernel, autotuner.result(case).outcome) for case in cases} == {
        (name, "admitted") for name in WORKLOADS
    }
