"""Checks that all ranks hold the same model. A hub id can mean another revision on each machine."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_spec.checkpoints.identity import config_identity, weights_identity
from mlx_spec.distributed.ranks import sum_over_ranks
from mlx_spec.errors import MlxSpecError
from mlx_spec.kernels.stream import engine_stream


def check_same_model(group: mx.distributed.Group, folder: Path, precise: bool) -> None:
    """Raise the same error on every rank if any of them differs from rank 0. Every rank has to call this."""
    descriptions = {
        "another version of mlx-spec or mlx-lm": repr([version("mlx-spec"), version("mlx-lm")]).encode(),
        "another config.json": config_identity(folder).encode(),
        "other weights": weights_identity(folder).encode(),
        "another setting of --precise": bytes([precise]),
    }
    digests = np.zeros((group.size(), len(descriptions), 8), np.int32)  # Each rank fills in its own row.
    digests[group.rank()] = [np.frombuffer(hashlib.sha256(data).digest(), np.int32) for data in descriptions.values()]
    with engine_stream():
        digests = sum_over_ranks(digests, group)
    for rank, row in enumerate(digests):
        for difference, theirs, leaders in zip(descriptions, row, digests[0], strict=True):
            if (theirs != leaders).any():
                raise MlxSpecError(
                    f"Rank {rank} has {difference} than rank 0. Give all machines the same software, flags and files. "
                    "For a hub id, --revision COMMIT gives the same files."
                )
