"""The table of the families of models that can see."""

from importlib import import_module
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.checkpoints.target import LOADER_ERRORS
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.kernels.backend import Backend
from mlx_spec.vision.encoder import ImageEncoder

# By `model_type`, the module and the class of the encoder. A module is imported at the first image, because it imports
# Pillow and one of Transformers' processors.
ENCODERS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), ("qwen", "QwenEncoder")),
    "gemma4": ("gemma", "GemmaEncoder"),
    **dict.fromkeys(("idefics3", "smolvlm"), ("smolvlm", "SmolVlmEncoder")),
}


def can_see(config: dict[str, Any]) -> bool:
    """Return whether a parsed `config.json` is that of a model with a vision tower that we can run."""
    return str(config.get("model_type")) in ENCODERS and bool(config.get("vision_config"))


def may_have_tower(config: dict[str, Any]) -> bool:
    """Return whether a parsed config is that of a model that `can_see`, even if mlx-lm has dropped `vision_config`."""
    return str(config.get("model_type")) in ENCODERS and "image_token_id" in config


def open_encoder(folder: Path, config: dict[str, Any], tokenizer: TokenizerWrapper, backend: Backend) -> ImageEncoder:
    """Return the encoder of the model in `folder`. `config` is its `config.json`, as stored. No weights are read."""
    if not can_see(config):
        raise MlxSpecError(f"The model in {folder} cannot see images. Use Qwen3.5 or later, Gemma 4 or SmolVLM.")
    module, name = ENCODERS[config["model_type"]]
    encoder_class = getattr(import_module(f"mlx_spec.vision.{module}"), name)
    try:
        return encoder_class(folder, config, tokenizer, backend)
    except LOADER_ERRORS as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise MlxSpecError(
            f"Cannot use the vision settings in {folder}: {reason}. Fetch or convert the model again."
        ) from error
