"""A round that stalls makes the metal backend fall back to MLX's built-in operations."""

import pytest

from mlx_spec import load, stream_generate
from mlx_spec.kernels.metal import backend as backend_module
from mlx_spec.kernels.metal.stalls import StallDetector
from tests.support import mac
from tests.support.trees import with_oracle

PROMPT = list(range(70, 79))
USUAL = [(8, 0.1)] * 5  # the rows and the seconds of each round


@pytest.mark.parametrize(
    ("earlier", "rows", "seconds", "is_stall"),
    [
        (USUAL, 8, 105, True),
        (USUAL, 8, 4, False),  # 40 times the usual, but another application can cause that
        (USUAL, 512, 30, False),  # a prefill chunk
        ([(8, 1.0)] * 5, 8, 15, False),  # a large model
        ([], 8, 30, False),  # the weights are still being paged in
        ([], 8, 105, True),
    ],
)
def test_what_counts_as_a_stall(earlier, rows, seconds, is_stall):
    detector = StallDetector()
    assert not any(detector.add(*round_) for round_ in earlier)
    assert detector.add(rows, seconds) == is_stall


def test_a_round_that_is_expected_to_be_slow_is_no_stall():
    detector = StallDetector()
    detector.expect_slow_round()
    assert (detector.add(8, 105), detector.add(8, 105)) == (False, True)


def test_a_stall_is_reported_once_and_the_reply_goes_on(tiny, monkeypatch, caplog, empty_cache):
    mac.simulate(mac.M2, monkeypatch.setattr)
    now = 0.0
    step = 0.1

    def clock():
        nonlocal now
        now += step
        return now

    monkeypatch.setattr(backend_module, "perf_counter", clock)
    model, tokenizer = load(tiny())
    library = model.target.backend._library
    expected = [response.token for response in stream_generate(model, tokenizer, PROMPT, 30, tree_size=1)]
    responses = stream_generate(with_oracle(model, PROMPT + expected), tokenizer, PROMPT, 30, tree_size=4)
    taken = [next(responses).token for _ in range(10)]
    assert not caplog.text

    step = 105.0
    while not caplog.text:
        taken.append(next(responses).token)
    launches = library.launches
    assert taken + [response.token for response in responses] == expected
    assert library.launches == launches
    assert ["stalled for 105 seconds" in record.message for record in caplog.records] == [True]

    mac.simulate(mac.M2, monkeypatch.setattr)  # the next process uses the kernels again
    step = 0.1
    model, tokenizer = load(tiny())
    next(stream_generate(model, tokenizer, PROMPT[:8], 1))
    assert model.target.backend._library.launches > 0
