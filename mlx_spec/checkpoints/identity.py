"""The one identity of a model's, a drafter's or an adapter's weights. It is taken from their content.

So it stays the same when they are copied, moved or divided into other shards, and when other files lie beside them.
Hashing all the weights would take seconds to minutes. Training and quantizing change a tensor throughout, so samples
of each large tensor show a difference as well.

A quantized copy and a stored prefix decide the text. So those go by every byte, which is read once.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from mlx_spec.checkpoints.pth import PYTORCH_FILE
from mlx_spec.checkpoints.tower import TOWER_FILE
from mlx_spec.errors import MlxSpecError, reporting_os_errors
from mlx_spec.files import cache_folder, read_json, read_record, repr_digest, tensor_locations, write_record
from mlx_spec.progress import download_bar

WEIGHT_SUFFIXES = (".safetensors", ".pth")
CONFIG_FILES = ("config.json", "adapter_config.json")
IRRELEVANT_SETTINGS = ("_name_or_path", "transformers_version")
SAMPLE_BYTES = 8192
SAMPLES_PER_TENSOR = 4
SAMPLES_PER_FILE = 256  # of a file whose tensors are not listed
CHUNK_BYTES = 2**22
RECORD_VERSION = 1


def identity(place: Path) -> str:
    """Return a digest of the weights in a file or a folder, and of the config that says how they are used."""
    return repr_digest((weights_identity(place), config_identity(place)), length=32)


def pair_identity(drafter: Path | None, weaver: Path | None) -> str | None:
    """Return the identity of a drafter together with its Weaver, or None if there is no drafter."""
    return None if drafter is None else repr_digest([identity(drafter), weaver and identity(weaver)])


def config_identity(place: Path) -> str:
    configs = [read_json(place / name) for name in CONFIG_FILES if (place / name).is_file()]
    # A quantized copy keeps its identity when it is given its tower, so that what was learned for it stays valid.
    ignored = (*IRRELEVANT_SETTINGS, "vision_config") if (place / TOWER_FILE).is_file() else IRRELEVANT_SETTINGS
    relevant = [{key: value for key, value in config.items() if key not in ignored} for config in configs]
    return repr_digest(json.dumps(relevant, sort_keys=True), length=32)


@reporting_os_errors()
def weights_identity(place: Path) -> str:
    return _joined([digest for path in weight_files(place) for digest in _digests(path, _version(path))])


@reporting_os_errors()
def whole_identity(place: Path) -> str:
    """Return a digest of the config and of every byte of the weights. It is saved, so the files are read only once."""
    paths = [*weight_files(place), *place.glob(TOWER_FILE)]
    record_path = cache_folder() / "identities" / f"{repr_digest([(path, _version(path)) for path in paths])}.json"
    weights = read_record(record_path, RECORD_VERSION).get("weights")
    if weights is None:
        weights = _joined(list(_whole_digests(paths)))
        with suppress(MlxSpecError):  # A cache that cannot be written only costs time.
            write_record(record_path, RECORD_VERSION, {"weights": weights})
    return repr_digest((weights, config_identity(place)), length=32)


def _version(path: Path) -> tuple[int, ...]:
    """Return numbers that change whenever the file is written."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _joined(digests: list[bytes]) -> str:
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def weight_files(place: Path) -> list[Path]:
    """Return the files with weights that belong to a place, with those of a Weaver in its subfolder."""
    if not place.is_dir():
        return [place]
    paths = [path for path in sorted(place.glob("[!.]*")) if path.suffix in WEIGHT_SUFFIXES]
    paths += place.glob(PYTORCH_FILE)
    # Beside these may lie an adapter, earlier checkpoints, or the same weights in their publisher's format.
    loaded = [path for path in paths if path.name.startswith(("model", "mtp", "adapters"))]
    models = [path for path in loaded if not path.name.startswith("adapters")]
    weavers = [path for path in sorted(place.glob("weaver/[!.]*")) if path.suffix in WEIGHT_SUFFIXES]
    return (models or loaded or paths) + weavers


@lru_cache(maxsize=256)
def _digests(path: Path, version: tuple[int, ...]) -> list[bytes]:
    """Return a digest of the samples of each tensor in a file. `version` is a part of the cache's key."""
    digests = []
    with path.open("rb") as file:
        for description, start, end, count in _stretches(path):
            digest = hashlib.sha256(description.encode())
            size = end - start if end - start <= count * SAMPLE_BYTES else SAMPLE_BYTES
            for position in sorted({start + (end - start - size) * index // (count - 1) for index in range(count)}):
                digest.update(os.pread(file.fileno(), size, position))
            digests.append(digest.digest())
    return digests


def _whole_digests(paths: list[Path]) -> Iterator[bytes]:
    with download_bar() as bar:
        task = bar.add_task("Reading the weights", total=sum(path.stat().st_size for path in paths))
        for path in paths:
            with path.open("rb") as file:
                for description, start, end, _ in _stretches(path):
                    digest = hashlib.sha256(description.encode())
                    for position in range(start, end, CHUNK_BYTES):
                        digest.update(os.pread(file.fileno(), min(CHUNK_BYTES, end - position), position))
                    bar.advance(task, end - start)
                    yield digest.digest()


def _stretches(path: Path) -> Iterator[tuple[str, int, int, int]]:
    """Yield what each stretch of a file holds, where it starts and ends, and how many samples to take of it."""
    if path.suffix != ".safetensors":
        yield "", 0, path.stat().st_size, SAMPLES_PER_FILE
        return
    for name, (dtype, shape, start, end) in tensor_locations(path).items():
        yield repr((name, dtype, shape)), start, end, SAMPLES_PER_TENSOR
