"""Where a training run keeps its work. Loading a Weaver reads it too, to find its drafter."""

import os
from pathlib import Path

WORK_SUFFIX = ".training"
OLD_WORK_FOLDER = "training"  # Up to format 3, the work folder was inside the result, under this name.
RUN_FILE = "run.json"
CORPUS_FOLDER = "corpus"


def work_folder_beside(out: Path) -> Path:
    """Return the folder for a run's prompts, replies and checkpoint. It is beside `out`, which may be uploaded."""
    return Path(f"{os.path.realpath(out)}{WORK_SUFFIX}")


def find_work_folder(out: Path) -> Path:
    """Return the work folder of the run in `out`, wherever it is now."""
    is_old = (out / OLD_WORK_FOLDER / RUN_FILE).exists() or (out / OLD_WORK_FOLDER / CORPUS_FOLDER).is_dir()
    return out / OLD_WORK_FOLDER if is_old else work_folder_beside(out)
