"""Keeps the states that the prefix cache evicts in a folder, where they outlive the process."""

import logging
import os
import uuid
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlx.utils import tree_flatten

from mlx_spec.checkpoints.identity import whole_identity
from mlx_spec.engine.state import ResumePoints, SequenceState
from mlx_spec.errors import MlxSpecError, first_line
from mlx_spec.files import repr_digest
from mlx_spec.model import Model
from mlx_spec.prefix.folder import PrefixFolder
from mlx_spec.prefix.snapshot_file import SnapshotFormat, read_header, read_snapshot, write_snapshot
from mlx_spec.prefix.token_index import TokenIndex
from mlx_spec.prompting.prompt import Prompt

logger = logging.getLogger(__name__)

FORMAT = SnapshotFormat("mlx-spec prefix", version=1)
# Reading this many bytes takes about as long as the prefill of one token, at 1 GB/s and 2,000 tokens/s.
BYTES_PER_SAVED_TOKEN = 500_000
DIGEST_LENGTH = 32
NEIGHBORS = 8  # Of the files that can be rewound to any length, a lookup weighs this many on either side of the prompt.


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
        self._folder = PrefixFolder(folder, max_bytes)
        self._identity = model_identity
        self._prefixes: OrderedDict[Path, _StoredPrefix] = OrderedDict()  # the least recently used first
        # For each value of `settings`, these have the files by where they can resume, and by what continues them.
        self._by_resume_point: dict[str, TokenIndex] = defaultdict(TokenIndex)
        self._by_stable_prefix: dict[str, TokenIndex] = defaultdict(TokenIndex)
        for path, nbytes in self._folder.scan().items():
            self._add_to_index(path, nbytes)

    def fill(self, state: SequenceState, prompt: Prompt, better_than: int) -> bool:
        """Read as much of `prompt` as any file has into `state`, if that is worth it. Return whether it was.

        Args:
            state: An empty state with the model's own drafter.
            prompt: That of the state's request.
            better_than: The number of tokens that the request can reuse without the disk.
        """
        while (path := self._best_file(repr(state.settings), prompt.prefix_key, better_than)) is not None:
            try:
                snapshot = read_snapshot(path, FORMAT)
            except MlxSpecError:
                logger.warning(f"{path} is damaged or gone, so it is not used.")
                self._remove_from_index(path)
                self._folder.delete(path)
                continue
            self._prefixes.move_to_end(path)
            self._folder.mark_used(path)
            state.restore_snapshot(snapshot)
            state.rewind(state.resume_points.reusable(prompt.prefix_key))
            return True
        return False

    def _best_file(self, settings: str, tokens: list[int], better_than: int) -> Path | None:
        index = self._by_resume_point[settings]
        gains = {}
        for path in {*index.nearest(tokens, NEIGHBORS), *index.prefixes_of(tokens[:-1], count=1)}:
            stored = self._prefixes[path]
            gain = stored.resume_points.reusable(tokens) - better_than
            if gain * BYTES_PER_SAVED_TOKEN >= stored.nbytes:
                gains[path] = gain
        return max(gains, key=lambda path: (gains[path], -self._prefixes[path].nbytes), default=None)

    def save(self, state: SequenceState, stable_length: int) -> None:
        """Write a state, unless its prefill would be quicker than its reading. It replaces its conversation's file."""
        try:
            self._save(state, stable_length)
        except (MlxSpecError, RuntimeError) as error:  # MLX raises a RuntimeError for a full disk, or for no memory.
            logger.warning(f"A conversation could not be stored in {self._folder.path}: {first_line(error)}.")

    def _save(self, state: SequenceState, stable_length: int) -> None:
        tokens = state.prefix_key
        snapshot = state.snapshot()
        nbytes = sum(getattr(leaf, "nbytes", 0) for _, leaf in tree_flatten(snapshot))
        if nbytes > len(tokens) * BYTES_PER_SAVED_TOKEN:
            return
        if nbytes > self._folder.max_bytes:
            logger.info(
                f"A conversation of {len(tokens):,} tokens ({nbytes / 1e6:,.0f} MB) is over --disk-cache-bytes, "
                "so it is not stored."
            )
            return
        settings = repr(state.settings)
        replaced = list(self._by_stable_prefix[settings].prefixes_of(tokens))
        path = self._folder.path / f"prefix-{uuid.uuid4().hex}.safetensors"
        header = {
            "identity": self._identity,
            "settings": settings,
            "stable_length": stable_length,
            **state.resume_points._asdict(),
        }
        write_snapshot(path, FORMAT, snapshot, header)
        self._add_to_index(path, nbytes)
        self._folder.add(path, replaced)  # Nothing is deleted before the new file is there.
        for old_path in replaced:
            self._remove_from_index(old_path)
        # Any store may have deleted files to make room, and those are the least recently used.
        while self._prefixes and not os.path.exists(oldest := next(iter(self._prefixes))):
            self._remove_from_index(oldest)

    def _add_to_index(self, path: Path, nbytes: int) -> None:
        """Read a file's header. One that cannot be used is left alone, since another version may be able to."""
        with suppress(MlxSpecError, KeyError, TypeError, ValueError):
            header = read_header(path, FORMAT)
            if header["identity"] == self._identity:
                checkpoints = header["checkpoints"]
                lengths = None if checkpoints is None else [int(length) for length in checkpoints]
                points = ResumePoints(list(map(int, header["tokens"])), lengths, int(header["earliest"]))
                stored = _StoredPrefix(str(header["settings"]), points, int(header["stable_length"]), nbytes)
                self._prefixes[path] = stored
                for index, tokens in self._places(stored):
                    index.add(tokens, nbytes, path)

    def _remove_from_index(self, path: Path) -> None:
        stored = self._prefixes.pop(path)
        for index, tokens in self._places(stored):
            index.remove(tokens, stored.nbytes, path)

    def _places(self, stored: _StoredPrefix) -> Iterator[tuple[TokenIndex, list[int]]]:
        """Yield each list of tokens under which a file is found, with the index that has it."""
        tokens, checkpoints, earliest = stored.resume_points
        yield self._by_stable_prefix[stored.settings], tokens[: stored.stable_length]
        yield self._by_resume_point[stored.settings], tokens
        for length in checkpoints or ():
            if length >= earliest:
                yield self._by_resume_point[stored.settings], tokens[:length]
