"""Tells from the environment whether a launcher has started this process as one of several ranks."""

import os
from pathlib import Path

# MPI and NCCL give the number of ranks. MLX's own backends, ring and JACCL, give a file that describes the hosts.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MLX_WORLD_SIZE")
RANK_VARIABLES = ("MLX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
FILE_VARIABLES = ("MLX_HOSTFILE", "MLX_IBV_DEVICES")


def is_under_launcher() -> bool:
    """Return whether `mlx.launch` or MPI has started this process. Its stdin then never ends."""
    return has_other_ranks() or bool(_host_files())


def has_other_ranks() -> bool:
    if any(os.environ.get(name, "1") != "1" for name in SIZE_VARIABLES):
        return True
    return any(file.read_bytes().strip() for file in _host_files())  # For a single rank, the file is empty.


def _host_files() -> list[Path]:
    """Return the launcher's files. A variable that names a file which is gone is left over from another run."""
    names = [os.environ.get(name, "") for name in FILE_VARIABLES]
    return [Path(name) for name in names if os.path.isfile(name) and "MLX_RANK" in os.environ]


def is_leader() -> bool:
    """Return whether this process is alone, or is the rank that talks with the user."""
    return not has_other_ranks() or all(os.environ.get(name, "0") == "0" for name in RANK_VARIABLES)
