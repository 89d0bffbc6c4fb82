"""Quantizes a model once, and keeps the result beside the hub's cache."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from filelock import FileLock
from mlx.utils import tree_flatten
from mlx_lm.utils import save_config, save_model

from mlx_spec.checkpoints.mtp import MTP_FILE, mtp_arrays
from mlx_spec.checkpoints.target import read_target
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import atomically, cache_folder, partial_copies, read_record, remove, write_record
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.progress import progress_bar
from mlx_spec.zoo.hub import has_all_weights

FORMAT_VERSION = 1
RECORD_FILE = "mlx_spec.json"
# A converted model is complete if it has these files, unless its record has a list of its own.
ESSENTIAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
GROUP_SIZE = 64
# Files with these suffixes hold the tokenizer, the chat template, the generation config and any custom code.
COPIED_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def conversions_folder() -> Path:
    return cache_folder() / "models"


def converted_folder(name: str, identity: str, bits: int) -> Path:
    """Return the folder for a model's quantized copy. `identity` is a text that changes whenever its weights do."""
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return conversions_folder() / f"{name}-{bits}bit-{digest}"


def is_converted(folder: Path) -> bool:
    """Return whether the folder holds a quantized copy from which no file has been deleted."""
    names = read_record(folder / RECORD_FILE, FORMAT_VERSION).get("files", ESSENTIAL_FILES)
    return all((folder / name).is_file() for name in names) and has_all_weights(folder)


def convert_once(source: Path, destination: Path, bits: int, trust_remote_code: bool, origin: str) -> Path:
    """Quantize the model in `source` into `destination`, unless that folder is complete. Return `destination`.

    `origin` is the model's hub id or absolute path. It is recorded, so that `mlx-spec rm` can find the copy.
    """
    if is_converted(destination):
        return destination
    try:
        with FileLock(destination.with_name(f".{destination.name}.lock")):
            if is_converted(destination):  # Another process has done the work while this one waited for the lock.
                return destination
            for leftover in (destination, *partial_copies(destination)):
                remove(leftover)
            with engine_stream(), atomically(destination) as partial:
                _convert(source, partial, bits, trust_remote_code)
                files = sorted(path.name for path in partial.iterdir())
                write_record(partial / RECORD_FILE, FORMAT_VERSION, {"origin": origin, "files": files})
    except (OSError, RuntimeError) as error:  # MLX raises the second kind when a write fails.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise MlxSpecError(
            f"Cannot write {destination}: {reason}. Make room there, or set HF_HOME to another folder."
        ) from error
    return destination


def _convert(source: Path, destination: Path, bits: int, trust_remote_code: bool) -> None:
    """Write the same weights as `mlx_lm.convert` would, and also the MTP head, which mlx-lm drops."""
    model, config = read_target(source, trust_remote_code=trust_remote_code)
    quantization = _quantize(model, bits)
    with progress_bar() as bar:
        for _, array in bar.track(tree_flatten(model.parameters()), description=f"Quantizing to {bits} bits"):
            mx.eval(array)
    save_model(destination, model, donate_model=True)
    save_config({**config, "quantization": quantization}, destination / "config.json")
    for path in source.iterdir():
        if path.suffix in COPIED_SUFFIXES and not (destination / path.name).exists():
            shutil.copyfile(path, destination / path.name)
    mtp_head = mtp_arrays(source)
    if mtp_head:
        mx.save_safetensors(str(destination / MTP_FILE), mtp_head)
    mx.clear_cache()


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
