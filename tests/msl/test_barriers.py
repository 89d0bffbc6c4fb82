"""The tests of the kernels would notice a missing barrier."""

import re
from importlib.resources import files

import pytest

from mlx_spec.kernels.metal import library
from tests.msl import test_kernels as checks
from tests.support.mac import M2, M5, ON_MAC

pytestmark = pytest.mark.metal

BARRIER = r"\w+_barrier\(.*\);"
CHECKS = {
    "attention_split.metal": lambda: checks.test_attention("9b", checks.F32, nodes=2, length=40),
    "delta_tree.metal": lambda: checks.test_delta_net((1, 2, 32, 64), checks.F32, nodes=9),
    "grow.metal": lambda: checks.test_frontier(depths=3, pool=40, size=12, exhaustive=False),
    "matmul_simd.metal": lambda: checks.test_matmul(M2, 2, 64, 33, 32, checks.F32, gated=False),
    "matmul_tensor.metal": lambda: checks.test_matmul(M5, 2, 64, 33, 32, checks.F32, gated=False),
    "sample.metal": lambda: checks.test_sample(1, 300, checks.F32, {"top_k": 7}),
    "top_k.metal": lambda: checks.test_top_k(2000, 5, checks.F32),
}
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
