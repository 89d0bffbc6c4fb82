"""Tries a card's pairing on first use. A mismatched drafter raises no error: it is only slow."""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlx_spec.chat.template import prompt_tokens, user_turn
from mlx_spec.errors import MlxSpecError
from mlx_spec.files import cache_folder, read_record, write_record
from mlx_spec.generating import stream_generate
from mlx_spec.model import Model

FORMAT_VERSION = 1
PROMPT = "Write a Python function that counts how often each word occurs in a text file, with a docstring."
TREE_SIZE, PASSES = 8, 20


def verdict_path(identity: str) -> Path:
    """`identity` changes whenever the weights of the target, the drafter or the Weaver do."""
    digest = hashlib.sha256(f"{version('mlx-spec')} {identity}".encode()).hexdigest()[:16]
    return cache_folder() / "verdicts" / f"{digest}.json"


def remembered(path: Path) -> float | None:
    result = read_record(path, FORMAT_VERSION).get("tokens_per_pass")
    return result if isinstance(result, float) else None


def probe(model: Model, tokenizer: Any, path: Path) -> float:
    """Tokens per pass on a short piece of code, which every good drafter predicts well."""
    prompt = prompt_tokens(tokenizer, user_turn(PROMPT), enable_thinking=False)
    for response in stream_generate(model, tokenizer, prompt, max_tokens=-1, tree_size=TREE_SIZE):
        if response.stats.passes >= PASSES and not response.from_draft:
            break
    result = response.stats.tokens_per_pass
    with suppress(MlxSpecError):  # a read-only cache costs a probe at each start, and no more
        pair = {"model": model.name, "drafter": model.drafter, "weaver": model.weaver}
        write_record(path, FORMAT_VERSION, {**pair, "tokens_per_pass": result})
    return result
