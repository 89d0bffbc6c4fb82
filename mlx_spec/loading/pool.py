"""Keeps several models loaded within one budget of memory. The server and the chat's `/model` use it."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.kernels.memory import return_freed_memory
from mlx_spec.loading.load import find_target, finish_loading, open_target
from mlx_spec.loading.options import LoadOptions
from mlx_spec.model import Model
from mlx_spec.zoo.targets import cards_of, loaded_bytes

logger = logging.getLogger(__name__)

Item = TypeVar("Item")  # what the pool's owner makes of a model and its tokenizer
LONGEST_WAIT_SECONDS = 3600


class Lease(Generic[Item]):
    """A claim on a model, which is not unloaded until this is released.

    Attributes:
        ready: It is done once the model is loaded, or has the `MlxSpecError` that says why it is not.
        idle_seconds: How long the model stays after this lease, if no other follows.
    """

    def __init__(self, pool: "ModelPool[Item]", options: LoadOptions, idle_seconds: float) -> None:
        self.options = options
        self.idle_seconds = idle_seconds
        self.ready: Future[None] = Future()
        self.ready.set_running_or_notify_cancel()  # Only `release` withdraws a lease.
        self._pool = pool

    @property
    def item(self) -> Item:
        return self._pool.item_of(self)

    def share(self) -> "Lease[Item]":
        """Return another lease, which is ready because this one is."""
        return self._pool.share(self)

    def release(self) -> None:
        """Give the model up, or stop waiting for it. A second call does nothing."""
        self._pool.release(self)


@dataclass(eq=False)
class _LoadedModel(Generic[Item]):
    """A model in the pool. One that `is_leaving` gives no new leases, so that it becomes idle."""

    item: Item
    nbytes: int
    leases: set[Lease[Item]] = field(default_factory=set)
    expires_at: float = math.inf
    is_leaving: bool = False


class ModelPool(Generic[Item]):
    """Loads the models that are asked for in turn, and unloads the least recently used idle ones to make room.

    Any thread may take and release leases. One thread calls `work`, which does all loading and unloading. A model is
    known by the `name` in its options. One that is over the budget by itself is loaded alone.
    """

    def __init__(
        self,
        max_bytes: int,
        on_load: Callable[[Model, TokenizerWrapper, LoadOptions], Item],
        on_unload: Callable[[Item], None],
    ) -> None:
        """Make an empty pool. After `on_unload`, the owner must hold nothing of that model."""
        self._max_bytes = max_bytes
        self._on_load = on_load
        self._on_unload = on_unload
        self._changed = threading.Condition()
        self._models: dict[str | None, _LoadedModel[Item]] = {}  # the least recently used first
        self._waiting: list[Lease[Item]] = []
        self._is_closed = False

    @property
    def nbytes(self) -> int:
        with self._changed:
            return sum(model.nbytes for model in self._models.values())

    @property
    def names(self) -> list[str | None]:
        with self._changed:
            return list(self._models)

    def add(
        self, model: Model, tokenizer: TokenizerWrapper, options: LoadOptions, idle_seconds: float = math.inf
    ) -> None:
        """Take over a model that has been loaded with `options`."""
        nbytes = loaded_bytes(model.folder, cards_of(model.name, model.folder))
        loaded = _LoadedModel(self._on_load(model, tokenizer, options), nbytes)
        loaded.expires_at = time.monotonic() + idle_seconds
        with self._changed:
            self._models[options.name] = loaded
            self._grant()

    def lease(self, options: LoadOptions, idle_seconds: float = math.inf) -> Lease[Item]:
        """Ask for a model, without waiting for it."""
        lease = Lease(self, options, idle_seconds)
        with self._changed:
            self._waiting.append(lease)
            self._grant()
        return lease

    def item_of(self, lease: Lease[Item]) -> Item:
        with self._changed:
            return self._models[lease.options.name].item

    def share(self, lease: Lease[Item]) -> Lease[Item]:
        other = Lease(self, lease.options, lease.idle_seconds)
        other.ready.set_result(None)
        with self._changed:
            self._models[lease.options.name].leases.add(other)
        return other

    def release(self, lease: Lease[Item]) -> None:
        name = lease.options.name
        with self._changed:
            if lease in self._waiting:
                self._waiting.remove(lease)
            elif name in self._models and lease in self._models[name].leases:
                model = self._models[name] = self._models.pop(name)
                model.leases.remove(lease)
                model.expires_at = time.monotonic() + lease.idle_seconds
            self._changed.notify()

    def close(self) -> None:
        """Fail the leases that are waiting, and make `work` return False from now on."""
        with self._changed:
            self._is_closed = True
            self._grant()

    def work(self) -> bool:
        """Wait until a model has to be loaded or has been idle for too long, and see to that."""
        with self._changed:
            while not self._is_closed and not self._waiting and (seconds := self._seconds_to_expiry()) > 0:
                self._changed.wait(min(seconds, LONGEST_WAIT_SECONDS))
            if self._is_closed:
                return False
            expired = [name for name, model in self._models.items() if _seconds_left(model) <= 0]
            for name in expired:
                self._models[name].is_leaving = True
        for name in expired:
            self._unload(name, "it has been idle")
        with self._changed:
            first = next(iter(self._waiting), None)
        if first is not None:
            self._load(first.options, first.idle_seconds)
        return True

    def _seconds_to_expiry(self) -> float:
        return min(map(_seconds_left, self._models.values()), default=math.inf)

    def _grant(self) -> None:
        """Make the leases ready whose models are there. The caller holds the lock."""
        for lease in list(self._waiting):
            model = self._models.get(lease.options.name)
            if self._is_closed:
                self._refuse(lease, "No more models are loaded, because mlx-spec is shutting down.")
            elif model is not None and not model.is_leaving:
                self._waiting.remove(lease)
                model.leases.add(lease)
                lease.ready.set_result(None)
        self._changed.notify()

    def _refuse(self, lease: Lease[Item], reason: str) -> None:
        self._waiting.remove(lease)
        lease.ready.set_exception(MlxSpecError(reason))

    def _waiting_for(self, options: LoadOptions) -> list[Lease[Item]]:
        return [lease for lease in self._waiting if lease.options.name == options.name]

    def _load(self, options: LoadOptions, idle_seconds: float) -> None:
        """Load a model, or fail its leases. They get only the error's text, since its traceback holds the weights."""
        try:
            located = find_target(options)  # A wrong name or a failed download costs no other model its place.
            if self._make_room(options, loaded_bytes(located.folder, located.cards)):
                started = time.monotonic()
                self.add(*finish_loading(open_target(located, options), options), options, idle_seconds)
                logger.info(f"{options.name} was loaded in {time.monotonic() - started:.1f} s.")
            return
        except MlxSpecError as error:
            reason = str(error)
        except KeyboardInterrupt:
            reason = f"The loading of {options.name} was stopped."
        except Exception as error:  # noqa: BLE001 - a model that fails to load must not end a server
            reason = f"{options.name} could not be loaded: {first_line(error)}."
        return_freed_memory()
        with self._changed:
            for lease in self._waiting_for(options):
                self._refuse(lease, reason)

    def _make_room(self, options: LoadOptions, nbytes: int) -> bool:
        """Unload models until `nbytes` more fit. Return False if meanwhile nobody wants that model any more."""
        while True:
            with self._changed:
                is_wanted = bool(self._waiting_for(options))
                leaving = self._models_in_the_way(nbytes) if is_wanted else []
                for name, model in self._models.items():
                    model.is_leaving = name in leaving
                self._grant()
                if not leaving:
                    return is_wanted
                if self._models[leaving[0]].leases:
                    self._changed.wait()
                    continue
            self._unload(leaving[0], f"{options.name} needs the memory")

    def _models_in_the_way(self, nbytes: int) -> list[str | None]:
        """Return the models that have to go: the idle ones, and then those that have been told to leave."""
        models = self._models
        excess = self.nbytes + nbytes - self._max_bytes
        names = []
        for name in sorted(models, key=lambda name: (bool(models[name].leases), not models[name].is_leaving)):
            if excess > 0:
                names.append(name)
                excess -= models[name].nbytes
        return names

    def _unload(self, name: str | None, reason: str) -> None:
        self._on_unload(self._models[name].item)
        with self._changed:
            del self._models[name]
        return_freed_memory()
        logger.info(f"{name} was unloaded, because {reason}.")


def _seconds_left(model: _LoadedModel[Item]) -> float:
    return math.inf if model.leases else model.expires_at - time.monotonic()
