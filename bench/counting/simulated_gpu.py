"""A stand-in for the GPU under MLX's `eval` and `async_eval`, on which real generation loops run unchanged."""

import builtins
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from bench.counting.executor import Executor
from bench.counting.gpu_only_ops import building_gpu_graphs
from bench.counting.graph import identity, is_lazy, lazy_nodes
from bench.counting.ledger import Ledger, Phase, arrays_held_by

CONVERSIONS = ("item", "tolist", "__bool__", "__int__", "__float__")


class Event(NamedTuple):
    kind: str  # "submit", "read-back" or "end of round"
    phase: Phase
    seconds: float  # of Python's work since the run began


class SimulatedGpu:
    """Queues the work that is submitted, and evaluates it in order when Python waits for a result.

    Its clock counts this thread's CPU time, and stands still during the simulation. So it includes building the graph,
    with the real `mx.fast.metal_kernel`, and leaves out what MLX does inside `eval` and `async_eval`.

    Attributes:
        events: The submits, the read-backs and the ends of the rounds so far.
        on_read_back: Is given the arrays of each read-back, and may change their values.
    """

    def __init__(self, executor: Executor, ledger: Ledger | None = None) -> None:
        self.events: list[Event] = []
        self.on_read_back: Callable[[list[mx.array]], None] = lambda _: None
        self._evaluate = executor.evaluate if ledger is None else ledger.evaluate
        self._ledger = ledger
        self._phase = Phase(0, "verify")
        self._queue: list[list[mx.array]] = []
        self._is_simulating = False
        self._clock_origin = time.thread_time()

    @property
    def round_number(self) -> int:
        return self._phase.round_number

    def run(self, function: Callable[[], None]) -> None:
        """Call `function` with this GPU in place of MLX's own evaluation."""

        def traced(unused: mx.array) -> mx.array:
            with building_gpu_graphs(), self._intercepting():
                function()
                self._read_back([array for submitted in self._queue for array in submitted])
            return unused

        gc.disable()  # Collecting the simulation's objects would be charged to Python.
        try:
            # Without Metal, MLX accepts a call to a Metal kernel only while it exports a function.
            mx.export_function(lambda _: None, traced, mx.zeros(1))
        finally:
            gc.enable()

    def begin_phase(self, name: str, *owners: object) -> None:
        """Start a phase. The lazy arrays that `owners` hold are the work of the phase that ends here."""
        with self._simulating():
            if self._ledger is not None:
                self._ledger.assign(arrays_held_by(*owners), self._phase)
            self._phase = Phase(self._phase.round_number, name)

    def start_round(self, *owners: object) -> None:
        """Start a round with the target's pass. `owners` hold the weights, the caches and the state that it finds."""
        with self._simulating() as seconds:
            self.events.append(Event("end of round", self._phase, seconds))
            if self._ledger is not None:
                arrays = list(arrays_held_by(*owners))
                self._ledger.assign(arrays, self._phase)
                self._ledger.mark_stored(arrays)
            self._phase = Phase(self._phase.round_number + 1, "verify")

    @contextmanager
    def _simulating(self) -> Iterator[float]:
        """Stop the clock and give its reading. Within the block, MLX's functions do what they usually do."""
        seconds = time.thread_time() - self._clock_origin
        self._is_simulating = True
        try:
            yield seconds
        finally:
            self._is_simulating = False
            self._clock_origin = time.thread_time() - seconds

    def _submit(self, tree: object) -> None:
        with self._simulating() as seconds:
            self._enqueue(_lazy_arrays(tree), seconds)

    def _enqueue(self, arrays: list[mx.array], seconds: float) -> None:
        queued = {identity(array) for submitted in self._queue for array in submitted}
        new_arrays = [array for array in arrays if identity(array) not in queued]
        if new_arrays:
            self._queue.append(new_arrays)
            self.events.append(Event("submit", self._phase, seconds))
            if self._ledger is not None:
                self._ledger.assign(new_arrays, self._phase)

    def _read_back(self, tree: object) -> None:
        with self._simulating() as seconds:
            arrays = _lazy_arrays(tree)
            if not arrays:
                return
            self._enqueue(arrays, seconds)
            self.events.append(Event("read-back", self._phase, seconds))
            while any(map(is_lazy, arrays)):
                for node in lazy_nodes(self._queue.pop(0)):
                    self._evaluate(node)
            self.on_read_back(arrays)

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Replace every function through which Python submits work or waits for it."""

        def replace_evaluation(original: Callable[..., None], simulated: Callable[[object], None]) -> Any:
            return lambda *trees: original(*trees) if self._is_simulating else simulated(trees)

        def wait_first(convert: Callable[..., Any]) -> Any:
            def wrapper(value: object, *arguments: Any, **options: Any) -> Any:
                if isinstance(value, mx.array) and not self._is_simulating and is_lazy(value):
                    self._read_back(value)
                return convert(value, *arguments, **options)

            return wrapper

        converters = [(np, "array"), (np, "asarray"), (builtins, "memoryview")]
        converters.extend((mx.array, name) for name in CONVERSIONS)
        with ExitStack() as stack:
            stack.enter_context(patch.object(mx, "eval", replace_evaluation(mx.eval, self._read_back)))
            stack.enter_context(patch.object(mx, "async_eval", replace_evaluation(mx.async_eval, self._submit)))
            for owner, name in converters:
                stack.enter_context(patch.object(owner, name, wait_first(getattr(owner, name))))
            yield


def _lazy_arrays(tree: object) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array) and is_lazy(leaf)]
