"""Reads and checks the settings of a model's image processor and of its tower."""

from pathlib import Path
from typing import Any

from mlx_spec.checkpoints.tower import tower_files
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import read_json

TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
PLAIN_ROPE = ("default", "axial")


def tower_settings(
    folder: Path, config: dict[str, Any], defaults: dict[str, Any], sizes: tuple[str, ...]
) -> dict[str, Any]:
    """Return a config's `vision_config` over `defaults`, after checking that the tower is there and that we can run it.

    The entries of `rope_parameters` are at the top level of the result. `sizes` names the required settings.
    """
    if not tower_files(folder):
        raise MlxSpecError(
            f"The model in {folder} was saved without its vision tower, so it cannot see images. "
            "Use the original, or a build that mlx-vlm has converted."
        )
    stored = config["vision_config"]
    settings = {**defaults, **stored, **(stored.get("rope_parameters") or {})}
    for name in sizes:
        if not isinstance(settings.get(name), int) or settings[name] < 1:
            raise MlxSpecError(f"The vision_config in {folder} has no valid {name}. Fetch or convert the model again.")
    activation = settings.get("hidden_act") or settings.get("hidden_activation") or TANH_GELU[0]
    rope_type = settings.get("rope_type", PLAIN_ROPE[0])
    for feature, is_used in (
        ("DeepStack layers", settings.get("deepstack_visual_indexes")),
        (f"the activation {activation}", activation not in TANH_GELU),
        (f"RoPE of the type {rope_type}", rope_type not in PLAIN_ROPE),
    ):
        if is_used:
            raise MlxSpecError(
                f"The vision tower in {folder} has {feature}, which mlx-spec does not implement. "
                "Leave out the image, or use another model."
            )
    return settings


def processor_settings(folder: Path) -> dict[str, Any]:
    """Return the keywords for Transformers' image processor. Newer folders nest them in `processor_config.json`."""
    nesting = folder / "processor_config.json"
    if nesting.is_file() and (nested := read_json(nesting).get("image_processor")):
        return nested
    if not (folder / "preprocessor_config.json").is_file():
        raise MlxSpecError(
            f"The model in {folder} has no settings for its image processor. "
            "Copy the original's preprocessor_config.json or processor_config.json there."
        )
    return read_json(folder / "preprocessor_config.json")
