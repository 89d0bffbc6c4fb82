"""Finds the retired pair (a DFlash and Weaver that an earlier release bundled) that a training run started from.

Retired pairs stay in the package for two reasons. A run can be resumed only from the pair that it started from, and a
Weaver suits only the DFlash that it was trained on.
"""

from importlib.resources import files
from pathlib import Path

from mlx_spec.files import read_record, weights_digest

# Every run that started from a retired pair has this file, in one of these formats.
RUN_FILE = "training/run.json"
FORMAT_VERSIONS = (2, 3)

RETIRED_PAIRS = sorted(Path(str(files("mlx_spec.models"))).glob("*-retired"))


def retired_pair_of(run_folder: Path) -> str | None:
    """Return the path of the retired pair that the run in this folder started from, if there is one."""
    records = (read_record(run_folder / RUN_FILE, version) for version in FORMAT_VERSIONS)
    start_digest = next(filter(None, records), {}).get("drafter")
    if start_digest is None:
        return None
    for pair in RETIRED_PAIRS:
        with_weaver = weights_digest([pair, pair])  # The folder is both the drafter's path and the Weaver's.
        without_weaver = weights_digest([pair])
        if start_digest in (with_weaver, without_weaver):
            return str(pair)
    return None
