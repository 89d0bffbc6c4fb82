"""A training run's folder, and the file `run.json` in it, which says what was asked for and what was decided."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import PARTIAL_PREFIX, check_writable, read_json, remove, write_record

FORMAT_VERSION = 3
OLDER_FORMAT_VERSION = 2  # `migration.py` converts such a run.
WORK_FOLDER = "training"
CORPUS_FOLDER = "corpus"  # in `WORK_FOLDER`
LOCK_FILE = "lock"  # in `WORK_FOLDER`
RUN_FILE = f"{WORK_FOLDER}/run.json"
# A folder without a `run.json` counts as empty if it holds only these and partial files. A killed run may leave them.
IGNORED_NAMES = (WORK_FOLDER, LOCK_FILE, ".DS_Store")


@dataclass(frozen=True)
class TrainingJob:
    """All that a run's replies and shapes depend on. A run can be resumed only with the same job.

    The fields are named after the flags of `mlx-spec train`, and their names are keys of `run.json`.
    """

    model: str
    drafter: str | None = None  # a digest of the weights of the drafter and the Weaver that the run starts from
    weaver_only: bool = False
    prompts: str = ""  # what `prompts_digest` returned
    max_tokens: int = 256
    block_size: int | None = None
    seed: int = 0


class RunNote(Enum):
    """The keys under `notes` in `run.json`. They are saved when a run is planned, and a resumed run reuses them."""

    # The `Budget.nominal_replies` that sized the held-out set. The set thus stays the same if the budget changes.
    NOMINAL_REPLIES = "held_for"
    SPEEDS = "speeds"  # the fields of `Speeds`
    PACE = "pace"  # the fields of `Pace`
    SIZE = "size"  # the key in `PAIR_SIZES` that was chosen, on which the shapes in a new pair's checkpoint depend
    LAYERS = "layers"  # what format 2 had in place of the size
    WINDOW = "window"  # the number of replies in the `ReplyWindow`


def prompts_digest(prompts: Sequence[ChatPrompt]) -> str:
    """Return a fingerprint of the prompts' messages and their order."""
    text = json.dumps([prompt.messages for prompt in prompts])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class TrainingRun:
    """The folder of one run.

    Attributes:
        out: The folder that gets the trained pair.
        job: What the user asked for.
        work: The subfolder for `run.json`, the replies and the checkpoint.
        checkpoint_path: The file with the parameters and the optimizer's state.
        scales_path: The file with the scales of the auxiliary hidden states.
    """

    def __init__(self, out: Path, job: TrainingJob) -> None:
        self.out = out
        self.job = job
        self.work = out / WORK_FOLDER
        self.checkpoint_path = self.work / "checkpoint.safetensors"
        self.scales_path = self.work / "scales.safetensors"
        self._path = out / RUN_FILE
        self._format_version = FORMAT_VERSION
        self._notes: dict[str, Any] = {}

    def check(self) -> None:
        """Raise an error unless the folder is missing, empty, or a run of the same job. Read that run's notes."""
        if not self._path.exists():
            if (self.work / CORPUS_FOLDER).is_dir():
                raise self._cannot_resume_error()
            if not _is_missing_or_empty(self.out):
                raise MlxSpecError(
                    f"{self.out} is not empty, and is not a training run. Choose a new folder for --out."
                )
            return
        try:
            saved = read_json(self._path)
        except MlxSpecError as error:
            if isinstance(error.__cause__, OSError):
                raise
            raise self._cannot_resume_error() from error
        if saved.get("format_version") not in (OLDER_FORMAT_VERSION, FORMAT_VERSION):
            raise MlxSpecError(f"{self.out} was started by another version of mlx-spec. Choose another --out.")
        changed = [name for name, value in asdict(self.job).items() if saved.get(name) != value]
        if changed:
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in changed)
            raise MlxSpecError(
                f"{self.out} holds a run with other {flags}. Repeat its command, or choose another --out."
            )
        self._format_version = saved["format_version"]
        self._notes = saved.get("notes", {})

    def _cannot_resume_error(self) -> MlxSpecError:
        return MlxSpecError(
            f"{self._path} is damaged or missing, so the run cannot be resumed. "
            f"Choose a new folder for --out, and add --corpus {self.out} to reuse the replies."
        )

    @property
    def is_format_2(self) -> bool:
        return self._format_version == OLDER_FORMAT_VERSION

    def mark_as_upgraded(self) -> None:
        """Record that the folder now has the present format."""
        self._format_version = FORMAT_VERSION
        self._write()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the run if it is new, and keep other runs out of its folder within the block."""
        self.check()
        check_writable(self.work)
        try:
            with FileLock(self.work / LOCK_FILE, timeout=0):
                self.check()  # Another run may have come and gone since the first check.
                for leftover in list(self.out.rglob(f"{PARTIAL_PREFIX}*")):
                    remove(leftover)
                if not self._path.exists():
                    self._write()
                yield
        except Timeout:
            raise MlxSpecError(f"Another run is writing to {self.out}. Wait for it, or choose another --out.") from None

    def get_note(self, note: RunNote) -> Any:
        """Return the JSON value that was saved under `note`, in this process or an earlier one, or None."""
        return self._notes.get(note.value)

    def save_note(self, note: RunNote, value: object) -> None:
        """Save something that was measured or decided, so that a resumed run uses the same value."""
        self._notes[note.value] = value
        self._write()

    def _write(self) -> None:
        write_record(self._path, self._format_version, {**asdict(self.job), "notes": self._notes})


def _is_missing_or_empty(folder: Path) -> bool:
    if not folder.exists():
        return True
    names = (path.name for path in folder.rglob("*"))
    return folder.is_dir() and all(name in IGNORED_NAMES or name.startswith(PARTIAL_PREFIX) for name in names)
