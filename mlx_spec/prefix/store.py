"""Keeps the states that the prefix cache evicts in a folder, where they outlive the process."""

import logging
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlx.utils import tree_flatten

from mlx_spec.checkpoints.identity import whole_identity
from mlx_spec.engine.state import ResumePoints, SequenceState
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import repr_digest
from mlx_spec.model import Model
from mlx_spec.prefix.snapshot_file import SnapshotFormat, read_header, read_snapshot, write_snapshot
from mlx_spec.prompting.prompt import Prompt

logger = logging.getLogger(__name__)

FORMAT = SnapshotFormat("mlx-spec prefix", version=1)
# No other file in the folder is ever read or deleted. A process that is killed while it writes leaves a partial one.
FILE_NAME = re.compile(r"(\.partial-.*)?prefix-[0-9a-f]{32}\.safetensors")
# Reading this many bytes takes about as long as the prefill of one token, at 1 GB/s and 2,000 tokens/s.
BYTES_PER_SAVED_TOKEN = 500_000
DIGEST_LENGTH = 32


class _StoredPrefix(NamedTuple):
    """What a file's header says.

    Attributes:
        settings: The `repr` of the state's `CacheSettings`.
        resume_points: Its tokens, and the lengths to which it can be rewound.
        stable_length: A state that starts with this many of the tokens continues the conversation.
        nbytes: The size of the file.
    """

    settings: str
    resume_points: ResumePoints
    stable_length: int
    nbytes: int


def state_identity(model: Model) -> str:
    """Return a digest of the weights and the arithmetic on which a model's states depend."""
    backend = model.target.backend
    places = (model.folder, model.drafter_path, model.weaver_path)
    weights = [None if place is None else whole_identity(place) for place in places]
    arithmetic = type(model.target).__name__, backend.name, str(backend.dtype), backend.precise, backend.exact
    drafter = type(model.trained_drafter).__name__, model.lookup
    return repr_digest((weights, model.variant, arithmetic, drafter), DIGEST_LENGTH)


class PrefixStore:
    """A folder with a file for each state, up to a total size. The least recently used files are deleted first.

    Servers of several models may share a folder, and then share its size too. No failure of the disk is raised: it is
    logged, and the state counts as missing.
    """

    def __init__(self, folder: Path, max_bytes: int, model_identity: str) -> None:
        """Open a folder for the states of one model. `model_identity` is its `state_identity`."""
        self._folder = folder
        self._max_bytes = max_bytes
        self._identity = model_identity
        self._prefixes: dict[Path, _StoredPrefix] = {}
        self._keep_to_size()
        for path, nbytes in self._files().items():
            if not path.name.startswith("."):
                self._add_to_index(path, nbytes)

    def fill(self, state: SequenceState, prompt: Prompt, better_than: int) -> bool:
        """Read as much of `prompt` as any file has into `state`, if that is worth it. Return whether it was.

        Args:
            state: An empty state with the model's own drafter.
            prompt: That of the state's request.
            better_than: The number of tokens that the request can reuse without the disk.
        """
        gains = {}
        for path, stored in self._prefixes.items():
            gain = stored.resume_points.reusable(prompt.prefix_key) - better_than
            if stored.settings == repr(state.settings) and gain * BYTES_PER_SAVED_TOKEN >= stored.nbytes:
                gains[path] = gain
        for path in sorted(gains, key=gains.__getitem__, reverse=True):
            try:
                snapshot = read_snapshot(path, FORMAT)
            except MlxSpecError:
                logger.warning(f"{path} is damaged or gone, so it is not used.")
                self._delete(path)
                continue
            with suppress(OSError):
                os.utime(path)
            state.restore_snapshot(snapshot)
            state.rewind(state.resume_points.reusable(prompt.prefix_key))
            return True
        return False

    def save(self, state: SequenceState, stable_length: int) -> None:
        """Write a state, unless its prefill would be quicker than its reading. It replaces its conversation's file."""
        try:
            self._save(state, stable_length)
        except (MlxSpecError, RuntimeError) as error:  # MLX raises a RuntimeError for a full disk, or for no memory.
            logger.warning(f"A conversation could not be stored in {self._folder}: {first_line(error)}.")

    def _save(self, state: SequenceState, stable_length: int) -> None:
        tokens = state.prefix_key
        snapshot = state.snapshot()
        nbytes = sum(getattr(leaf, "nbytes", 0) for _, leaf in tree_flatten(snapshot))
        if nbytes > len(tokens) * BYTES_PER_SAVED_TOKEN:
            return
        if nbytes > self._max_bytes:
            logger.info(
                f"A conversation of {len(tokens):,} tokens ({nbytes / 1e6:,.0f} MB) is over --disk-cache-bytes, "
                "so it is not stored."
            )
            return
        settings = repr(state.settings)
        replaced = []
        for path, stored in self._prefixes.items():
            is_continued = tokens[: stored.stable_length] == stored.resume_points.tokens[: stored.stable_length]
            if is_continued and stored.settings == settings:
                replaced.append(path)

        path = self._folder / f"prefix-{uuid.uuid4().hex}.safetensors"
        header = {
            "identity": self._identity,
            "settings": settings,
            "stable_length": stable_length,
            **state.resume_points._asdict(),
        }
        write_snapshot(path, FORMAT, snapshot, header)
        self._add_to_index(path, nbytes)
        for old_path in replaced:  # Nothing is deleted before the new file is there.
            self._delete(old_path)
        self._keep_to_size()

    def _add_to_index(self, path: Path, nbytes: int) -> None:
        """Read a file's header. One that cannot be used is left alone, since another version may be able to."""
        with suppress(MlxSpecError, KeyError, TypeError, ValueError):
            header = read_header(path, FORMAT)
            if header["identity"] == self._identity:
                checkpoints = header["checkpoints"]
                lengths = None if checkpoints is None else [int(length) for length in checkpoints]
                points = ResumePoints(list(header["tokens"]), lengths, int(header["earliest"]))
                self._prefixes[path] = _StoredPrefix(header["settings"], points, int(header["stable_length"]), nbytes)

    def _files(self) -> dict[Path, int]:
        """Return the size of each of our files that this user owns, the least recently used first."""
        statuses = {}
        for path in self._folder.glob("*.safetensors"):
            with suppress(OSError):  # Another server may just have deleted it.
                if FILE_NAME.fullmatch(path.name) and (status := path.stat()).st_uid == os.getuid():
                    statuses[path] = status
        return {path: statuses[path].st_size for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns)}

    def _keep_to_size(self) -> None:
        files = self._files()
        excess = sum(files.values()) - self._max_bytes
        for path, size in files.items():
            if excess <= 0:
                return
            logger.info(f"To stay within --disk-cache-bytes, {path} ({size / 1e6:,.0f} MB) is deleted.")
            self._delete(path)
            excess -= size

    def _delete(self, path: Path) -> None:
        self._prefixes.pop(path, None)
        with suppress(OSError):
            path.unlink()
