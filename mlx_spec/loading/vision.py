"""Lets a model see, if it can. Nothing is read for that before the first image."""

from dataclasses import replace
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.checkpoints.target import read_target_config, text_config
from mlx_spec.errors import MlxSpecError
from mlx_spec.model import Model
from mlx_spec.targets.native.decoder import NativeTarget
from mlx_spec.vision.encoder import ImageEncoder
from mlx_spec.vision.families import can_see, open_encoder
from mlx_spec.vision.model_vision import Vision
from mlx_spec.zoo.convert import lacks_tower, restore_tower

DEFAULT_MROPE_SECTIONS = (11, 11, 10)  # Transformers takes these if a config has none.


def with_vision(model: Model, config: dict[str, Any], tokenizer: TokenizerWrapper) -> Model:
    folder = model.folder
    if not can_see(config) and not lacks_tower(folder):
        return model
    backend = model.target.backend
    is_native = isinstance(model.target, NativeTarget)

    def open_own_encoder() -> ImageEncoder:
        if not is_native:
            raise MlxSpecError("That needs our own layers, on one machine. Remove the image.")
        restore_tower(folder)
        return open_encoder(folder, read_target_config(folder) | config, tokenizer, backend)

    settings = text_config(config)
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    return replace(model, vision=Vision(open_own_encoder, backend, rope.get("mrope_section", DEFAULT_MROPE_SECTIONS)))
