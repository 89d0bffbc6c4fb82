"""The models of one server: it finds the one that a request names, has it loaded, and gives it to the worker."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.loading.options import LoadOptions
from mlx_spec.loading.pool import Lease, ModelPool
from mlx_spec.model import Model
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prefix.store import PrefixStore, state_identity
from mlx_spec.server.catalog import Catalog, CatalogEntry
from mlx_spec.server.memory import MemoryBudget, default_weight_bytes
from mlx_spec.server.service import Service
from mlx_spec.server.uploads import Uploads
from mlx_spec.server.worker import Worker
from mlx_spec.zoo.hub import without_downloads
from mlx_spec.zoo.sampling import recommended_sampling


@dataclass(frozen=True)
class Capacity:
    """The limits that all models share. The flags of `mlx-spec serve` describe them."""

    max_running: int
    max_prefilling: int
    max_waiting: int
    prefix_entries: int
    prefix_bytes: int
    kv_bytes: int | None
    weight_bytes: int | None
    store_folder: Path | None
    store_bytes: int
    idle_seconds: float


class ServedModels:
    """Owns the server's two threads: the worker, and the one that loads and unloads models.

    Args:
        defaults, variables: Those of every model's `Service`.
    """

    catalog: Catalog

    def __init__(self, capacity: Capacity, defaults: Mapping[str, object], variables: Mapping[str, object]) -> None:
        self._capacity = capacity
        self._defaults = defaults
        self._variables = variables
        weight_bytes = capacity.weight_bytes
        if weight_bytes is None:
            weight_bytes = default_weight_bytes(capacity.prefix_bytes)
        self.pool = ModelPool(weight_bytes, self._on_load, self._on_unload)
        memory = MemoryBudget(capacity.kv_bytes, capacity.prefix_bytes, lambda: self.pool.nbytes)
        self.worker = Worker(memory, capacity.max_running, capacity.max_prefilling, capacity.max_waiting)
        self.uploads = Uploads(self.worker.check_running)
        self._loader = threading.Thread(target=self._load_and_unload, name="mlx-spec loader", daemon=True)

    def set_default(self, model: Model, tokenizer: TokenizerWrapper, options: LoadOptions) -> None:
        """Take over the model with which the server starts. Call this once, before `start`."""
        self.pool.add(model, tokenizer, options, self._idle_seconds(None))
        self.catalog = Catalog(CatalogEntry(options, model.context_length), lambda name: name in self.pool.names)

    def lease(self, entry: CatalogEntry, keep_alive: float | None) -> Lease[Service]:
        """Ask for a model. It stays for `keep_alive` seconds after the lease, or for ever if that is negative."""
        return self.pool.lease(entry.options, self._idle_seconds(keep_alive))

    def start(self) -> None:
        self.worker.start()
        self._loader.start()

    def stop(self) -> None:
        """End the open requests, and wait for both threads. A model that is being loaded is loaded to its end."""
        self.worker.stop()
        self.pool.close()
        self.worker.join()
        self._loader.join()

    def _idle_seconds(self, keep_alive: float | None) -> float:
        seconds = self._capacity.idle_seconds if keep_alive is None else keep_alive
        return math.inf if seconds < 0 else seconds

    def _load_and_unload(self) -> None:
        with without_downloads():
            while self.pool.work():
                pass

    def _on_load(self, model: Model, tokenizer: TokenizerWrapper, options: LoadOptions) -> Service:
        capacity = self._capacity
        sampling = recommended_sampling(model.name, model.folder)
        service = Service(model, tokenizer, sampling, self._defaults, self._variables)
        store = None
        if capacity.store_folder is not None:
            store = PrefixStore(capacity.store_folder, capacity.store_bytes, state_identity(model))
        self.worker.add_model(model, PrefixCache(capacity.prefix_entries, capacity.prefix_bytes, store))
        return service

    def _on_unload(self, service: Service) -> None:
        self.worker.remove_model(service.model)
