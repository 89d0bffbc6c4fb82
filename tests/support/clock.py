"""A fake clock for the decode loop, for tests whose outcome would otherwise depend on the speed of the machine."""

import itertools

from mlx_spec.engine import timing


def use_steady_clock(monkeypatch):
    """Make every draft and every pass take one second, so that `tree_size="auto"` always chooses the same sizes.

    A model remembers its timings, so the test also needs a model that has not run under the real clock.
    """
    monkeypatch.setattr(timing, "perf_counter", itertools.count().__next__)
