"""A model that is split over several processes. Rank 0 runs the engine, and the others only do what it says.

So no rounding, timing or keystroke can make the ranks part.
"""

import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_spec.engine.protocols import CacheCheckpoint, VerifyInput, VerifyOutput
from mlx_spec.engine.tree import Tree
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.targets.wrapped.detect import wrap
from mlx_spec.targets.wrapped.target import WrappedCache, WrappedTarget

FIRST_WORDS = 256  # of a message. They hold its length, and all of a round's orders.
TICKET = -1  # where a mark keeps its own


class RankLost(MlxSpecError):
    """The model cannot run any more."""


def _evaluate(arrays: Any) -> None:
    try:
        mx.eval(arrays)
    except RuntimeError as error:
        raise RankLost(f"Another rank has stopped ({first_line(error)}). Launch the model again.") from error


def _summed(values: np.ndarray, group: Any) -> np.ndarray:
    total = mx.distributed.all_sum(mx.array(values), group=group, stream=mx.cpu)
    _evaluate(total)
    return np.array(total)


def _broadcast(group: Any, orders: list[Any] | None = None) -> list[Any]:
    """Rank 0 gives `orders`, and all ranks return them."""
    data = b"" if orders is None else json.dumps(orders, separators=(",", ":")).encode()
    words = np.array([len(data), *np.frombuffer(data + b" " * (-len(data) % 4), np.int32)], np.int32)
    received = _summed(np.pad(words[:FIRST_WORDS], (0, max(0, FIRST_WORDS - len(words)))), group)
    if (rest := 1 + -(-int(received[0]) // 4) - FIRST_WORDS) > 0:
        received = np.append(received, _summed(words[FIRST_WORDS:] if orders else np.zeros(rest, np.int32), group))
    return json.loads(received[1:].tobytes()[: received[0]])


def _verify_in_step(target: WrappedTarget, requests: Sequence[VerifyInput]) -> list[VerifyOutput]:
    """Everything is evaluated now, since a sum over the ranks that one of them put off would hang the rest."""
    results = []
    for request in requests:
        results += WrappedTarget.verify(target, [request])
        states = (part for _, part in tree_flatten([view.arrays for view in request.cache.states]))
        _evaluate([results[-1], [part for part in states if isinstance(part, mx.array)]])
    return results


class Link:
    """Rank 0's end. Orders wait for the next pass, and go with it."""

    def __init__(self, group: Any) -> None:
        self._group, self._numbers, self.orders = group, count(), list[Any]()
        self.is_in_step = True  # or else a pass broke off, and no further message would be understood

    def send(self, *order: Any) -> None:
        orders, self.orders = [*self.orders, order], []
        _broadcast(self._group, orders)

    def ticket(self, *order: Any) -> "_Ticket":
        """For something that the followers make by `order`, and keep for as long as the ticket lives."""
        ticket = _Ticket(next(self._numbers))
        self.orders.append((order[0], ticket.number, *order[1:]))
        weakref.finalize(ticket, lambda number: self.orders.append(("drop", number)), ticket.number)
        return ticket


@dataclass(eq=False)
class _Ticket:
    number: int


@dataclass(kw_only=True)
class LeadingCache(WrappedCache):
    link: Link
    ticket: _Ticket

    def commit(self, path: Sequence[int]) -> None:
        self.link.orders.append(("commit", self.ticket.number, list(path)))
        super().commit(path)

    def quantize(self, group_size: int, bits: int) -> None:
        self.link.orders.append(("quantize", self.ticket.number, group_size, bits))
        super().quantize(group_size, bits)

    def fork(self) -> Self:
        other = super().fork()
        other.ticket = self.link.ticket("fork", self.ticket.number)
        return other

    def checkpoint(self) -> CacheCheckpoint:
        mark = super().checkpoint()
        mark.states[TICKET] = self.link.ticket("checkpoint", self.ticket.number)
        return mark

    def rewind(self, mark: CacheCheckpoint) -> None:
        kept = mark.states[TICKET].number if mark.states else None
        self.link.orders.append(("rewind", self.ticket.number, mark.length, kept))
        super().rewind(mark)


@dataclass(kw_only=True)
class Leader(WrappedTarget):
    link: Link = field(repr=False)

    def make_cache(self) -> LeadingCache:
        return LeadingCache(**vars(super().make_cache()), link=self.link, ticket=self.link.ticket("new"))

    def verify(self, requests: Sequence[VerifyInput]) -> list[VerifyOutput]:
        orders = [
            (r.cache.ticket.number, r.tree.tokens, r.tree.parents, r.scored, list(r.target_layer_ids)) for r in requests
        ]
        self.link.is_in_step = False
        self.link.send("verify", *orders)
        results = _verify_in_step(self, requests)
        self.link.is_in_step = True
        return results


def follow(target: WrappedTarget, group: Any) -> None:
    """Carry out rank 0's orders, until it says to stop."""
    held: dict[int, Any] = {}
    with engine_stream():
        while True:
            for name, *rest in _broadcast(group):
                if name == "stop":
                    return
                if name == "verify":
                    requests = (
                        VerifyInput(held[n], Tree(ids, up, []), scored, taps) for n, ids, up, scored, taps in rest
                    )
                    _verify_in_step(target, list(requests))
                elif name == "new":
                    held[rest[0]] = target.make_cache()
                elif name in ("fork", "checkpoint"):
                    held[rest[0]] = getattr(held[rest[1]], name)()
                elif name == "rewind":
                    held[rest[0]].rewind(CacheCheckpoint(rest[1], {}) if rest[2] is None else held[rest[2]])
                elif name == "drop":
                    del held[rest[0]]
                else:
                    getattr(held[rest[0]], name)(*rest[1:])


def shard(model: Any, backend: Backend, group: Any) -> WrappedTarget:
    """This rank's part of a lazy model, by mlx-lm's own sharding. Rank 0 gets a Leader."""
    if not hasattr(model, "shard"):
        raise MlxSpecError("mlx-lm cannot split this architecture over several ranks. Run it on one machine.")
    heads = [(owner, owner["lm_head"]) for owner in model.modules() if "lm_head" in owner]
    try:
        model.shard(group)
    except (AssertionError, ValueError) as error:
        advice = "Use a number of ranks that divides its heads"
        raise MlxSpecError(f"This model cannot be split in {group.size()} ({first_line(error)}). {advice}.") from error
    for owner, head in heads:  # the head stays whole, since the drafter borrows it
        owner["lm_head"], owner.sharding_group = head, None

    def agree(verdict: bool) -> bool:
        return int(_summed(np.array([verdict], np.int32), group)[0]) == group.size()

    target = wrap(model, backend.for_wrapped_target(), agree)
    if not isinstance(target, WrappedTarget):
        raise MlxSpecError("This model cannot take a row back, so it cannot be split here. Use mlx-lm for it.")
    return (
        target
        if group.rank()
        else Leader(**{f.name: getattr(target, f.name) for f in fields(target)}, link=Link(group))
    )
