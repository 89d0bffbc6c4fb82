"""The loop detector stops real loops, and does not stop repetitive text that is making progress."""

import inspect
import json
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_spec.generation.repetition import LoopDetector, is_looping


def stopped_at(text, piece_length=4):
    """Return how many characters had been given when a loop was reported, or None."""
    detector = LoopDetector()
    for start in range(0, len(text), piece_length):
        if detector.add(text[start : start + piece_length]):
            return start + piece_length
    return None


@given(
    opening=st.text(max_size=300), passage=st.text("abc \n.", min_size=1, max_size=700), piece_length=st.integers(1, 40)
)
def test_any_endlessly_repeated_passage_is_stopped_in_time(opening, passage, piece_length):
    text = opening + passage * (5000 // len(passage))
    assert 1000 <= stopped_at(text, piece_length) <= len(opening) + max(1000, 4 * len(passage)) + 200


@pytest.mark.parametrize(
    ("line", "latest"),
    [("{}. Check the result once more.\n", 1400), ("Wait, let me try step {} again.\n", 7000), ("0", 1200)],
)
def test_a_loop_whose_lines_differ_only_in_a_number_is_stopped(line, latest):
    assert stopped_at("".join(line.format(number) for number in range(3000))) < latest


@pytest.mark.parametrize(
    "text",
    [
        inspect.getsource(textwrap),
        inspect.getsource(json.decoder),
        json.dumps([{"id": number, "name": f"user{number}", "active": True} for number in range(50)], indent=2),
        "".join(f"| {n} | {n * n} | {n**3} |\n" for n in range(1, 101)),
        "".join(f"Verse {word}.\n" + "And this is the chorus, which comes again.\n" * 4 for word in "abcdefgh"),
        "=" * 120 + "\n" + "0, " * 100,
    ],
    ids=["textwrap", "json", "records", "table", "song", "ruler"],
)
def test_code_tables_and_refrains_are_not_loops(text):
    assert stopped_at(text) is None


def test_is_looping_needs_three_occurrences_of_a_run_of_tokens():
    passage = list(range(40))
    assert is_looping(passage * 3)
    assert is_looping([1, 2] * 20)
    assert not is_looping(passage * 2)
    assert not is_looping([])
