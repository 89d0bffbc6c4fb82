"""Finds the retired pair (a DFlash and Weaver that an earlier release bundled) that a training run started from.

Retired pairs stay in the package for two reasons. A run can be resumed only from the pair that it started from, and a
Weaver suits only the DFlash that it was trained on.
"""

from importlib.resources import files
from pathlib import Path

from mlx_spec.checkpoints.earlier_digests import tail_digest
from mlx_spec.checkpoints.identity import pair_identity
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import read_json
from mlx_spec.zoo.run_folders import RUN_FILE, find_work_folder

RETIRED_PAIRS = sorted(Path(str(files("mlx_spec.models"))).glob("*-retired"))


def retired_pair_of(run_folder: Path) -> str | None:
    """Return the path of the retired pair that the run in this folder started from, if there is one."""
    try:
        record = read_json(find_work_folder(run_folder) / RUN_FILE)
    except MlxSpecError:
        return None
    start_digest = record.get("drafter")
    if start_digest is None:
        return None
    for pair in RETIRED_PAIRS:
        for weaver in (pair, None):  # With a Weaver, the folder is both the drafter's path and the Weaver's.
            if start_digest in (pair_identity(pair, weaver), tail_digest([pair, weaver])):
                return str(pair)
    return None
