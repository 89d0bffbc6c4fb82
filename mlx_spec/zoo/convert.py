"""Quantizes a model once, and keeps the result beside the hub's cache."""

import filecmp
import hashlib
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from filelock import FileLock
from huggingface_hub.constants import DEFAULT_REVISION
from mlx.utils import tree_flatten
from mlx_lm.utils import save_config, save_model

from mlx_spec.checkpoints.earlier_digests import file_times
from mlx_spec.checkpoints.identity import whole_identity
from mlx_spec.checkpoints.mtp import MTP_FILE, mtp_arrays
from mlx_spec.checkpoints.qwen4 import ngram_tables
from mlx_spec.checkpoints.target import nested_chat_template, read_target
from mlx_spec.checkpoints.tower import TOWER_FILE, tower_arrays
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import (
    atomically,
    cache_folder,
    partial_copies,
    read_json,
    read_record,
    remove,
    write_json,
    write_record,
    write_safetensors,
)
from mlx_spec.kernels.stream import engine_stream, give_way
from mlx_spec.progress import progress_bar
from mlx_spec.vision.families import can_see, may_have_tower
from mlx_spec.zoo.hub import MODEL_FILES, Source, find_on_disk, has_all_weights, is_hub_id, repository_folder

FORMAT_VERSION = 1
RECORD_FILE = "mlx_spec.json"
# A converted model is complete if it has these files, unless its record has a list of its own.
ESSENTIAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
GROUP_SIZE = 64
TABLE_BITS = 8  # Qwen4's n-gram table stays on disk, so fewer bits would save no memory.
TABLE_BLOCK_BYTES = 2**29  # It is converted in blocks of this size, each of which becomes a file.
# Files with these suffixes hold the tokenizer, the chat template, the generation config and any custom code.
COPIED_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
OWN_FILES = ("config.json", "model.safetensors.index.json", RECORD_FILE)  # A copy has its own of these.


def conversions_folder() -> Path:
    return cache_folder() / "models"


def converted_folder(name: str, key: str, bits: int) -> Path:
    """Return the folder for a model's quantized copy. `key` is a text that changes whenever its weights do."""
    return conversions_folder() / f"{name}-{bits}bit-{_digest(key)}"


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:12]


def is_converted(folder: Path) -> bool:
    """Return whether the folder holds a quantized copy from which no file has been deleted."""
    names = read_record(folder / RECORD_FILE, FORMAT_VERSION).get("files", ESSENTIAL_FILES)
    return all((folder / name).is_file() for name in names) and has_all_weights(folder)


def copies_of(origin: str, bits: int, revision: str | None) -> list[Path]:
    """Return the complete copies that were made of a hub id or a path, the newest first."""
    copies = []
    for folder in conversions_folder().glob(f"[!.]*-{bits}bit-*"):
        record = read_record(folder / RECORD_FILE, FORMAT_VERSION)
        is_same_branch = (record.get("revision") or DEFAULT_REVISION) == (revision or DEFAULT_REVISION)
        if record.get("origin") == origin and is_same_branch and is_converted(folder):
            copies.append(folder)
    return sorted(copies, key=lambda folder: (folder / RECORD_FILE).stat().st_mtime_ns, reverse=True)


def copy_by_content(source: Source, folder: Path, bits: int, trust_remote_code: bool) -> Path:
    """Return the quantized copy of the weights in `folder`, which holds `source`. It replaces any earlier one."""
    name = Path(source.location).resolve().name
    destination = converted_folder(name, whole_identity(folder), bits)
    # The same weights may have been quantized under another name, or by a release that named the copy otherwise.
    existing = conversions_folder().glob(f"[!.]*{destination.name.removeprefix(name)}")
    found = next(filter(is_converted, [*existing, converted_folder(name, file_times(folder), bits)]), None)
    if found is not None:
        with suppress(OSError, MlxSpecError):  # A cache that cannot be written keeps its files as they are.
            if not found.name.endswith(destination.name.removeprefix(name)):
                found = found.rename(destination)
            _update_other_files(folder, found)
        return found
    convert_once(folder, destination, bits, trust_remote_code, source.origin, source.revision)
    for earlier in copies_of(source.origin, bits, source.revision):
        # A record without a revision may be that of a zoo model's commit.
        is_replaced = source.local is not None or "revision" in read_record(earlier / RECORD_FILE, FORMAT_VERSION)
        if earlier != destination and is_replaced:
            remove(earlier)
    return destination


def convert_once(
    source: Path, destination: Path, bits: int, trust_remote_code: bool, origin: str, revision: str | None = None
) -> Path:
    """Quantize the model in `source` into `destination`, unless that folder is complete. Return `destination`.

    `origin` is the model's hub id or absolute path. It is recorded with `revision`, so that the copy can be found.
    """
    if is_converted(destination):
        return destination
    with _writing(destination):
        if is_converted(destination):  # Another process has done the work while this one waited for the lock.
            return destination
        for leftover in partial_copies(destination):
            remove(leftover)
        with engine_stream(gives_way=True), atomically(destination) as partial:
            _convert(source, partial, bits, trust_remote_code)
            files = sorted(path.name for path in partial.iterdir())
            record = {"origin": origin, "revision": revision, "files": files, "keeps_tower": True}
            write_record(partial / RECORD_FILE, FORMAT_VERSION, record)
            remove(destination)  # It lacks a file, if it exists.
    return destination


@contextmanager
def _writing(destination: Path) -> Iterator[None]:
    """Keep other processes from writing a copy, and report a write that fails."""
    try:
        with FileLock(destination.with_name(f".{destination.name}.lock")):
            yield
    except (OSError, RuntimeError) as error:  # MLX raises the second kind when a write fails.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise MlxSpecError(
            f"Cannot write {destination}: {reason}. Make room there, or set HF_HOME to another folder."
        ) from error


def lacks_tower(folder: Path) -> bool:
    """Return whether this is a copy of a model that can see, which an earlier release has made without its tower."""
    record = read_record(folder / RECORD_FILE, FORMAT_VERSION)
    if not record or record.get("keeps_tower"):
        return False
    config = read_json(folder / "config.json")
    return may_have_tower(config) and not can_see(config)


def restore_tower(folder: Path) -> None:
    """Give a copy that `lacks_tower` the tower of its original, which must be on disk. Leave other folders alone."""
    if not lacks_tower(folder):
        return
    record = read_record(folder / RECORD_FILE, FORMAT_VERSION)
    original = _original_of(folder, record.get("origin"))
    with _writing(folder):
        if not lacks_tower(folder):
            return
        for leftover in partial_copies(folder / TOWER_FILE):
            remove(leftover)
        with engine_stream():
            additions = _write_tower(original, folder)
        # The config changes only once the tower is there, and the record last, so this may stop at any point.
        write_json(folder / "config.json", {**read_json(folder / "config.json"), **additions})
        files = {*record.get("files", ESSENTIAL_FILES), *(path.name for path in folder.glob(TOWER_FILE))}
        write_record(folder / RECORD_FILE, FORMAT_VERSION, {**record, "files": sorted(files), "keeps_tower": True})


def _original_of(copy: Path, origin: str | None) -> Path:
    """Return the folder with the very weights from which a copy was made. The copy's name has a digest of them."""
    digest = copy.name.rpartition("-")[2]
    sources = [Source(origin)] if origin else []
    if origin and is_hub_id(origin):
        sources = [Source(origin, snapshot.name) for snapshot in repository_folder(origin).glob("snapshots/*")]
    on_disk = {source: folder for source in sources if (folder := find_on_disk(source, MODEL_FILES))}
    for source, folder in on_disk.items():
        if _digest(f"{source.location}@{source.revision}") == digest:
            return folder
    for folder in on_disk.values():
        if digest in (_digest(file_times(folder)), _digest(whole_identity(folder))):
            return folder
    if origin is None:
        advice = f"Delete {copy}, and load the model again"
    elif is_hub_id(origin):
        advice = f"Run `mlx-spec rm {shlex.quote(origin)}`, and load the model again, which downloads it"
    else:
        advice = f"Put the original back at {origin}, and load the model again"
    raise MlxSpecError(
        f"An earlier mlx-spec has quantized this model without its vision tower, and the original is gone. {advice}."
    )


def _other_files(folder: Path) -> dict[str, Path]:
    """Return the files that a copy has just as its original does, by name."""
    paths = [path for path in folder.glob("[!.]*") if path.suffix in COPIED_SUFFIXES and path.is_file()]
    if (template := nested_chat_template(folder)) is not None:
        paths.append(template)
    return {path.name: path for path in paths if path.name not in OWN_FILES}


def _update_other_files(source: Path, copy: Path) -> None:
    """Give a copy its original's present tokenizer and chat template. Those change without the weights."""
    wanted = _other_files(source)
    present = _other_files(copy)
    for name, path in wanted.items():
        if name not in present or not filecmp.cmp(path, present[name], shallow=False):
            with atomically(copy / name) as partial:
                shutil.copyfile(path, partial)
    stale = present.keys() - wanted.keys()
    if stale:
        record = read_record(copy / RECORD_FILE, FORMAT_VERSION)
        files = [name for name in record.get("files", ESSENTIAL_FILES) if name not in stale]
        write_record(copy / RECORD_FILE, FORMAT_VERSION, {**record, "files": files})
    for name in stale:
        remove(copy / name)


def _convert(source: Path, destination: Path, bits: int, trust_remote_code: bool) -> None:
    """Write the same weights as `mlx_lm.convert` would, and also the MTP head and the tower, which mlx-lm drops."""
    model, config = read_target(source, trust_remote_code=trust_remote_code)
    quantization = _quantize(model, bits)
    with progress_bar() as bar:
        for _, array in bar.track(tree_flatten(model.parameters()), description=f"Quantizing to {bits} bits"):
            mx.eval(array)
            give_way()
    save_model(destination, model, donate_model=True)
    _write_ngram_tables(model, destination)
    additions = _write_tower(source, destination)
    settings = {**config, **additions, "quantization": quantization}
    save_config(settings, destination / "config.json", keep_vision_config=bool(additions))
    for name, path in _other_files(source).items():
        shutil.copyfile(path, destination / name)
    mtp_head = mtp_arrays(source)
    if mtp_head:
        mx.save_safetensors(str(destination / MTP_FILE), mtp_head)
    mx.clear_cache()


def _write_tower(source: Path, destination: Path) -> dict[str, Any]:
    """Copy a tower that we can run into a file that loading for text never opens. Return its part of the config."""
    config = read_json(source / "config.json")
    if not can_see(config):
        return {}
    if arrays := tower_arrays(source):
        write_safetensors(destination / TOWER_FILE, arrays)
    return {"vision_config": config["vision_config"]}


def _write_ngram_tables(model: nn.Module, destination: Path) -> None:
    for number, (prefix, table) in enumerate(ngram_tables(model)):
        with progress_bar() as bar:
            task = bar.add_task("Quantizing the n-gram table", total=table.length)
            for shard, block in enumerate(table.blocks(TABLE_BLOCK_BYTES)):
                arrays = {f"{prefix}shards.{shard}.{name}": x for name, x in block.quantized(TABLE_BITS).arrays.items()}
                mx.save_safetensors(str(destination / f"model-ngrams-{number}-{shard}.safetensors"), arrays)
                bar.advance(task, block.shape[0])


def _quantize(model: nn.Module, bits: int) -> dict[str, Any]:
    """Quantize an mlx-lm model lazily and in place. Return the `quantization` section for its config."""
    quantization: dict[str, Any] = {"group_size": GROUP_SIZE, "bits": bits, "mode": "affine"}
    # A model may keep some modules dense, or give them settings of their own, which the config then has to record.
    model_predicate = getattr(model, "quant_predicate", None)

    def predicate(path: str, module: nn.Module) -> bool | dict[str, Any]:
        if not hasattr(module, "to_quantized") or module.weight.shape[-1] % GROUP_SIZE != 0:
            return False
        if model_predicate is None:
            return True
        choice = model_predicate(path, module)
        if isinstance(choice, dict):
            quantization[path] = choice
        return choice

    nn.quantize(model, GROUP_SIZE, bits, class_predicate=predicate)
    return quantization
