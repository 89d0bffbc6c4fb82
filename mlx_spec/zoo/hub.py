"""Files from a local folder or from the Hugging Face hub, with each failure explained in a line."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download, try_to_load_from_cache

from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import read_json
from mlx_spec.zoo.machine import check_fits

MODEL_FILES = ("*.json", "model*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
HUB_ID = r"\w[\w.-]*/[\w.-]+"
TIMEOUT = 15  # seconds to wait for the hub's listing
HUB_ERRORS = (OSError, httpx2.HTTPError, errors.XetDownloadError, errors.HFValidationError, RuntimeError)


@dataclass(frozen=True)
class Source:
    """A path, or a repository on the hub."""

    location: str
    revision: str | None = None
    path: str = ""  # the folder or file within it

    @classmethod
    def parse(cls, text: str) -> "Source":
        """A path, `owner/name`, or `owner/name/path/within`."""
        match = re.fullmatch(f"({HUB_ID})/(.+)", text)
        return cls(text) if match is None or cls(text).local else cls(match[1], None, match[2].rstrip("/"))

    def __str__(self) -> str:
        return f"{self.location}/{self.path}" if self.path else self.location

    @property
    def local(self) -> Path | None:
        path = Path(self.location).expanduser()
        return path if self.location and path.exists() else None

    @property
    def is_pinned(self) -> bool:
        return re.fullmatch(r"[0-9a-f]{40}", self.revision or "") is not None

    def patterns(self, files: tuple[str, ...]) -> list[str]:
        if not self.path:
            return list(files)
        return [self.path] if Path(self.path).suffix else [f"{self.path}/*"]


def on_disk(source: Source, files: tuple[str, ...]) -> Path | None:
    """Where `source` is, if it is local or all downloaded. It never uses the network."""
    if source.local is not None:
        return path if (path := source.local / source.path).exists() else None
    try:
        root = snapshot_download(
            source.location, revision=source.revision, allow_patterns=source.patterns(files), local_files_only=True
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    path = Path(root) / source.path
    is_listed = not any("*" in file for file in files) and all((path / file).exists() for file in files)
    return path if path.is_file() or is_listed or _has_all_weights(path) else None


def _has_all_weights(folder: Path) -> bool:
    """The hub's client cannot tell that a download is partial if an older client began it."""
    names = [file.name for pattern in ("*.safetensors", "*.pth") for file in folder.rglob(pattern)]
    totals = [int(match[1]) for name in names if (match := re.fullmatch(r"model-\d+-of-(\d+)\.safetensors", name))]
    return bool(names) and len(totals) >= max(totals, default=0)


def fetch(source: Source, files: tuple[str, ...], kept: float = 1.0, inner: str | None = None) -> Path:
    """The folder or file of `source`, downloaded if need be.

    Once loaded, its weights take the share `kept` of their size on disk. If it has a folder `inner`, that is meant.
    """
    narrowed = replace(source, path=inner) if inner and not source.path else None
    cached = (narrowed and on_disk(narrowed, files)) or on_disk(source, files)
    if cached is not None and (source.local is not None or source.is_pinned or constants.HF_HUB_OFFLINE):
        return cached
    if not re.fullmatch(HUB_ID, source.location):
        raise MlxSpecError(f"There is no {source.location!r}. Give a path that exists, or a hub id like owner/name.")
    try:
        info = model_info(source.location, revision=source.revision, files_metadata=True, timeout=TIMEOUT)
        if cached is not None and info.sha in cached.parts:
            return cached
        if narrowed and any(file.rfilename == f"{inner}/config.json" for file in info.siblings or ()):
            source = narrowed
        patterns = source.patterns(files)
        wanted = [file for file in info.siblings or () if any(fnmatch(file.rfilename, p) for p in patterns)]
        if not any(file.rfilename.endswith((".safetensors", ".pth")) for file in wanted):
            raise MlxSpecError(f"{source} has no weights of the kind that is needed here. Check the name.")
        check_fits(str(source), kept * sum(file.size or 0 for file in wanted))
        return Path(snapshot_download(source.location, revision=source.revision, allow_patterns=patterns)) / source.path
    except HUB_ERRORS as error:
        if cached is not None:
            return cached
        raise MlxSpecError(_explain(source, error)) from error


def peek_config(source: Source, name: str = "config.json") -> dict[str, Any]:
    """One small JSON file, ahead of the rest. Empty if it cannot be had: fetching the rest then says why."""
    if source.local is not None:
        path = source.local / source.path / name
        return read_json(path) if path.is_file() else {}
    file = f"{source.path}/{name}" if source.path else name
    if isinstance(cached := _cached_file(source, file), str):
        return read_json(Path(cached))
    try:
        if cached is None and on_disk(source, ("*",)) is None:
            return read_json(Path(hf_hub_download(source.location, file, revision=source.revision)))
    except (*HUB_ERRORS, errors.EntryNotFoundError):
        pass
    return {}


def _cached_file(source: Source, file: str) -> object:
    """Its path, None if it is not known, or a marker that the repository lacks it."""
    return (
        try_to_load_from_cache(source.location, file, revision=source.revision)
        if re.fullmatch(HUB_ID, source.location)
        else False
    )


def shards_with(source: Source, prefix: str) -> tuple[str, ...]:
    """The files that hold the tensors under `prefix`, if the model has an index."""
    index = peek_config(source, "model.safetensors.index.json").get("weight_map", {})
    return tuple(sorted({file for name, file in index.items() if name.startswith(prefix)}))


def _explain(source: Source, error: Exception) -> str:
    name = source.location
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {source.revision!r}. Check it, or leave it out."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return f"{name} is not a folder, and the hub does not offer it. Check the name, or run `hf auth login`."
    if constants.HF_HUB_OFFLINE:
        return f"{name} is not downloaded, and HF_HUB_OFFLINE is set. Unset it for one run."
    return f"Cannot download {name} ({first_line(error)}). Check the network and the free space, then run this again."
