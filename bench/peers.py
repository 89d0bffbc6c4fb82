"""Our DFlash in the `dflash` and `mlx-dspark` packages: the same proposals, and tokens per pass at eight rows.

Run: pip install mlx-dspark && pip install --no-deps dflash; python -m bench.peers FOLDER PROMPTS [COUNT]
MLX's 4-bit matmul makes a row a second on a CPU, so all engines get the same 4-bit weights as float32, in FOLDER.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from mlx_spec import draft, load, stream_generate  # before MLX, for its BLAS

# isort: split
import mlx.core as mx
import mlx_lm
from dflash import model_mlx as dflash
from mlx.utils import tree_flatten
from mlx_dspark.generate import dflash_generate
from mlx_dspark.load import load_dflash, load_target
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import dequantize_model

from mlx_spec.chat.prompt_files import read_prompts
from mlx_spec.checkpoints.drafters import TargetShape
from mlx_spec.checkpoints.target import read_target
from mlx_spec.generation.chat_template import prompt_tokens
from mlx_spec.training.export import export_pair
from mlx_spec.training.run import TrainingJob
from mlx_spec.training.starting_point import first_pair

ROWS, TOKENS = 8, 96


def write_files(folder: Path) -> None:
    """The target, and the bundled pair as `mlx-spec train` writes one without --drafter-bits."""
    model, tokenizer = load("smollm2-360m")
    export_pair(folder / "pair", first_pair(model, tokenizer, TargetShape.of(model.target), TrainingJob(""), 0), None)
    stock, config = read_target(model.folder)
    stock.set_dtype(mx.float32)
    shutil.copytree(model.folder, folder / "target", ignore=shutil.ignore_patterns("model*"))
    weights = dict(tree_flatten(dequantize_model(stock).parameters()))
    mx.save_safetensors(str(folder / "target/model.safetensors"), weights)
    config = {key: value for key, value in config.items() if not key.startswith("quantization")}
    (folder / "target/config.json").write_text(json.dumps(config))


def their_proposals(stock: object, drafter: object, tokens: list[int]) -> list[int]:
    dflash._patch_model(stock, drafter.config.target_layer_ids)
    stock(mx.array([tokens[:-1]]))
    block, hidden = [tokens[-1]] + [drafter.config.mask_token_id] * (ROWS - 1), mx.concatenate(stock._hidden_states, -1)
    return drafter(mx.array([block]), hidden, make_prompt_cache(drafter), logits_start=1)[0].argmax(-1).tolist()


def main(folder: Path, file: Path, count: int) -> None:
    if not folder.exists():
        write_files(folder)
    target, pair = str(folder / "target"), str(folder / "pair")
    ours, tokenizer = load(target, drafter=pair, lookup=False, precise=True)
    chains = replace(ours, trained_drafter=replace(ours.trained_drafter, weaver=None), chains_only=True)
    dflash.snapshot_download = lambda path, **_: path  # it takes only hub ids
    stock, drafter = mlx_lm.load(target)[0], dflash.load_draft(pair)
    drafter.bind(stock)
    spark, spark_drafter = load_target(target, require_tap=True)[0], load_dflash(pair, quantize=False)[0]
    totals = {name: [0, 0] for name in ("dflash", "mlx-dspark", "ours, chain", "ours, Weaver")}
    for prompt in read_prompts(file)[:count]:
        tokens = prompt_tokens(tokenizer, prompt.messages)
        assert draft(chains, tokens, ROWS).tokens[1:] == their_proposals(stock, drafter, tokens), "other proposals"
        rounds = [len(r.tokens) for r in dflash.stream_generate(stock, drafter, tokenizer, tokens, ROWS, TOKENS)][1:]
        result = dflash_generate(
            spark, tokenizer, spark_drafter, prompt_ids=tokens, max_new_tokens=TOKENS, max_draft_tokens=ROWS - 1
        )
        counts = [(sum(rounds), sum(map(bool, rounds))), (sum(result.accept_lengths), len(result.accept_lengths))]
        for model in (chains, ours):
            *_, last = stream_generate(model, tokenizer, tokens, TOKENS, tree_size=ROWS)
            counts.append((last.generation_tokens - 1, last.stats.passes))
        for total, (made, passes) in zip(totals.values(), counts, strict=True):
            total[:] = total[0] + made, total[1] + passes
    print(f"dflash proposes the same tokens as we do after each of {count} prompts.")
    for name, (made, passes) in totals.items():
        print(f"{name:<14} {made / passes:.2f} tokens per pass ({made} tokens)")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 4)
