"""Records each point at which Python would have to wait for the GPU."""

import sys
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

CONVERSIONS = ("item", "tolist", "__bool__", "__int__", "__float__")
EMULATOR = "tests.msl.emulator"  # it reads each kernel's inputs, which a GPU would not hand to Python


@contextmanager
def recording_read_backs():
    """Give a list that receives `(the function called, the module that called it)` for each read-back.

    Each `mx.eval` and `mx.synchronize` is one. So is each conversion of an array to Python or NumPy, unless the array
    was an argument of an earlier `mx.eval` in this block. Whether the array is still lazy is not the test, because the
    emulator computes a kernel's outputs at once where a GPU would not.

    An array that goes straight to another NumPy function is not seen: NumPy reads it in C.
    """
    read_backs = []
    evaluated = {}  # by id; the arrays are kept alive so that no id is used again

    def record(name):
        caller = sys._getframe(2).f_globals["__name__"]
        if caller != EMULATOR:
            read_backs.append((name, caller))

    def recorded_wait(name, wait):
        def wrapper(*arguments):
            record(name)
            for _, leaf in tree_flatten(arguments):
                evaluated[id(leaf)] = leaf
            return wait(*arguments)

        return wrapper

    def recorded_conversion(name, convert):
        def wrapper(value, *arguments, **options):
            if isinstance(value, mx.array) and id(value) not in evaluated:
                record(name)
            return convert(value, *arguments, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("eval", "synchronize"):
            patch.setattr(mx, name, recorded_wait(f"mx.{name}", getattr(mx, name)))
        for name in ("array", "asarray"):
            patch.setattr(np, name, recorded_conversion(f"np.{name}", getattr(np, name)))
        for name in CONVERSIONS:
            patch.setattr(mx.array, name, recorded_conversion(name, getattr(mx.array, name)))
        yield read_backs
