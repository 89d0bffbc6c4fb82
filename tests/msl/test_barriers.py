"""The tests of the kernels would notice a missing barrier."""

import re
from importlib.resources import files

import pytest

from mlx_spec.kernels.metal import library
from tests.msl.kernels import test_attention, test_delta, test_drafting, test_linear
from tests.support.mac import ON_MAC

pytestmark = pytest.mark.metal

BARRIER = r"\w+_barrier\(.*\);"
CHECKS = (
    test_attention.BARRIER_CHECKS
    | test_delta.BARRIER_CHECKS
    | test_linear.BARRIER_CHECKS
    | test_drafting.BARRIER_CHECKS
)
SOURCES = {path.name: path.read_text() for path in files("mlx_spec.metal").iterdir() if path.name.endswith(".metal")}
BARRIERS = [(name, found.span()) for name, text in sorted(SOURCES.items()) for found in re.finditer(BARRIER, text)]


def test_every_source_with_a_barrier_has_a_check():
    assert {name for name, _ in BARRIERS} == set(CHECKS)


if not ON_MAC:  # a GPU may get away with a race
    from tests.msl.emulator import Fault

    @pytest.mark.parametrize(("name", "span"), BARRIERS, ids=str)
    def test_each_barrier_is_needed(monkeypatch, name, span):
        start, end = span
        without = SOURCES[name][:start] + SOURCES[name][end:]
        monkeypatch.setattr(library, "read_source", {**SOURCES, name: without}.get)
        with pytest.raises(Fault, match=r"race|uninitialized"):
            CHECKS[name]()
