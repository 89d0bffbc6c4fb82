"""Checks that all ranks hold the same model. A hub id can mean another revision on each machine."""

import hashlib
import json
import os
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_spec.checkpoints.target import read_target_config
from mlx_spec.distributed.ranks import sum_over_ranks
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import check_safetensors
from mlx_spec.kernels.stream import engine_stream

# Hashing all the weights of a model that needs several machines would take minutes. Training and quantizing change a
# tensor throughout, so a sample from the start, the middle and the end of each one shows a difference as well.
SAMPLE_BYTES = 4096
HEADER_LENGTH_BYTES = 8  # A safetensors file starts with the length of its header.
IRRELEVANT_SETTINGS = ("_name_or_path", "transformers_version")


def check_same_model(group: mx.distributed.Group, folder: Path, precise: bool) -> None:
    """Raise the same error on every rank if any of them differs from rank 0. Every rank has to call this."""
    config = {key: value for key, value in read_target_config(folder).items() if key not in IRRELEVANT_SETTINGS}
    descriptions = {
        "another version of mlx-spec or mlx-lm": repr([version("mlx-spec"), version("mlx-lm")]).encode(),
        "another config.json": json.dumps(config, sort_keys=True).encode(),
        "other weights": _sample_of_weights(folder),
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


def _sample_of_weights(folder: Path) -> bytes:
    """Return a digest of each tensor. It does not depend on how the tensors are divided among the files."""
    digests = []
    for path in folder.glob("model*.safetensors"):
        check_safetensors(path)
        with path.open("rb") as file:
            header_length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
            tensors = json.loads(file.read(header_length))
            tensors.pop("__metadata__", None)
            for name, tensor in tensors.items():
                start, end = (HEADER_LENGTH_BYTES + header_length + offset for offset in tensor["data_offsets"])
                size = min(SAMPLE_BYTES, end - start)
                digest = hashlib.sha256(repr((name, tensor["dtype"], tensor["shape"])).encode())
                for position in (start, (start + end - size) // 2, end - size):
                    digest.update(os.pread(file.fileno(), size, position))
                digests.append(digest.digest())
    return b"".join(sorted(digests))
