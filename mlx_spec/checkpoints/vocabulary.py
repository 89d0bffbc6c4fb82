"""Reads and writes a draft vocabulary: the token ids that a drafter may propose, the most frequent first.

`mlx-spec train` writes this file in the folder of the drafter and its Weaver. Published drafters do not have one,
and get the first tokens of a large vocabulary instead: see drafters/draft_vocabulary.py.
"""

from pathlib import Path

from mlx_spec.checkpoints.tensors import FORMAT_VERSION, check_format_version
from mlx_spec.files import damaged_file_error, read_json, write_record

VOCABULARY_FILE = "draft_vocabulary.json"
MAX_TOKEN_DIGITS = 9  # No vocabulary is larger, and `int` raises an error for a very long string.


def read_vocabulary(places: list[Path | None], vocab_size: int) -> list[int]:
    """Return the draft vocabulary in the first of these folders that has one, or an empty list if none has.

    Args:
        places: The folders to look in. An entry that is None is skipped.
        vocab_size: The size of the target's vocabulary, which every id must be below.
    """
    for folder in places:
        if folder is not None and (folder / VOCABULARY_FILE).is_file():
            return _read_vocabulary_file(folder / VOCABULARY_FILE, vocab_size)
    return []


def _read_vocabulary_file(path: Path, vocab_size: int) -> list[int]:
    content = read_json(path)
    check_format_version(content.get("format_version"), path)
    tokens = []
    for word in str(content.get("tokens")).split():
        if not word.isdecimal() or len(word) > MAX_TOKEN_DIGITS or int(word) >= vocab_size:
            raise damaged_file_error(path, f"its tokens are not all ids below {vocab_size}")
        tokens.append(int(word))
    return list(dict.fromkeys(tokens))  # This removes duplicates and keeps the order.


def write_vocabulary(folder: Path, tokens: list[int]) -> None:
    write_record(folder / VOCABULARY_FILE, FORMAT_VERSION, {"tokens": " ".join(map(str, tokens))})
