"""Turns a folder of weights into a model that has no drafter yet."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import mlx.nn as nn

from mlx_spec.checkpoints.identity import identity
from mlx_spec.checkpoints.qwen4 import is_qwen4
from mlx_spec.checkpoints.target import activation_dtype, context_length, read_target, text_config
from mlx_spec.engine.protocols import Target, TreeTarget
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import cache_folder, read_record, repr_digest, write_record
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.select import select_backend
from mlx_spec.kernels.stream import engine_stream, give_way
from mlx_spec.loading.options import LoadOptions
from mlx_spec.loading.probe import RECORDS_FOLDER
from mlx_spec.model import Model
from mlx_spec.targets.build import build_target
from mlx_spec.targets.native.float16 import ReadAgain

BuildTarget = Callable[[nn.Module, Backend], Target]

UNKNOWN_VOCAB_SIZE = 2**31  # lets every token id pass the checks
RECORD_VERSION = 1


def open_model(
    name: str, folder: Path, options: LoadOptions, build: BuildTarget | None = None
) -> tuple[Model, dict[str, Any]]:
    """Read a model's weights, and pack them for a backend.

    Args:
        name: What the model is called in messages.
        folder: Where its files are.
        options: The backend, the precision, the adapter and any overrides of the config.
        build: Makes a target of mlx-lm's model, in place of `build_target`. A distributed run gives one that shards it.

    Returns:
        The model and its config.
    """
    read = partial(
        read_target,
        folder,
        model_config=options.model_config,
        adapter_path=options.adapter_path,
        trust_remote_code=options.trust_remote_code,
    )
    with engine_stream(gives_way=True):
        mlx_lm_model, config = read()
        give_way()
        has_own_caches = hasattr(mlx_lm_model, "make_cache") or is_qwen4(config)
        backend = select_backend(options.backend, activation_dtype(mlx_lm_model), options.precise, options.exact)
        variant = _variant(options)
        if build is None:
            read_again = None if backend.in_float16() is None else _reader_after_overflow(name, folder, variant, read)
            build = partial(build_target, read_again=read_again)
        try:
            target = build(mlx_lm_model, backend)
        except (ArithmeticError, TypeError, ValueError) as error:
            if isinstance(error, MlxSpecError):
                raise
            advice = "Check the values in its config.json"
            raise MlxSpecError(f"The model in {folder} cannot be built: {first_line(error)}. {advice}.") from error
    if isinstance(target, TreeTarget):
        vocab_size = target.vocab_size
    else:
        vocab_size = text_config(config).get("vocab_size") or UNKNOWN_VOCAB_SIZE
    model = Model(
        name,
        folder,
        vocab_size,
        context_length(config),
        target,
        has_own_caches=has_own_caches,
        variant=variant,
    )
    return model, config


def _reader_after_overflow(
    name: str, folder: Path, variant: str, read: Callable[[], tuple[nn.Module, dict[str, Any]]]
) -> ReadAgain | None:
    """Return the function that reads the model again after float16 has overflowed, and records that it has.

    The result is None if there is such a record already. The model then starts in bfloat16.
    """
    record_path = cache_folder() / RECORDS_FOLDER / f"float16-{repr_digest((identity(folder), variant))}.json"

    def read_again() -> nn.Module:
        with suppress(MlxSpecError):  # A read-only cache only costs the same overflow in a later process.
            write_record(record_path, RECORD_VERSION, {"model": name, "overflows_float16": True})
        return read()[0]

    return None if read_record(record_path, RECORD_VERSION) else read_again


def _variant(options: LoadOptions) -> str:
    """Return a text that tells this model apart from others that were loaded from the same folder."""
    variant = ""
    if options.adapter_path is not None:
        variant += identity(Path(options.adapter_path))
    if options.model_config:
        variant += repr(sorted(options.model_config.items()))
    return variant
