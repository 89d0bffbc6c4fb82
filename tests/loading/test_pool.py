"""The pool keeps its models within the budget, unloads none that is in use, and lets no lease wait for ever."""

import threading
import time
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_spec import Chat, MlxSpecError, load
from mlx_spec.kernels import stream
from mlx_spec.kernels.stream import engine_stream, give_way
from mlx_spec.loading import pool as pool_module
from mlx_spec.loading.load import resolved_options
from mlx_spec.loading.options import LoadOptions
from mlx_spec.loading.pool import ModelPool
from mlx_spec.targets.native import from_mlx_lm
from mlx_spec.zoo.targets import LocatedTarget
from tests.support import mac
from tests.support.images import QWEN, question
from tests.support.models import FIXTURES

SIZES = {"a": 1, "b": 1, "c": 1, "large": 5}


class NamesOnly(ModelPool):
    """A pool with a budget of 2, whose models are only names with `SIZES`. Its thread runs within a `with` block."""

    def __init__(self, patch):
        self.events = []
        super().__init__(2, self._note_load, lambda name: self.events.append(f"-{name}"))
        patch.setattr(pool_module, "find_target", self._find)
        patch.setattr(pool_module, "open_target", lambda located, _: located)
        patch.setattr(pool_module, "finish_loading", lambda located, _: (located, None))
        patch.setattr(pool_module, "cards_of", lambda *_: [])
        patch.setattr(pool_module, "loaded_bytes", lambda folder, _: SIZES[folder])
        patch.setattr(pool_module, "return_freed_memory", lambda: None)
        self._thread = threading.Thread(target=lambda: all(iter(self.work, False)))

    def _find(self, options):
        if options.name not in SIZES:
            raise MlxSpecError("There is no such model.")
        return LocatedTarget(options.name, options.name, [])

    def _note_load(self, model, *_):
        assert not self.names or self.nbytes + SIZES[model.name] <= 2
        self.events.append(f"+{model.name}")
        return model.name

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.close()
        self._thread.join()

    def ask(self, name, **options):
        return self.lease(LoadOptions(name=name), **options)

    def take(self, name, **options):
        lease = self.ask(name, **options)
        lease.ready.result(60)
        return lease


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_the_least_recently_used_idle_model_goes_first(monkeypatch):
    with NamesOnly(monkeypatch) as pool:
        for name in "abac":
            pool.take(name).release()
        busy = pool.take("a")
        pool.take("c").release()
        pool.take("b").release()
        with pytest.raises(MlxSpecError, match="no such model"):
            pool.take("missing")
        busy.release()
        pool.take("large")
    assert pool.events == ["+a", "+b", "-b", "+c", "-c", "+b", "-b", "-a", "+large"]


def test_a_busy_model_takes_no_new_work_while_another_waits_for_its_memory(monkeypatch):
    with NamesOnly(monkeypatch) as pool:
        first, _ = (pool.take(name) for name in "ab")
        waiting = pool.ask("c")
        wait_until(lambda: pool._models["a"].is_leaving)
        later = pool.ask("a")
        assert not later.ready.done()
        waiting.release()  # Its client has left, so nothing has to go.
        later.ready.result(60)
        waiting = pool.ask("c")
        wait_until(lambda: pool._models["a"].is_leaving)
        for lease in (first, later):
            lease.release()
        waiting.ready.result(60)
        refused = pool.ask("large")
    assert "shutting down" in str(refused.ready.exception(0))
    assert pool.events == ["+a", "+b", "-a", "+c"]


def test_a_model_is_unloaded_when_its_last_lease_has_been_over_for_long_enough(monkeypatch):
    with NamesOnly(monkeypatch) as pool:
        pool.take("b", idle_seconds=10**12).release()
        lease = pool.take("a", idle_seconds=0.01)
        shared = lease.share()
        lease.release()
        time.sleep(0.03)
        assert shared.item == "a"
        shared.release()
        wait_until(lambda: pool.names == ["b"])


@settings(max_examples=15)
@given(st.lists(st.lists(st.tuples(st.sampled_from(list(SIZES)), st.sampled_from([0, 99])), max_size=8), max_size=6))
def test_every_client_gets_each_model_that_it_asks_for(plans):
    def client(plan):
        for name, idle_seconds in plan:
            lease = pool.take(name, idle_seconds=idle_seconds)
            time.sleep(0)
            items.append((name, lease.item))
            lease.release()

    items = []
    with pytest.MonkeyPatch.context() as patch, NamesOnly(patch) as pool:
        threads = [threading.Thread(target=client, args=[plan]) for plan in plans]
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))
    assert sorted(items) == sorted((name, name) for plan in plans for name, _ in plan)


@pytest.mark.parametrize("chip", [None, pytest.param("m5", marks=[pytest.mark.slow, pytest.mark.cpu_kernels])])
def test_nothing_of_an_unloaded_model_is_left(monkeypatch, chip):
    if chip is not None:
        mac.simulate(mac.SIMULATED_CHIPS[chip], monkeypatch.setattr)
    pool = ModelPool(0, lambda model, tokenizer, _: (model, tokenizer), lambda _: None)
    lease = pool.lease(resolved_options(LoadOptions(name=str(FIXTURES / QWEN), drafter=str(FIXTURES / "dflash"))), 0)
    pool.work()
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
    Chat(*lease.item, tools=tools).send(question(), max_tokens=4, json_schema={"type": "integer"})
    model, tokenizer = lease.item
    parts = (model, model.target, model.target.layers[0], model.trained_drafter, model.vision, tokenizer._tokenizer)
    references = list(map(weakref.ref, parts))
    del model, tokenizer, parts
    lease.release()
    pool.work()
    assert [reference() for reference in references] == [None] * 6


@pytest.mark.parametrize(("gives_way", "is_nested"), [(True, False), (False, False), (True, True), (False, True)])
def test_a_block_gives_way_only_if_the_outermost_allows_it(monkeypatch, gives_way, is_nested):
    monkeypatch.setattr(stream, "SHORTEST_TURN_SECONDS", 0)
    monkeypatch.setattr(stream, "LONGEST_TURN_SECONDS", 0)
    order = []

    def other():
        with engine_stream():
            order.append("other")

    thread = threading.Thread(target=other)
    with engine_stream(gives_way):
        thread.start()
        wait_until(stream._turnstile.locked)
        if is_nested:
            with engine_stream(gives_way=True):
                give_way()
        else:
            give_way()
        order.append("own")
    thread.join()
    assert order == (["other", "own"] if gives_way else ["own", "other"])


def test_a_load_lets_a_waiting_thread_run_between_its_layers(monkeypatch, tiny):
    monkeypatch.setattr(stream, "SHORTEST_TURN_SECONDS", 0)
    monkeypatch.setattr(stream, "LONGEST_TURN_SECONDS", 0)
    read_attention = from_mlx_lm.read_self_attention
    threads = []
    turns = []

    def take_turn():
        with engine_stream():
            turns.append(len(threads))

    def read_with_a_waiter(*arguments):
        threads.append(threading.Thread(target=take_turn))
        threads[-1].start()
        wait_until(stream._turnstile.locked)
        return read_attention(*arguments)

    monkeypatch.setattr("mlx_spec.targets.native.families.llama.read_self_attention", read_with_a_waiter)
    model, _ = load(tiny(), drafter=None)
    assert turns == list(range(1, len(threads) + 1)) and len(turns) >= model.target.num_layers
