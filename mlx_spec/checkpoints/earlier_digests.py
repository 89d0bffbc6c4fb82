"""The digests of weights that earlier releases have stored. They are computed only to recognize what those wrote."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

TAIL_BYTES = 64 * 1024


def tail_digest(places: Sequence[Path | None]) -> str | None:
    """Return the digest in a saved chat, and in a training run of format 2 or 3. It is None without weight files."""
    tails = []
    for place in filter(None, places):
        paths = sorted([*place.glob("*.*"), *place.glob("weaver/*")]) if place.is_dir() else [place]
        tails += [_read_tail(path) for path in paths if path.suffix in (".safetensors", ".pth")]
    return hashlib.sha256(b"".join(tails)).hexdigest()[:16] if tails else None


def _read_tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TAIL_BYTES))
        return file.read()


def file_times(folder: Path) -> str:
    """Return the text after which the quantized copy of this folder was named."""
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return json.dumps([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files])
