"""The tokens that a drafter of ours proposes, commonest first. The file lies beside its Weaver."""

from pathlib import Path

from mlx_spec.checkpoints.tensors import FORMAT_VERSION, check_format_version
from mlx_spec.files import damaged, read_json, write_record

VOCABULARY_FILE = "draft_vocabulary.json"


def read_vocabulary(places: list[Path | None], vocab_size: int) -> list[int]:
    """From the first of these folders that has one. Empty if none has."""
    path = next((place / VOCABULARY_FILE for place in places if place and (place / VOCABULARY_FILE).is_file()), None)
    if path is None:
        return []
    content = read_json(path)
    check_format_version(content.get("format_version"), path)
    words = str(content.get("tokens")).split()
    if not all(word.isdecimal() and len(word) < 10 and int(word) < vocab_size for word in words):
        raise damaged(path, f"its tokens are not all ids below {vocab_size}")
    return list(dict.fromkeys(map(int, words)))


def write_vocabulary(folder: Path, tokens: list[int]) -> None:
    write_record(folder / VOCABULARY_FILE, FORMAT_VERSION, {"tokens": " ".join(map(str, tokens))})
