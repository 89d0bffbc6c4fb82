"""Measures the time and the memory of long contexts, each beside its baseline.

    python -m bench.long_context [NAME ...]

The function of each name describes its method. The timings below are from two Zen 2 cores.

budget: A budget keeps the time of a token and the memory of the caches flat.

    After a prompt of   kv_budget=1024   The full cache
    2,000 tokens        15.8 ms, 64 MB   17.0 ms, 117 MB
    4,000 tokens        15.8 ms, 63 MB   21.2 ms, 219 MB
    7,900 tokens        15.8 ms, 64 MB   29.3 ms, 381 MB

kv_bits: With 8, 4 or 2 bits, a pass of 1, 4 or 8 rows takes 1% to 2% longer after 300 tokens, 2% to 9% longer after
4,000, and 3% to 12% longer after 8,000.

disk: After 4,000 tokens, the first token takes 17.2 s without a cache, and 0.15 s from a file. The file has 171 MB, and
takes 0.3 s to write. It is dropped from Linux's page cache, but the virtual machine's host may still have held it. On a
Mac this has not been measured, and a faster prefill would lower the ratio.

many_files: On AMD EPYC cores, a request takes 15 ms of processor time with 50 files in the folder, and 17 ms with
8,050. Opening the folder, which happens once for each model that is loaded, takes 0.01 s and 3.7 s.

bytes_9b: Qwen3.5-9B with its bundle holds 36 KiB for each token beyond 4,096, where the drafter's five sliding layers
stop growing. That is 32 KiB for the target, and 4 KiB for the drafter's one full-attention layer. A buffer has up to a
quarter more room than it uses.
"""

import argparse
import inspect
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from bench import random_9b
from mlx_spec import Model, load
from mlx_spec.engine.cache import CacheSettings, KVQuantization
from mlx_spec.engine.loop import prefill
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.generation.request import Request
from mlx_spec.generation.resolve import resolve
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.kernels.attention import AttentionSpec
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.kv_cache import DROP_INTERVAL
from mlx_spec.kernels.layout import TreeLayout
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prefix.snapshot_file import write_snapshot
from mlx_spec.prefix.store import FORMAT, PrefixStore, state_identity
from mlx_spec.prompting.prompt import prepare

BUDGET = 1024
PROMPT_LENGTHS = (2000, 4000, 7900)  # The last leaves just enough of SmolLM2's context for the reply.
TURNS = 2  # In each, every request decodes for one interval between two evictions.
QUANTIZED_LENGTHS = (300, 4000, 8000)
STORED_TOKENS = 4000
STEP_REPEATS = 15
PREFILL_STEP = 512


def text_tokens(tokenizer: TokenizerWrapper, count: int) -> list[int]:
    lines = inspect.getsource(argparse).splitlines(keepends=True)
    return [token for line in lines for token in tokenizer.encode(line)][:count]


def budget(model: Model, tokenizer: TokenizerWrapper) -> None:
    """Time plain decoding, the evictions included, and count the bytes of the target's and the drafter's caches."""
    no_end = dict.fromkeys(tokenizer.eos_token_ids, -float("inf"))
    runs = {}
    for size in (BUDGET, None):
        for length in PROMPT_LENGTHS:
            options = resolve(
                model, tokenizer, {"kv_budget": size, "tree_size": 1, "logit_bias": no_end, "max_tokens": -1}
            )
            # The drafter follows the text of a prompt that is reused.
            request = Request(prepare(text_tokens(tokenizer, length), options, is_reused=True), options)
            responses = run_alone(request)
            next(responses)
            runs[size, length] = request, responses
    seconds = dict.fromkeys(runs, 0.0)
    for _ in range(TURNS * DROP_INTERVAL // 16):
        for key, (_, responses) in runs.items():
            started = time.perf_counter()
            for _ in range(16):
                next(responses)
            seconds[key] += time.perf_counter() - started
    for (size, length), (request, _) in runs.items():
        state = request.sequence.state
        print(
            f"kv_budget={size}, after {length} tokens: {1000 * seconds[size, length] / (TURNS * DROP_INTERVAL):.1f} ms "
            f"a token, {state.cache.nbytes / 1e6:.0f} MB for the target, {state.nbytes / 1e6:.0f} MB in all"
        )


def kv_bits(model: Model, tokenizer: TokenizerWrapper) -> None:
    """Time a pass of the target on a quantized cache, as a multiple of the same pass on an unquantized one."""
    tokens = text_tokens(tokenizer, max(QUANTIZED_LENGTHS))
    unquantized = SequenceState(model.target, drafter=None)
    for length in QUANTIZED_LENGTHS:
        prefill(model.target, unquantized, tokens[len(unquantized.tokens) : length], PREFILL_STEP)
        with engine_stream():
            states = {16: unquantized}
            for bits in (8, 4, 2):
                states[bits] = unquantized.fork()
                states[bits].settings = CacheSettings(KVQuantization(bits, group_size=64, start=1))
            for rows in (1, 4, 8):
                milliseconds = _time_passes(model, states, rows)
                ratios = ", ".join(f"{bits} bits {milliseconds[bits] / milliseconds[16]:.2f}x" for bits in (8, 4, 2))
                print(f"After {length} tokens, {rows} rows: {milliseconds[16]:.1f} ms unquantized, {ratios}")


def _time_passes(model: Model, states: dict[int, SequenceState], rows: int) -> dict[int, float]:
    seconds: dict[int, list[float]] = {bits: [] for bits in states}
    for _ in range(STEP_REPEATS):
        for bits, state in states.items():
            started = time.perf_counter()
            (output,) = model.target.verify([state.verify_input(Tree.chain([1] * rows), scored=rows)])
            mx.eval(output.logits)
            seconds[bits].append(time.perf_counter() - started)
            state.discard_pass()
    return {bits: 1000 * median(values) for bits, values in seconds.items()}


def disk(model: Model, tokenizer: TokenizerWrapper) -> None:
    """Time the first token of a prompt without a cache, and with its prefix in a file that is not in memory."""
    prompt = text_tokens(tokenizer, STORED_TOKENS)

    def first_token(store: PrefixStore) -> tuple[Request, float]:
        started = time.perf_counter()
        options = resolve(model, tokenizer, {"max_tokens": 1})
        request = Request(prepare(prompt, options, is_reused=True), options)
        list(run_alone(request, PrefixCache(store=store)))
        return request, time.perf_counter() - started

    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name)
        store = PrefixStore(folder, 10**10, state_identity(model))
        cold, cold_seconds = first_token(store)
        started = time.perf_counter()
        with engine_stream():
            store.save(cold.sequence.state, STORED_TOKENS)
        write_seconds = time.perf_counter() - started
        (path,) = folder.glob("*.safetensors")
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # This takes the file out of Linux's page cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        warm, warm_seconds = first_token(PrefixStore(folder, 10**10, state_identity(model)))
        print(
            f"First token: {cold_seconds:.2f} s cold and {warm_seconds:.2f} s from disk, which is "
            f"{cold_seconds / warm_seconds:.0f}x sooner. Same token: {warm.sequence.tokens == cold.sequence.tokens}. "
            f"The file has {path.stat().st_size / 1e6:.0f} MB, and took {write_seconds:.2f} s to write."
        )


def many_files(model: Model, tokenizer: TokenizerWrapper) -> None:
    """Take the processor time that a request spends on the store, to look for its prompt and to write its state.

    The folder is full, so each new file evicts one. All its conversations begin with the same four tokens.
    """
    options = resolve(model, tokenizer, {"max_tokens": 1})
    request = Request(prepare([1] * 8, options), options)
    list(run_alone(request))
    state = request.sequence.state
    for count in (50, 8050):
        with tempfile.TemporaryDirectory(dir=".") as name, engine_stream():
            folder = Path(name)
            header = {"identity": "bench", "settings": repr(state.settings), "stable_length": 8}
            for number in range(count):
                points = state.resume_points._replace(tokens=[1] * 4 + [number + 1000] * 4)._asdict()
                write_snapshot(folder / f"prefix-{number:032x}.safetensors", FORMAT, state.snapshot(), header | points)
            started = time.process_time()
            store = PrefixStore(folder, sum(path.stat().st_size for path in folder.iterdir()), "bench")
            open_seconds = time.process_time() - started
            seconds = []
            for number in range(2, 32):
                later = Request(prepare([1] * 4 + [number] * 4, options), options)
                empty = later.new_state()
                state.tokens[:] = later.prompt.tokens
                started = time.process_time()
                store.fill(empty, later.prompt, better_than=4)
                store.save(state, 8)
                seconds.append(time.process_time() - started)
        print(f"{count} files: {1000 * median(seconds):.1f} ms for a request, {open_seconds:.2f} s to open the folder")


def bytes_9b(*_: object) -> None:
    """Count what the caches of Qwen3.5-9B and its drafter hold in 16 bits. Their arrays are never computed."""
    target = [AttentionSpec(16, 4, 256, 1.0)] * (random_9b.TARGET_LAYERS // 4)
    heads = (random_9b.DRAFT_HEADS, random_9b.DRAFT_KV_HEADS, random_9b.DRAFT_HEAD_DIM, 1.0)
    sliding = [AttentionSpec(*heads, window=4096)] * (random_9b.DRAFT_LAYERS - 1)
    layers = [(spec, Backend(mx.bfloat16).attention(spec)) for spec in (*target, *sliding, AttentionSpec(*heads))]
    caches = [attention.make_cache() for _, attention in layers]
    held = {}
    for length in (4096, 32768):
        for (spec, attention), cache in zip(layers, caches, strict=True):
            kv = mx.zeros((PREFILL_STEP, 2 * spec.kv_heads * spec.head_dim), mx.bfloat16)
            while cache.offset < length:
                attention.append(kv, cache, TreeLayout.chain(cache.offset, PREFILL_STEP))
        held[length] = sum(rows.nbytes for cache in caches for rows in cache.export())
        allocated = sum(cache.nbytes for cache in caches)
        print(f"After {length} tokens: {held[length] / 2**20:.0f} MiB, in buffers of {allocated / 2**20:.0f} MiB")
    print(f"Each token beyond 4096 takes {(held[32768] - held[4096]) / (32768 - 4096) / 1024:.1f} KiB")


MEASUREMENTS: dict[str, Callable[[Model, TokenizerWrapper], None]] = {
    measure.__name__: measure for measure in (budget, kv_bits, disk, many_files, bytes_9b)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MEASUREMENTS)}; by default, all")
    names = parser.parse_args().names or list(MEASUREMENTS)
    if unknown := set(names) - set(MEASUREMENTS):
        parser.error(f"there is no measurement {min(unknown)}")
    model, tokenizer = load("smollm2-360m")
    for name in names:
        MEASUREMENTS[name](model, tokenizer)


if __name__ == "__main__":
    main()
