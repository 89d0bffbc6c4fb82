"""Records which repositories and folders mlx-spec has used, so that `mlx-spec models` and a server can list them.

The hub's cache alone cannot tell, because other programs download into it too.
"""

from contextlib import suppress
from pathlib import Path

from mlx_spec.errors import MlxSpecError
from mlx_spec.files import cache_folder, read_record, repr_digest, write_record

FORMAT_VERSION = 1
RECORDS_FOLDER = "used"


def remember_use(origin: str) -> None:
    """Record a hub id, or the absolute path of a model or a drafter. A cache that cannot be written is no error."""
    path = _record_path(origin)
    if not read_record(path, FORMAT_VERSION):
        with suppress(MlxSpecError):
            write_record(path, FORMAT_VERSION, {"origin": origin})


def forget_use(origin: str) -> None:
    _record_path(origin).unlink(missing_ok=True)


def used_origins() -> list[str]:
    """Return all that has been recorded. Some of it may have been deleted since."""
    records = [read_record(path, FORMAT_VERSION) for path in (cache_folder() / RECORDS_FOLDER).glob("[!.]*.json")]
    return sorted(record["origin"] for record in records if isinstance(record.get("origin"), str))


def _record_path(origin: str) -> Path:
    return cache_folder() / RECORDS_FOLDER / f"{repr_digest(origin)}.json"
