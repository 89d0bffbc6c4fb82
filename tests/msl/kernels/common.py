"""What the tests of the kernels share.

Each of those modules also lists, for the tests of the autotuner and of the barriers:

- `SHAPES`, a small shape for each of its kernels;
- `FAULTS`, edits of a kernel's body that the autotuner must notice;
- `BARRIER_CHECKS`, a quick test for each source that has a barrier.
"""

import random

import mlx.core as mx
import pytest

from tests.support.models import assert_close

F32 = mx.float32
F16 = mx.float16
BF16 = mx.bfloat16
TOLERANCES = {F32: 2e-3 if mx.metal.is_available() else 5e-5, F16: 4e-3, BF16: 3e-2}


def assert_near(actual, expected, dtype):
    assert_close(actual, expected, TOLERANCES[dtype] * mx.abs(expected).max().item())


def random_parents(size):
    rng = random.Random(size)
    return [-1] + [rng.choice([node - 1, rng.randrange(node)]) for node in range(1, size)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
