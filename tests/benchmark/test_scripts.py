"""The scripts in `bench/` are too slow for the tests to run. Importing them at least finds a name that is gone."""

import runpy
from pathlib import Path

import pytest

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
