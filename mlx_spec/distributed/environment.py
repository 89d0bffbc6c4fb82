"""Tells from the environment whether a launcher has started this process as one of several ranks."""

import os
from pathlib import Path

# MPI and NCCL give the number of ranks. MLX's own backends, ring and JACCL, give a file that describes the hosts.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MLX_WORLD_SIZE")
RANK_VARIABLES = ("MLX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
FILE_VARIABLES = ("MLX_HOSTFILE", "MLX_IBV_DEVICES")


def is_launched() -> bool:
    """Return whether there are other ranks. Variables that name a file which is gone are left over from another run."""
    if any(os.environ.get(name, "1") != "1" for name in SIZE_VARIABLES):
        return True
    files = [os.environ.get(name, "") for name in FILE_VARIABLES]
    return "MLX_RANK" in os.environ and any(os.path.isfile(file) and Path(file).read_bytes().strip() for file in files)


def is_leader() -> bool:
    """Return whether this process is alone, or is the rank that talks with the user."""
    return not is_launched() or all(os.environ.get(name, "0") == "0" for name in RANK_VARIABLES)
