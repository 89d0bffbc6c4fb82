"""What the library's features cost on SmolLM2, each beside its baseline. Run: python -m bench.features [NAME...]"""

import io
import sys
import time
from dataclasses import replace
from unittest.mock import patch

from mlx_spec import Chat, generate, load, stream_generate  # before MLX, for its BLAS

# isort: split
import mlx.core as mx
import mlx_lm
from rich.console import Console

from mlx_spec.benchmark.prompts import BUILT_IN, with_context
from mlx_spec.checkpoints.target import read_target
from mlx_spec.cli.display import Rendered
from mlx_spec.generation.chat_template import prompt_tokens, user_turn
from mlx_spec.targets.native.from_mlx_lm import NotNative
from mlx_spec.zoo.cards import all_cards
from mlx_spec.zoo.hub import MODEL_FILES, fetch

TEXT = {"type": "string", "maxLength": 80}
PERSON = {"properties": {"name": TEXT, "city": TEXT, "job": TEXT, "age": {"type": "integer"}}, "type": "object"}
PERSON["required"] = list(PERSON["properties"])
PEOPLE = {"type": "array", "items": PERSON, "minItems": 4, "maxItems": 4}


def warm_turn(model, tokenizer) -> str:
    chat = Chat(model, tokenizer)
    *history, question = with_context(BUILT_IN[:1], tokenizer, 2000)[0].messages
    chat.messages, waits = history, []
    for content in (question, "Now write it again, with a docstring."):
        started = time.perf_counter()
        for response in chat.stream(content, max_tokens=32):
            waits += [time.perf_counter() - started] * (response.generation_tokens == 1)
    cold, warm = waits
    return f"first token after {cold:.2f} s from cold, and {warm:.2f} s in the next turn: {cold / warm:.0f}x"


def schema(model, tokenizer) -> str:
    """Without the schema, the target's picks are overwritten with the same text, inside the pass."""
    prompt = prompt_tokens(tokenizer, user_turn("Invent four people, as a JSON list with name, city, job and age."))
    text = [response.token for response in stream_generate(model, tokenizer, prompt, json_schema=PEOPLE)]
    script, seconds = [0] * len(prompt) + text + [0] * 64, [0.0, 0.0]

    def scripted(picker, logits, positions):
        return mx.depends(mx.array([script[position] for position in positions]), [model.target.backend.argmax(logits)])

    for _ in range(3):
        *_, last = stream_generate(model, tokenizer, prompt, json_schema=PEOPLE)
        seconds[0] += 1 / last.generation_tps
        with patch("mlx_spec.engine.sampler.Sampler.sample", scripted):
            *_, last = stream_generate(model, tokenizer, prompt, len(text))
        seconds[1] += 1 / last.generation_tps
    return f"{3 / seconds[0]:.1f} tok/s with it and {3 / seconds[1]:.1f} without, on {len(text)} tokens"


def rendering(model, tokenizer) -> str:
    """A reply with code is shown again and again, to 4,000 tokens."""
    responses = list(Chat(model, tokenizer).stream(BUILT_IN[0].messages))
    display, shares = Rendered(Console(file=io.StringIO(), force_terminal=True, width=100, height=40)), []
    for _ in range(4000 // len(responses) + 1):
        started = time.perf_counter()
        for response in [*responses, replace(responses[0], text="\n```\n" * (_open_fence(responses)) + "\n")]:
            display.show(response)
        shares.append((time.perf_counter() - started) / len(responses) * responses[-1].generation_tps)
    return f"{shares[0]:.1%} of the time at the start, with the lexer's loading, and {shares[-1]:.1%} at the end"


def _open_fence(responses) -> int:
    return "".join(response.text for response in responses).count("```") % 2


def growth(model, tokenizer) -> str:
    """Ten times the usual prompt and reply, at four nodes. No end token is allowed."""
    lines = []
    for prompt_length, count in ((50, 150), (500, 1500)):
        prompt, before = [100 + 7 * i % 3000 for i in range(prompt_length)], mx.get_active_memory()
        with patch.object(tokenizer, "_eos_token_ids", set()):
            for response in stream_generate(model, tokenizer, prompt, count, tree_size=4):
                stats, held = response.stats, (mx.get_active_memory() - before) / (prompt_length + count)
        verify, draft = (1000 * seconds / stats.passes for seconds in (stats.verify_seconds, stats.draft_seconds))
        times = f"{verify:.1f} ms a pass, {draft:.1f} ms a draft"
        lines.append(f"{prompt_length} + {count} tokens: {held / 1000:.0f} kB a position, {times}")
    return "; ".join(lines)


def rejection(model, tokenizer) -> str:
    chains, figures = replace(model, lookup=False, chains_only=True), {}
    for rule in ("exact", "rejection"):
        lasts = [
            Chat(chains, tokenizer).send(
                p.messages, max_tokens=128, temperature=0.7, seed=n, tree_size=4, acceptance=rule
            )
            for n, p in enumerate(BUILT_IN)
        ]
        figures[rule] = sum(r.generation_tokens - 1 for r in lasts) / sum(r.stats.passes for r in lasts)
    return ", ".join(f"{rule} {figure:.2f}" for rule, figure in figures.items()) + " tokens per pass"


def wrapper(*_) -> str:
    """SmolLM2-135M in float32, where stock MLX is fast enough for the wrapper's own cost to show."""
    folder = fetch(all_cards()["smollm2-135m"].target, MODEL_FILES)
    with patch("mlx_spec.targets.build.language_model", side_effect=NotNative):
        model, tokenizer = load(folder, backend="mlx", drafter=None, lookup=False)
    stock, seconds = read_target(folder)[0], [0.0, 0.0]
    stock.set_dtype(mx.float32)
    for turn in range(7):
        for index, (function, arm) in enumerate(((generate, model), (mlx_lm.generate, stock))):
            started = time.perf_counter()
            function(arm, tokenizer, "Once upon a time", max_tokens=24)
            seconds[index] += (time.perf_counter() - started) * bool(turn)
    ours, theirs = (6 * 24 / spent for spent in seconds)
    return f"{ours:.1f} tok/s through a {type(model.target).__name__}, and {theirs:.1f} in mlx-lm"


if __name__ == "__main__":
    loaded = load("smollm2-360m")
    for measure in (warm_turn, schema, rendering, growth, rejection, wrapper):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            print(f"{measure.__name__}: {measure(*loaded)}", flush=True)
