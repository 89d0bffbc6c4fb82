"""Turns runs on the simulated GPU into the figures of a round and of a prefill."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from bench.counting.arms import PREFILL_STEP_SIZE, Arm
from bench.counting.executor import Executor
from bench.counting.ledger import Entry, Ledger
from bench.counting.simulated_gpu import Event, SimulatedGpu

CONTEXT_TOKENS = 1024
# These rounds follow the prefill and are not measured. They grow the caches, and launch each kernel for the first time.
SETTLING_ROUNDS = 3
COUNTED_ROUND = math.ceil(CONTEXT_TOKENS / PREFILL_STEP_SIZE) + 1 + SETTLING_ROUNDS
TIMED_ROUNDS = 11
AMOUNTS = Entry._fields[3:]


def _total(entries: Iterable[Entry]) -> dict[str, int]:
    entries = list(entries)
    return {amount: sum(getattr(entry, amount) for entry in entries) for amount in AMOUNTS}


def _totals_by(entries: Iterable[Entry], key: Callable[[Entry], str]) -> dict[str, dict[str, int]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return {name: _total(group) for name, group in groups.items()}


def count_round(arm: Arm, executor: Executor) -> dict[str, Any]:
    """Return the dispatches, the bytes and the arithmetic of one round in the steady state.

    They are given in all, by phase and by operation. `launches` has them for each distinct launch, with its count.
    """
    ledger = Ledger(executor, is_counted=lambda phase: phase.round_number == COUNTED_ROUND)
    # The work of a commit is lazy, so further rounds have to follow the counted one.
    arm.generate(SimulatedGpu(executor, ledger), CONTEXT_TOKENS, SETTLING_ROUNDS + 4)
    launches = Counter(ledger.entries)
    return {
        **_total(ledger.entries),
        "phases": _totals_by(ledger.entries, lambda entry: entry.phase.name),
        "operations": _totals_by(ledger.entries, lambda entry: f"{entry.phase.name}: {entry.name}"),
        "launches": [
            {**entry._asdict(), "phase": entry.phase.name, "count": count} for entry, count in launches.items()
        ],
    }


def time_round(arm: Arm, executor: Executor) -> dict[str, Any]:
    """Return Python's part in a round, as medians over `TIMED_ROUNDS`.

    A gap is Python's time from a read-back to the next submit, by the phase of the read-back. The GPU idles in it,
    unless later work was submitted before.
    """
    gpu = SimulatedGpu(executor)
    tokens = Counter(arm.generate(gpu, CONTEXT_TOKENS, SETTLING_ROUNDS + TIMED_ROUNDS + 2))
    rounds = range(COUNTED_ROUND, COUNTED_ROUND + TIMED_ROUNDS)
    ends = {event.phase.round_number: event.seconds for event in gpu.events if event.kind == "end of round"}
    read_backs = Counter(event.phase.round_number for event in gpu.events if event.kind == "read-back")
    gaps = defaultdict(list)
    for index, event in enumerate(gpu.events):
        if event.kind == "read-back" and event.phase.round_number in rounds:
            gaps[event.phase.name].append(_next_submit(gpu.events, index).seconds - event.seconds)
    return {
        "tokens": statistics.median(tokens[number] for number in rounds),
        "read_backs": statistics.median(read_backs[number] for number in rounds),
        "python_milliseconds": _median_milliseconds(ends[number] - ends[number - 1] for number in rounds),
        "gap_milliseconds": {name: _median_milliseconds(seconds) for name, seconds in gaps.items()},
    }


def _next_submit(events: list[Event], index: int) -> Event:
    return next(event for event in events[index:] if event.kind == "submit")


def _median_milliseconds(seconds: Iterable[float]) -> float:
    return round(1000 * statistics.median(seconds), 2)


def count_prefill(arm: Arm, executor: Executor) -> dict[str, Any]:
    """Return the bytes that one chunk of a prefill reads and writes, if no kernel reads a byte twice.

    They are the difference between two short replies, to a prompt of one token and to one with a chunk before that.
    So they include the work that a drafter puts off until its first draft.
    """
    moved: Counter[str] = Counter()
    for prompt_length, sign in ((PREFILL_STEP_SIZE + 1, 1), (1, -1)):
        ledger = Ledger(executor, is_counted=lambda _: True)
        arm.generate(SimulatedGpu(executor, ledger), prompt_length, rounds=1)
        for entry in ledger.entries:
            moved[entry.name] += sign * (entry.bytes_read_once + entry.bytes_written)
    return {"bytes_moved": moved.total(), "operations": {name: size for name, size in moved.most_common() if size}}
