"""A folder of stored prefixes is shared, and is neither listed nor scanned for a request."""

from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from mlx_spec.engine.state import ResumePoints
from mlx_spec.prefix.store import PrefixStore
from mlx_spec.prefix.token_index import TokenIndex

KEYS = st.lists(st.sampled_from([-(2**70), 0, 2**70]), max_size=5)


class State:
    """As much of a `SequenceState` as the store uses."""

    settings = None

    def __init__(self, tokens=(), checkpoints=None):
        self.prefix_key = list(tokens)
        self.resume_points = ResumePoints(self.prefix_key, checkpoints, 0)

    def snapshot(self):
        return {"points": list(self.resume_points), "keys": mx.zeros(2500)}

    def restore_snapshot(self, snapshot):
        self.resume_points = ResumePoints(*snapshot["points"])

    def rewind(self, length):
        self.length = length


def save(store, tokens, checkpoints=None):
    store.save(State(tokens, checkpoints), len(tokens))


def reused(store, tokens):
    state = State()
    return state.length if store.fill(state, SimpleNamespace(prefix_key=tokens), better_than=0) else 0


def sizes(folder):
    return [path.stat().st_size for path in folder.glob("*.safetensors")]


@seed(33)
@settings(max_examples=60)
@given(st.lists(KEYS, max_size=12), KEYS)
def test_the_index_finds_what_a_scan_finds(keys, query):
    index = TokenIndex()
    by_path = {Path(str(number)): key for number, key in enumerate(keys)}
    for path, key in by_path.items():
        index.add(key, 0, path)

    def longest_shared(paths):
        return max((n for path in paths for n in range(len(query) + 1) if by_path[path][:n] == query[:n]), default=0)

    assert sorted(index.prefixes_of(query)) == sorted(path for path, key in by_path.items() if query[: len(key)] == key)
    assert longest_shared(index.nearest(query, 1)) == longest_shared(by_path)


def test_a_request_neither_lists_the_folder_nor_weighs_every_file(tmp_path, monkeypatch):
    store = PrefixStore(tmp_path, 10**9, "model")
    save(store, [-5, 2**80, 1, 1], checkpoints=[2])
    for number in range(60):  # These share more with the prompt, but cannot go back to there.
        save(store, [-5, 2**80, 3, number], checkpoints=[])
    weighed = []
    reusable = ResumePoints.reusable
    monkeypatch.setattr(ResumePoints, "reusable", lambda *given: weighed.append(1) or reusable(*given))
    monkeypatch.setattr(Path, "glob", None)
    assert reused(store, [-5, 2**80, 3, 99, 99]) == 2
    save(store, [7, 7])
    assert len(weighed) < 30


@pytest.mark.parametrize("mishap", [lambda path: None, Path.unlink, lambda path: path.write_bytes(b"damaged" * 999)])
def test_stores_share_the_size_and_the_order_of_use(tmp_path, mishap):
    first, second = (PrefixStore(tmp_path, 35_000, identity) for identity in ("first", "second"))
    save(first, [1, 1])
    save(second, [2, 2])
    save(first, [3, 3])
    assert reused(first, [1, 1, 0]) == 2
    mishap(*tmp_path.glob("*.sqlite"))
    save(second, [4, 4])
    assert len(sizes(tmp_path)) == 3
    save(first, [5, 5])
    assert sum(sizes(tmp_path)) <= 35_000
    assert [reused(store, [n, n, 0]) for n, store in enumerate([first, second] * 2 + [first], 1)] == [2, 0, 0, 2, 2]
