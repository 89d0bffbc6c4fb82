"""Gets files from a local folder or from the Hugging Face hub, and explains each failure in one line."""

import errno
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id

from mlx_spec.errors import DownloadError, MlxSpecError, first_line
from mlx_spec.files import atomically, read_json
from mlx_spec.user_input import user_path
from mlx_spec.zoo.download_bar import showing_download
from mlx_spec.zoo.machine import check_fits, stays_on_disk
from mlx_spec.zoo.usage import remember_use

logger = logging.getLogger(__name__)

# These match all that mlx-lm downloads, because offline it refuses a copy that lacks any of that.
MODEL_FILES = ("*.json", "model*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "*.jsonl")
# Some drafters are published with gigabytes that only training or another engine needs. A pattern's `*` also matches
# `/`, so these are left out by name, at any depth below the folder that is asked for.
UNWANTED_FILES = ("adapter/*.safetensors", "adapter/*.pt", "adapter/*.pth", "adapter/*.bin", "training_state.pt")
# We never read these. A copy that mlx-lm or an earlier release has downloaded may lack them, and is still complete.
OPTIONAL_FILES = ("*.jsonl", "*/*.model", "adapter/*", "*/adapter/*")
WEIGHT_FILES = ("*.safetensors", "*.pth", "*pytorch_model.bin")
INDEX_FILE = "model.safetensors.index.json"
HUB_ID = r"\w[\w.-]*/[\w.-]+"
COMMIT_HASH = r"[0-9a-f]{40}"
SHARD_NAME = r"model-\d+-of-(?P<count>\d+)\.safetensors"
HUB_ERRORS = (OSError, httpx2.HTTPError, errors.XetDownloadError, errors.HFValidationError, RuntimeError)
REFUSALS = (401, 403, 404)
DISK_ERRORS = (errno.EACCES, errno.EDQUOT, errno.EFBIG, errno.ENOENT, errno.ENOSPC, errno.ENOTDIR, errno.EROFS)

# How long to wait for the hub's list of a repository's files. The wait is short if a copy on disk can be used instead.
TIMEOUT_SECONDS = 15
SHORT_TIMEOUT_SECONDS = 3

_may_download = ContextVar("may_download", default=True)


@contextmanager
def without_downloads() -> Iterator[None]:
    """Make this thread use only what is on disk, as if the hub could not be reached."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


def check_may_download() -> None:
    """Raise one of `HUB_ERRORS` within `without_downloads`. Call this before each use of the network."""
    if not _may_download.get():
        raise errors.OfflineModeIsEnabled


@dataclass(frozen=True)
class Source:
    """Where a model's or a drafter's files come from: a local path, or a repository on the hub."""

    location: str  # a path or a hub id
    revision: str | None = None  # a branch, a tag or a commit hash
    path: str = ""  # a folder or a file within the location
    is_revision_required: bool = True  # If not, another revision on disk is used when this one cannot be downloaded.
    is_update: bool = False  # If so, no copy on disk stands in for a download that has failed.

    @classmethod
    def parse(cls, text: str) -> "Source":
        """Return the source for a local path, for `owner/name`, or for `owner/name/path/within`."""
        whole = cls(text)
        match = re.fullmatch(f"(?P<hub_id>{HUB_ID})/(?P<path>.+)", text)
        if match is None or whole.local is not None:
            return whole
        return cls(match["hub_id"], path=match["path"].rstrip("/"))

    def __str__(self) -> str:
        return f"{self.location}/{self.path}" if self.path else self.location

    @property
    def local(self) -> Path | None:
        """The location as a path if it exists on this machine, and otherwise None."""
        path = user_path(self.location)
        return path if self.location and os.path.exists(path) else None

    @property
    def origin(self) -> str:
        """The hub id or the absolute path, which mean the same in any working folder."""
        return self.location if self.local is None else str(self.local.resolve())

    @property
    def is_pinned(self) -> bool:
        """Whether the revision is a full commit hash, so that the files can never change."""
        return self.revision is not None and re.fullmatch(COMMIT_HASH, self.revision) is not None

    def patterns(self, files: tuple[str, ...]) -> list[str]:
        """Return the patterns to download: `files`, or else the file or the whole folder that `path` names."""
        if not self.path:
            return list(files)
        names_a_file = bool(Path(self.path).suffix)
        return [self.path] if names_a_file else [f"{self.path}/*"]

    @property
    def unwanted_patterns(self) -> list[str]:
        """The patterns of the files that are not downloaded, even if `patterns` matches them."""
        folder = f"{self.path}/" if self.path else ""
        return [f"{folder}{subfolders}{pattern}" for subfolders in ("", "*/") for pattern in UNWANTED_FILES]

    def needs(self, name: str, files: tuple[str, ...]) -> bool:
        """Return whether the repository's file `name` is to be downloaded."""
        return _matches_any(name, self.patterns(files)) and not _matches_any(name, self.unwanted_patterns)


def find_on_disk(source: Source, files: tuple[str, ...]) -> Path | None:
    """Return the folder or file of `source` if it is local or completely downloaded. This never uses the network.

    Args:
        source: The model or drafter to look for.
        files: The patterns of the files that are needed.
    """
    if source.local is not None:
        path = source.local / source.path
        return path if path.exists() else None
    try:
        root = snapshot_download(
            source.location,
            revision=source.revision,
            allow_patterns=source.patterns(files),
            ignore_patterns=source.unwanted_patterns + _optional_patterns(source),
            local_files_only=True,
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None
    # The hub's client cannot tell that a download is partial if an older client began it, so the files are checked too.
    path = Path(root) / source.path
    links = [file for file in path.rglob("*") if source.needs(str(file.relative_to(root)), files)]
    if not all(link.exists() for link in links):  # The file behind a link has been deleted.
        return None
    if path.is_file() or _has_named_files(path, files) or has_all_weights(path):
        return path
    return None


def _optional_patterns(source: Source) -> list[str]:
    """Return the patterns of the files without which a download counts as complete."""
    folder = f"{source.path}/" if source.path else ""
    # mlx-lm downloads a SentencePiece model only under its usual name. Beside tokenizer.json, none is read.
    tokenizer = try_to_load_from_cache(source.location, f"{folder}tokenizer.json", revision=source.revision)
    return [folder + pattern for pattern in (*OPTIONAL_FILES, *(["*.model"] if isinstance(tokenizer, str) else []))]


def _has_named_files(folder: Path, files: tuple[str, ...]) -> bool:
    """Return whether `files` are all exact names, without wildcards, and the folder has each of them."""
    return all("*" not in file and (folder / file).exists() for file in files)


def has_all_weights(folder: Path) -> bool:
    """Return whether the folder has weights, and, if they are sharded, as many shards as their names announce."""
    weight_files = [file for pattern in WEIGHT_FILES for file in folder.rglob(pattern)]
    if not weight_files:
        return False
    shards_found = 0
    shards_expected = 0
    for file in weight_files:
        match = re.fullmatch(SHARD_NAME, file.name)
        if match is not None:
            shards_found += 1
            shards_expected = max(shards_expected, int(match["count"]))
    return shards_found >= shards_expected


def fetch(source: Source, files: tuple[str, ...], memory_fraction: float = 1.0, subfolder: str | None = None) -> Path:
    """Return the folder or file of `source`, and download it if necessary.

    A complete copy on disk is used without asking the hub, unless the revision names a branch or a tag.

    Args:
        source: The model or drafter to get.
        files: The patterns of the files that are needed.
        memory_fraction: The memory of the loaded weights, as a fraction of their size on disk. A download
            is refused if that will not fit in this machine's memory.
        subfolder: A subfolder to use in place of the root, if the source has it.
    """
    candidates = [source]
    if subfolder and not source.path:
        candidates = [replace(source, path=subfolder), source]
    cached = _first_on_disk(candidates, files)
    if cached is not None and source.local is None:
        remember_use(source.location)
    may_have_moved = source.revision is not None and not source.is_pinned
    if cached is not None and not (may_have_moved and (source.is_update or not constants.HF_HUB_OFFLINE)):
        return cached
    if not is_hub_id(source.location):
        raise MlxSpecError(f"There is no {source.location!r}. Give a path that exists, or a hub id like owner/name.")

    fallback = cached if cached is not None else _other_revision_on_disk(source, candidates, files)
    if source.is_update and (may_have_moved or source.is_revision_required):
        fallback = None
    timeout = TIMEOUT_SECONDS if fallback is None else SHORT_TIMEOUT_SECONDS
    try:
        return _download(candidates, files, memory_fraction, timeout)
    except HUB_ERRORS as error:
        if fallback is None:
            is_lasting = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in REFUSALS
            raise (MlxSpecError if is_lasting else DownloadError)(_explain_failure(source, error)) from error
        if cached is None:
            logger.warning(f"{source} could not be updated, so its copy in {fallback} is used.")
        return fallback


def is_hub_id(location: str) -> bool:
    try:
        validate_repo_id(location)
    except errors.HFValidationError:
        return False
    return re.fullmatch(HUB_ID, location) is not None


def repository_folder(hub_id: str) -> Path:
    """Return where the hub's cache keeps all revisions of a repository."""
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=hub_id, repo_type="model")


def _first_on_disk(sources: list[Source], files: tuple[str, ...]) -> Path | None:
    for source in sources:
        path = find_on_disk(source, files)
        if path is not None:
            return path
    return None


def _other_revision_on_disk(source: Source, candidates: list[Source], files: tuple[str, ...]) -> Path | None:
    """Return the newest complete copy in the hub's cache that may be used if the download of `source` fails."""
    for commit in _fallback_commits(source):
        path = _first_on_disk([replace(candidate, revision=commit) for candidate in candidates], files)
        if path is not None:
            return path
    return None


def _fallback_commits(source: Source) -> list[str]:
    """Return the commits in the hub's cache that may stand in for the source's revision, the newest first.

    The hub's client moves a branch to the new commit before it downloads the files. After a failed update, the branch
    therefore names a partial copy, and nothing names the complete one.
    """
    if source.is_revision_required and source.revision not in (None, constants.DEFAULT_REVISION):
        return []
    # The cache is read directly, because the hub's own `scan_cache_dir` skips a repository after such a failed update.
    folder = repository_folder(source.location)
    snapshots = sorted(folder.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)
    ref_files = [path for path in folder.glob("refs/**/*") if path.is_file()]
    commit_of_ref = {path.relative_to(folder).as_posix(): path.read_text() for path in ref_files}
    # A commit that belongs only to another branch may hold another model altogether.
    main_commit = commit_of_ref.get(f"refs/{constants.DEFAULT_REVISION}")
    other_branches_commits = set(commit_of_ref.values()) - {main_commit}
    return [snapshot.name for snapshot in snapshots if snapshot.name not in other_branches_commits]


def _download(candidates: list[Source], files: tuple[str, ...], memory_fraction: float, timeout: float) -> Path:
    """Download the first candidate if the repository has a config in its folder, and otherwise the last."""
    check_may_download()
    first = candidates[0]
    info = model_info(first.location, revision=first.revision, files_metadata=True, timeout=timeout)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    source = first if f"{first.path}/config.json" in sizes else candidates[-1]
    needed = [name for name in sizes if source.needs(name, files)]
    if not any(_matches_any(name, WEIGHT_FILES) for name in needed):
        raise MlxSpecError(f"{source} has no weights of the kind that is needed here. Check the name.")
    # A shard with any tensor that stays on disk is left out whole. A target is checked exactly after its download.
    left_out = shards_with(replace(source, revision=info.sha), stays_on_disk) if INDEX_FILE in needed else ()
    check_fits(str(source), memory_fraction * sum(sizes[name] for name in needed if name not in left_out))
    remember_use(source.location)  # A download that breaks off takes space too.
    with showing_download(source.location) as bar:
        root = snapshot_download(
            source.location,
            revision=source.revision,
            allow_patterns=source.patterns(files),
            ignore_patterns=source.unwanted_patterns,
            tqdm_class=bar,
        )
    if source.is_pinned:
        _record_if_main(source)
    return Path(root) / source.path


def _record_if_main(source: Source) -> None:
    """Let programs that ask for no revision, such as mlx-lm, find a downloaded commit offline, if it is the newest."""
    with suppress(*HUB_ERRORS, MlxSpecError):
        reference = repository_folder(source.location) / "refs" / constants.DEFAULT_REVISION
        if model_info(source.location, timeout=SHORT_TIMEOUT_SECONDS).sha == source.revision and not reference.exists():
            with atomically(reference) as partial:
                partial.write_text(str(source.revision))


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _explain_failure(source: Source, error: Exception) -> str:
    name = source.location
    if not _may_download.get():
        return f"{name} is not downloaded, and a request never starts a download. Run `mlx-spec pull` for its model."
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {source.revision!r}. Check it, or leave it out."
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in REFUSALS:
        return f"{name} is not a folder, and the hub does not offer it. Check the name, or run `hf auth login`."
    if isinstance(error, OSError) and error.errno in DISK_ERRORS:
        return (
            f"Cannot save {name} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Make room there, or set HF_HOME to a folder that you can write to."
        )
    if constants.HF_HUB_OFFLINE and source.is_update:
        return f"{name} cannot be pulled while HF_HUB_OFFLINE is set. Unset it for one run."
    if constants.HF_HUB_OFFLINE:
        return f"{name} is not downloaded, and HF_HUB_OFFLINE is set. Unset it for one run."
    return f"Cannot download {name} ({first_line(error)}). Check the network and the free space, then run this again."


def fetch_json(source: Source, name: str = "config.json") -> dict[str, Any]:
    """Return one parsed JSON file of `source`, without downloading the rest.

    The result is empty if the file is missing or cannot be downloaded. A later `fetch` explains any such failure.
    """
    if source.local is not None:
        path = source.local / source.path / name
        return read_json(path) if path.is_file() else {}
    if not is_hub_id(source.location):
        return {}

    file = f"{source.path}/{name}" if source.path else name
    # This gives the file's path, or None if nothing is known of it, or a marker that the repository lacks it.
    cached = try_to_load_from_cache(source.location, file, revision=source.revision)
    if isinstance(cached, str):
        return read_json(Path(cached))
    try:
        # The hub is not asked about a source whose weights are all on disk.
        if cached is None and find_on_disk(source, ("*",)) is None:
            check_may_download()
            with showing_download(source.location) as bar:
                downloaded = hf_hub_download(source.location, file, revision=source.revision, tqdm_class=bar)
                return read_json(Path(downloaded))
    except (*HUB_ERRORS, errors.EntryNotFoundError):
        pass
    return {}


def shards_with(source: Source, is_wanted: Callable[[str], bool]) -> tuple[str, ...]:
    """Return the names of a model's shards that hold any tensor whose name passes `is_wanted`.

    The result is empty if the model has no index of its shards.
    """
    shard_of_tensor = fetch_json(source, INDEX_FILE).get("weight_map", {})
    shards = {shard for tensor, shard in shard_of_tensor.items() if is_wanted(tensor)}
    return tuple(sorted(shards))
