"""Times smolvlm-500m on pictures, each of which is one tile. docs/benchmarks.md has the method and the figures.

    python -m bench.images PICTURE... [--transformers PYTHON] [--mlx-vlm PYTHON]

The first picture only warms up. Each flag names the Python of an environment that has that package.
"""

import argparse
import resource
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

from mlx_lm.tokenizer_utils import TokenizerWrapper
from PIL import Image

from mlx_spec import Chat, GenerationResponse, MlxSpecError, Model, load, stream_generate
from mlx_spec.benchmark.arms import DRAFTED, PLAIN
from mlx_spec.zoo.cards import all_cards

NAME = "smolvlm-500m"
PEER_SCRIPT = Path(__file__).with_name("images_peer.py")
QUESTION = "What is this?"
ONE_TILE = {"max_image_tokens": 64}


def message(picture: Path, text: str) -> dict[str, object]:
    return {"role": "user", "content": [{"type": "image", "path": picture}, {"type": "text", "text": text}]}


def first_token_seconds(chat: Chat, content: dict[str, object] | str) -> float:
    """Time a turn up to its first token, from before its picture is read."""
    started = perf_counter()
    responses = chat.stream(content, max_tokens=8, **ONE_TILE)
    next(responses)
    seconds = perf_counter() - started
    list(responses)
    return seconds


def first_tokens(model: Model, tokenizer: TokenizerWrapper, picture: Path) -> dict[str, float]:
    chat = Chat(model, tokenizer)
    seconds = {"first question": first_token_seconds(chat, message(picture, QUESTION))}
    seconds["second question"] = first_token_seconds(chat, "Which colors does it have?")
    return seconds


def describe(
    model: Model, tokenizer: TokenizerWrapper, picture: Path, tree_size: int | str
) -> list[GenerationResponse]:
    prompt = [message(picture, "Describe this image in detail.")]
    return list(stream_generate(model, tokenizer, prompt, 160, tree_size=tree_size, **ONE_TILE))


def time_descriptions(model: Model, tokenizer: TokenizerWrapper, pictures: list[Path]) -> Iterator[str]:
    """Yield a line for each picture, and then one for all. Plain decoding teaches the n-gram cache nothing."""
    seconds = {PLAIN: 0.0, DRAFTED: 0.0}
    for index, picture in enumerate(pictures):
        arms = [(PLAIN, 1), (DRAFTED, "auto")][:: 1 if index % 2 else -1]
        replies = {arm: describe(model, tokenizer, picture, tree_size) for arm, tree_size in arms}
        if index:
            plain, drafted = (replies[arm][-1] for arm in (PLAIN, DRAFTED))
            for arm, reply in replies.items():
                seconds[arm] += len(reply) / reply[-1].generation_tps
            is_same = [each.token for each in replies[PLAIN]] == [each.token for each in replies[DRAFTED]]
            yield (
                f"{picture.name}: {plain.generation_tokens} tokens, {plain.generation_tps:.0f} -> "
                f"{drafted.generation_tps:.0f} tok/s, {drafted.stats.tokens_per_pass:.2f} a pass, same text: {is_same}"
            )
    yield f"Drafted against plain: {seconds[PLAIN] / seconds[DRAFTED]:.2f}x"


def time_refusals(model: Model, tokenizer: TokenizerWrapper) -> Iterator[str]:
    """Yield the cost of refusing a picture of 144 million pixels. Making it is cheap, since it has no colors."""
    with tempfile.TemporaryDirectory() as folder:
        picture = Path(folder, "large.png")
        Image.new("1", (12_000, 12_000)).save(picture)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        started = perf_counter()
        try:
            describe(model, tokenizer, picture, tree_size=1)
        except MlxSpecError:
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
            yield f"Refused in {perf_counter() - started:.3f} s and {grown / 1000:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("--transformers")
    parser.add_argument("--mlx-vlm")
    options = parser.parse_args()
    source = all_cards()[NAME].target
    model, tokenizer = load(NAME)
    rows = []
    with ExitStack() as stack:
        peers = {}
        for name, python in (("transformers", options.transformers), ("mlx-vlm", options.mlx_vlm)):
            if python is not None:
                command = [python, "-P", PEER_SCRIPT, name, source.location, source.revision, QUESTION]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                peers[name] = stack.enter_context(subprocess.Popen(command, **pipes, text=True))
                peers[name].stdout.readline()  # It has loaded.
        for picture in options.pictures:
            rows.append(first_tokens(model, tokenizer, picture))
            for name, peer in peers.items():
                print(picture, file=peer.stdin, flush=True)
                seconds, length = peer.stdout.readline().split()
                rows[-1][f"{name}, with {length} prompt tokens"] = float(seconds)
    print(f"Our very first token, with the reading of the tower: {rows[0]['first question']:.2f} s")
    for name in rows[0]:
        print(f"First token, {name}: {statistics.median(row[name] for row in rows[1:]):.3f} s")
    model, tokenizer = load(NAME)  # Its n-gram cache has seen no reply about these pictures.
    print(*time_descriptions(model, tokenizer, options.pictures), *time_refusals(model, tokenizer), sep="\n")


if __name__ == "__main__":
    main()
