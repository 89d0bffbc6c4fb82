"""Real rounds of Qwen3.5-9B with random weights. It says nothing of acceptance. Run: python -m bench.cpu_9b FOLDER"""

import multiprocessing
import resource
import sys
import time
from pathlib import Path

from bench import random_9b
from bench.verify_cost import measure, report
from mlx_spec import load, stream_generate


def main(folder: Path) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as other_process:  # so that its memory is not counted
        target, bundle = other_process.apply(random_9b.write, [folder])
    started = time.perf_counter()
    model, tokenizer = load(target, drafter=bundle, lookup=False, backend="cpu")
    print(f"Loaded in {time.perf_counter() - started:.0f} s")
    plain, drafted = (list(stream_generate(model, tokenizer, list(range(20)), 12, tree_size=size)) for size in (1, 8))
    print(f"Drafted text equals plain text: {[r.token for r in plain] == [r.token for r in drafted]}")
    report(measure(model, [1, 4, 8], context_tokens=200, repeats=9))
    weights = sum(file.stat().st_size for file in folder.rglob("*.safetensors")) / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"Peak resident memory {peak:.2f} GB, which is {peak - weights:.2f} GB above the weights' {weights:.2f} GB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
