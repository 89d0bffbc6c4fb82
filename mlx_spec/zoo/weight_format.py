"""Chooses which weights to download of a drafter that may have safetensors files, `pytorch_model.bin`, or both."""

from fnmatch import filter as matching

from huggingface_hub import model_info

from mlx_spec.checkpoints.pth import PYTORCH_FILE
from mlx_spec.zoo.hub import HUB_ERRORS, TIMEOUT_SECONDS, Source, check_may_download, find_on_disk

SAFETENSORS_FILES = "model*.safetensors"


def files_in_one_format(source: Source) -> tuple[str, ...]:
    """Return the patterns of the config and of one copy of the weights. Safetensors files are preferred."""
    names = _file_names(source)
    has_only_pytorch_file = PYTORCH_FILE in names and not matching(names, SAFETENSORS_FILES)
    return ("config.json", PYTORCH_FILE if has_only_pytorch_file else SAFETENSORS_FILES)


def _file_names(source: Source) -> list[str]:
    """Return the names of the files in a complete copy on disk, or else of those on the hub."""
    for weights in (SAFETENSORS_FILES, PYTORCH_FILE):
        folder = find_on_disk(source, ("config.json", weights))
        if folder is not None and (any(folder.glob(weights)) or source.local is not None):
            return [path.name for path in folder.iterdir()]
    try:
        check_may_download()
        info = model_info(source.location, revision=source.revision, timeout=TIMEOUT_SECONDS)
    except HUB_ERRORS:  # `fetch` then finds another revision on disk, or explains the failure.
        return []
    return [file.rfilename for file in info.siblings or ()]
