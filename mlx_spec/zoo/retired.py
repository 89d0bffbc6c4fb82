"""Keeps what was trained from a bundled pair usable after that pair has been replaced.

A run can only be resumed from the pair that it started from. A Weaver only suits the DFlash that it was trained on.
"""

from importlib.resources import files
from pathlib import Path

from mlx_spec.files import read_record, weights_digest

# Every run that started from a retired pair has this file, in this format.
RUN_FILE = "training/run.json"
FORMAT_VERSION = 2

RETIRED_PAIRS = sorted(Path(str(files("mlx_spec.models"))).glob("*-retired"))


def retired_pair_of(run_folder: Path) -> str | None:
    """Return the path of the retired pair that the run in this folder started from, if there is one."""
    start = read_record(run_folder / RUN_FILE, FORMAT_VERSION).get("drafter")
    if start is None:
        return None
    for pair in RETIRED_PAIRS:
        if start in (weights_digest([pair, pair]), weights_digest([pair])):  # with the pair's Weaver, or without
            return str(pair)
    return None
