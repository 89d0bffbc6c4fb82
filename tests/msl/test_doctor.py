"""`mlx-spec doctor` on the metal back end."""

import json

import mlx.core as mx
import pytest

from mlx_spec.cli.main import run
from mlx_spec.kernels import select
from mlx_spec.kernels.cpu import library
from mlx_spec.kernels.metal.autotuner import Autotuner
from mlx_spec.kernels.metal.dispatcher import KernelCase
from mlx_spec.kernels.metal.library import MetalLibrary
from mlx_spec.kernels.metal.survey import survey_cases
from mlx_spec.kernels.metal.workloads import TRIALS
from tests.support.mac import M2, SMALL_TRIALS
from tests.support.metal import admission, compiler

pytestmark = [pytest.mark.metal, pytest.mark.usefixtures("empty_cache")]

ONLY_GUMBEL = [flag for name in TRIALS if name != "gumbel" for flag in ("--disable", name)]


@pytest.fixture
def doctor(monkeypatch, capsys):
    def doctor(make_admission, *arguments):
        monkeypatch.setattr(select, "has_metal", lambda: True)
        monkeypatch.setattr(select, "metal_autotuner", make_admission)
        status = run(["doctor", *arguments])
        return status, *capsys.readouterr()

    return doctor


def test_it_reports_and_switches(doctor):
    status, out, _ = doctor(lambda: Autotuner(MetalLibrary(compiler()), M2, SMALL_TRIALS), *ONLY_GUMBEL)
    assert (status, out.count("ms, twin"), out.count("\ngumbel ")) == (0, 3, 3)
    assert not admission().admits(KernelCase.of("top_k", mx.float32, rows=1, size=64, k=4))

    _, out, _ = doctor(admission, "--enable", "top_k", "--recheck", "--json")
    times = [(entry["kernel"], entry["verdict"]["milliseconds"]) for entry in json.loads(out)["verdicts"]]
    assert times == [("gumbel", 1000)] * 3 + [("top_k", 1000)] * 3
    assert doctor(admission, "--disable", "nonsense")[0] == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ours": 3.0}, 0),
        ({"edit": lambda source: source + "nonsense"}, 1),
        ({"edit": lambda source: source.replace("keys[2 * row + 1]", "0u")}, 1),
    ],
    ids=["slower", "failed", "wrong"],
)
def test_strict_fails_for_a_faulty_kernel_and_not_for_a_slow_one(doctor, options, expected):
    assert doctor(lambda: admission(**options), *ONLY_GUMBEL)[0] == 0
    status, _, err = doctor(admission, "--strict")
    assert status == expected
    assert ("were wrong: gumbel." in err) == bool(expected)


def test_strict_fails_where_no_kernel_can_run(monkeypatch, capsys):
    def unavailable():
        raise library.KernelsUnavailable("they were not built")

    monkeypatch.setattr(select, "has_metal", lambda: False)
    monkeypatch.setattr(library, "runnable_builds", unavailable)
    assert (run(["doctor"]), run(["doctor", "--strict"])) == (0, 1)
    assert "None of our kernels" in capsys.readouterr().err


@pytest.mark.slow
def test_every_kernel_passes_the_trials_that_doctor_runs():
    judge = admission()
    cases = [case for case in survey_cases(judge) if case.dtype == mx.bfloat16]
    assert {(case.kernel, judge.verdict(case).outcome) for case in cases} == {(name, "admitted") for name in TRIALS}
