"""A training run's folder: what was asked for, and how it is to be done."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mlx_spec.chat.prompt_files import ChatPrompt
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import read_json, write_record

FORMAT_VERSION = 2
WORK = "training"
RUN_FILE = f"{WORK}/run.json"


@dataclass(frozen=True)
class TrainingJob:
    """All that the replies and the shapes depend on, named as the flags are. A folder is resumed only with the same."""

    model: str
    drafter: str | None = None  # a digest of its files, and the Weaver's
    weaver_only: bool = False
    prompts: str = ""  # a digest
    max_tokens: int = 256
    block_size: int | None = None
    seed: int = 0


def prompts_digest(prompts: Sequence[ChatPrompt]) -> str:
    return hashlib.sha256(json.dumps([prompt.messages for prompt in prompts]).encode()).hexdigest()[:16]


class TrainingRun:
    def __init__(self, out: Path, job: TrainingJob) -> None:
        self.out, self.job, self.work = out, job, out / WORK
        self._path = out / RUN_FILE
        self._notes: dict[str, Any] = {}

    def check(self) -> None:
        """Refuse an `out` that holds anything but this job."""
        if not self._path.exists():
            if self.out.exists() and (not self.out.is_dir() or any(map(_is_foreign, self.out.rglob("*")))):
                raise MlxSpecError(
                    f"{self.out} is not empty, and is not a training run. Choose a new folder for --out."
                )
            return
        saved = read_json(self._path)
        if saved.get("format_version") != FORMAT_VERSION:
            raise MlxSpecError(f"{self.out} was started by another version of mlx-spec. Choose another --out.")
        if changed := [name for name, value in asdict(self.job).items() if saved.get(name) != value]:
            names = ", ".join(f"--{name.replace('_', '-')}" for name in changed)
            raise MlxSpecError(
                f"{self.out} holds a run with other {names}. Repeat its command, or choose another --out."
            )
        self._notes = saved.get("notes", {})

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.check()
        if not self._path.exists():
            self.note()
        try:
            with FileLock(self.work / "lock", timeout=0):
                yield
        except Timeout:
            raise MlxSpecError(f"Another run is writing to {self.out}. Wait for it, or choose another --out.") from None

    def noted(self, name: str) -> Any:
        return self._notes.get(name)

    def note(self, **notes: Any) -> None:
        """Keep what was measured or decided, for a run that resumes."""
        self._notes |= notes
        write_record(self._path, FORMAT_VERSION, {**asdict(self.job), "notes": self._notes})


def _is_foreign(path: Path) -> bool:
    return path.name not in (WORK, ".partial-run.json", ".DS_Store")
