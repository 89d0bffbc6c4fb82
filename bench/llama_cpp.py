"""llama.cpp beside our plain and drafted decoding, in turns. It needs `pip install cmake gguf` and a C++ compiler.

Run: python -m bench.llama_cpp FOLDER CODE_PROMPTS [TURNS]. FOLDER keeps the build, which takes ten CPU-minutes.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import harmonic_mean

from bench.llama_cpp_build import build_gguf, build_llama_bench
from mlx_spec import load, stream_generate
from mlx_spec.benchmark.runners import OurArm
from mlx_spec.chat.prompt_files import read_prompts
from mlx_spec.generation.chat_template import prompt_tokens
from mlx_spec.generation.repetition import is_looping
from mlx_spec.zoo.cards import all_cards
from mlx_spec.zoo.hub import MODEL_FILES, fetch

NAME, PREFILL, DEPTH = "smollm2-360m", 256, 120  # the depth is about that of the middle of a reply


def theirs(program: str, gguf: Path, threads: int, *test: object) -> float:
    command = [program, "-m", gguf, "-o", "json", "-ngl", 0, "-t", threads, "-r", 1, *test]
    return json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)[0]["avg_ts"]


def main(folder: Path, prompts: Path, turns: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    program, gguf = build_llama_bench(folder), folder / f"{NAME}.gguf"
    if not gguf.exists():
        build_gguf(fetch(all_cards()[NAME].target, MODEL_FILES), gguf)
    model, tokenizer = load(NAME)
    speeds, counts = defaultdict(list), range(1, (os.cpu_count() or 1) + 1)
    threads = max(counts, key=lambda count: theirs(program, gguf, count, "-p", 0, "-n", 32))
    for prompt in read_prompts(prompts)[:turns]:
        tokens = prompt_tokens(tokenizer, prompt.messages)
        runs = {
            name: OurArm(name, model, tokenizer, n).run(tokens, 256) for name, n in (("plain", 1), ("drafted", "auto"))
        }
        if is_looping(runs["plain"].tokens):
            continue
        for name, run in runs.items():
            speeds[f"ours, {name}"].append((len(run.tokens) - 1) / run.seconds)
        speeds["llama.cpp, plain"].append(theirs(program, gguf, threads, "-p", 0, "-n", 64, "-d", DEPTH))
        if len(speeds["ours, plain"]) % 2:
            speeds["ours, prefill"].append(next(stream_generate(model, tokenizer, list(range(PREFILL)), 1)).prompt_tps)
            speeds["llama.cpp, prefill"].append(theirs(program, gguf, threads, "-p", PREFILL, "-n", 0))
    print(f"llama.cpp is fastest with {threads} threads")
    for name, values in sorted(speeds.items()):
        print(f"{name:<20} {harmonic_mean(values):7.1f} tok/s over {len(values)} turns")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 8)
