"""Reads a target's folder with mlx-lm, and turns mlx-lm's failures into errors that say what to do."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub.errors import StrictDataclassError
from mlx.utils import tree_flatten
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.utils import load_adapters, load_model, load_tokenizer

from mlx_spec.checkpoints import smolvlm
from mlx_spec.checkpoints.kinds import is_drafter
from mlx_spec.checkpoints.parsing import sharing_the_interpreter
from mlx_spec.checkpoints.qwen4 import is_qwen4, read_qwen4
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import check_safetensors, read_json

# mlx-lm and Transformers raise any of these when a folder's files are not as they expect.
LOADER_ERRORS = (
    ArithmeticError,
    AssertionError,
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    ImportError,
    OSError,
    RuntimeError,
    StrictDataclassError,
)
# mlx-spec reads these settings itself, also where mlx-lm's model does not.
SETTING_KINDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("text_config", "rope_scaling", "rope_parameters", "quantization", "quantization_config"), dict),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "vocab_size"), (int, float)),
    "eos_token_id": (int, list),
}
CHAT_TEMPLATE_FILE = "chat_template.jinja"
VOCABULARY_FILES = ("*tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.model.v*", "*.tiktoken", "tekken.json")


def read_target_config(folder: Path) -> dict[str, Any]:
    """Return the parsed `config.json` of a model. A drafter's folder is refused."""
    if not (folder / "config.json").is_file():
        raise MlxSpecError(f"{folder} has no config.json, so it is not a model. Give a model's folder or hub id.")
    config = read_json(folder / "config.json")
    if is_drafter(config):
        raise MlxSpecError(f"{folder} is a drafter, not a model. Give it as the drafter of the model it was made for.")
    _check_kinds(config, folder)
    _check_kinds(text_config(config), folder)
    return config


def _check_kinds(settings: dict[str, Any], folder: Path) -> None:
    for name, kind in SETTING_KINDS.items():
        if settings.get(name) and not isinstance(settings[name], kind):
            raise MlxSpecError(
                f"{folder / 'config.json'} has a {name} of the wrong kind. Correct it, or fetch it again."
            )


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the language model's settings at the top level. A vision model nests them."""
    nested = config.get("text_config") or {}
    return {**config, **nested}


def stored_quantization(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the section of a config that says how the weights are quantized, if they are."""
    return config.get("quantization") or config.get("quantization_config")


def read_target(
    folder: Path,
    model_config: dict[str, Any] | None = None,
    adapter_path: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[nn.Module, dict[str, Any]]:
    """Load a model with mlx-lm. For Qwen4, which it lacks, the modules are ours and cannot be called.

    Args:
        folder: The model's folder, in MLX or Transformers format.
        model_config: Settings that override those in its `config.json`.
        adapter_path: The folder of a LoRA adapter to apply.
        trust_remote_code: Whether Python code in the folder may be run.

    Returns:
        mlx-lm's model and its config. The model is lazy: its weights have not been read from disk yet.
    """
    stored = read_target_config(folder)  # For a folder that is not a model's, its error is clearer than mlx-lm's.
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise MlxSpecError(f"{folder} has no model*.safetensors. Give a model in MLX or Transformers format.")
    for file in files:
        check_safetensors(file)
    try:
        if is_qwen4(stored):
            model, config = read_qwen4(folder, stored, model_config or {})
        elif stored.get("model_type") in smolvlm.MODEL_TYPES:
            model, config = load_model(folder, True, model_config=model_config, get_model_classes=smolvlm.model_classes)
        else:
            model, config = load_model(folder, True, model_config=model_config, trust_remote_code=trust_remote_code)
        if adapter_path is not None:
            model = load_adapters(model, adapter_path).eval()
    except LOADER_ERRORS as error:
        if is_qwen4(stored):
            advice = "Check that its files are complete, or use the original or a build for MLX"
            raise MlxSpecError(f"Cannot load the model in {folder}: {first_line(error)}. {advice}.") from error
        advice = "Check that its files are complete and that mlx-lm supports it"
        raise MlxSpecError(f"mlx-lm cannot load the model in {folder}: {first_line(error)}. {advice}.") from error
    return model, config


def check_has_tokenizer(folder: Path) -> None:
    """Raise an error unless the folder has a vocabulary. Transformers would make an empty one up."""
    if not any(path for pattern in VOCABULARY_FILES for path in folder.glob(pattern)):
        raise MlxSpecError(f"Cannot load the tokenizer in {folder}: it has no tokenizer.json. Copy that file there.")


def nested_chat_template(folder: Path) -> Path | None:
    """Return the chat template of a model that keeps it in a subfolder, as the original Qwen4 does."""
    nested = folder / "tokenizer-compat" / CHAT_TEMPLATE_FILE
    return nested if nested.is_file() and not (folder / CHAT_TEMPLATE_FILE).exists() else None


def read_tokenizer(folder: Path, config: dict[str, Any], options: dict[str, Any]) -> TokenizerWrapper:
    """Load a model's tokenizer with mlx-lm.

    Args:
        folder: The model's folder.
        config: The model's config, which may name its end-of-sequence tokens.
        options: Keywords for Transformers' tokenizer, like mlx-lm's `tokenizer_config`.
    """
    check_has_tokenizer(folder)
    try:
        if (template := nested_chat_template(folder)) is not None:
            options = {"chat_template": template.read_text(encoding="utf-8"), **options}
        with sharing_the_interpreter():
            tokenizer = load_tokenizer(folder, options, eos_token_ids=config.get("eos_token_id"))
        # Without some of its files, a tokenizer can load, and then fail on any text or drop all of it.
        if len(tokenizer.encode("Hello, world.\n", add_special_tokens=False)) < 2:
            raise ValueError("it has no vocabulary")
        return tokenizer
    except Exception as error:  # The `tokenizers` library raises this very class.
        for name in ("tokenizer.json", "tokenizer_config.json"):
            if (folder / name).exists():
                read_json(folder / name)  # This raises an error that names the file if it is damaged.
        advice = "Check that the folder has its tokenizer files"
        if "trust_remote_code" in str(error):
            advice = "It is custom code, so give --trust-remote-code or trust_remote_code=True if you trust it"
        elif isinstance(error, ImportError):
            advice = "Install the package that it needs"
        raise MlxSpecError(f"Cannot load the tokenizer in {folder}: {first_line(error)}. {advice}.") from error


def context_length(config: dict[str, Any]) -> int | None:
    """Return the most tokens that a model's context can hold, or None if its config does not say."""
    settings = text_config(config)
    length = settings.get("max_position_embeddings") or settings.get("n_positions")
    scaling = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if length and "yarn" in str(scaling.get("rope_type") or scaling.get("type")):
        # Users add YaRN to a config to lengthen the context, and leave max_position_embeddings as it was.
        scaled_length = int(scaling.get("original_max_position_embeddings", 0) * scaling.get("factor", 1))
        return max(length, scaled_length)
    return length


def activation_dtype(model: nn.Module) -> mx.Dtype:
    """Return the type of an mlx-lm model's activations, which is that of its largest floating-point array."""
    arrays = (array for _, array in tree_flatten(model.parameters()))
    float_arrays = (array for array in arrays if mx.issubdtype(array.dtype, mx.floating))
    return max(float_arrays, key=lambda array: array.size).dtype
