"""Most scripts in `bench/` are too slow for the tests to run. Importing them at least finds a name that is gone."""

import runpy
from pathlib import Path

import pytest

from bench import verify_cost
from mlx_spec import load
from tests.support.models import FIXTURES, HYBRID

SCRIPTS = sorted(Path(__file__).parents[2].glob("bench/[!_]*.py"))


def test_the_scripts_are_found():
    assert SCRIPTS


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_importing_a_script_prints_and_writes_nothing(script, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Unlike `import`, this runs the module's code even if another test has already imported it.
    runpy.run_path(str(script), run_name=f"bench.{script.stem}")
    assert capfd.readouterr().out == ""
    assert list(tmp_path.iterdir()) == []


def test_the_cost_of_a_round_is_measured_for_each_size():
    model, _ = load(HYBRID, drafter=FIXTURES / "uzu_bundle")
    milliseconds = verify_cost.measure(model, sizes=[1, 4], context_tokens=10, repeats=1)
    assert list(milliseconds) == ["verify 1", "verify 4", "draft 4"]
