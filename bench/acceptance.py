"""Tokens per pass of smollm2-360m's pair, without lookup. The replies are written once, and each arm replays them.

Run: python -m bench.acceptance FOLDER EVERY FILE...; it takes one prompt in EVERY, and FOLDER keeps the replies.
"""

import sys
from dataclasses import replace
from pathlib import Path

from mlx_spec import load
from mlx_spec.chat.prompt_files import read_prompts
from mlx_spec.kernels.sampling import SamplingParams
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.training import dataset
from mlx_spec.training.prompts import Task
from mlx_spec.training.replay import GREEDY, tokens_per_pass

WARM = SamplingParams(temperature=0.7)


def main(folder: Path, every: int, files: list[Path]) -> None:
    model, tokenizer = load("smollm2-360m", lookup=False)
    dataset.KEPT_PROMPT_TOKENS = model.context_length  # the drafter gets the whole prompt, as in a real reply
    pair = model
    alone = replace(model, trained_drafter=replace(model.trained_drafter, weaver=None))
    arms = {
        "Weaver, 8": (pair, 8, GREEDY),
        "Weaver, 16": (pair, 16, GREEDY),
        "Tree, 8": (alone, 8, GREEDY),
        "Chain, 8": (replace(alone, chains_only=True), 8, GREEDY),
        "Weaver, 8, at 0.7": (pair, 8, WARM),
    }
    print("prompts", *arms, sep=" | ")
    for file in files:
        tasks = [Task(f"{file.stem}-{n}", prompt.messages) for n, prompt in enumerate(read_prompts(file))][::every]
        figures = []
        for trained_drafter, size, sampling in arms.values():
            place = folder / str(sampling.temperature)
            with engine_stream():
                writer = dataset.ReplyWriter(
                    model, tokenizer, model.trained_drafter.target_layer_ids, 256, 0, sampling.temperature
                )
                writer.write(tasks, place, lambda: None)
                paths = dataset.reply_paths(place, tasks)
                figures.append(tokens_per_pass(trained_drafter, paths, size, sampling))
        print(file.stem, *(f"{figure:.2f}" for figure in figures), sep=" | ", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), [Path(name) for name in sys.argv[3:]])
