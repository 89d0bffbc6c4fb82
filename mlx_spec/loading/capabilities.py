"""Tells what a model on disk can do, without loading its weights."""

from pathlib import Path

from mlx_spec.checkpoints.target import context_length, read_target_config, read_tokenizer
from mlx_spec.errors import MlxSpecError
from mlx_spec.formats.harmony import HarmonyFormat
from mlx_spec.formats.json_calls import PlainFormat
from mlx_spec.formats.template_profile import template_profile
from mlx_spec.zoo.cards import Capabilities


def read_capabilities(folder: Path) -> Capabilities | None:
    """Return a model's capabilities, or None if its config or its tokenizer cannot be read. None of its code is run."""
    try:
        config = read_target_config(folder)
        tokenizer = read_tokenizer(folder, config, {"trust_remote_code": False})
    except MlxSpecError:
        return None
    own_format = template_profile(tokenizer).own_format
    return Capabilities(
        context_length=context_length(config),
        tools=type(own_format) is not PlainFormat,
        thinking=bool(tokenizer.has_thinking) or isinstance(own_format, HarmonyFormat),
    )
