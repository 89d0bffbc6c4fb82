"""Counts the bytes and the dispatches of one Metal round of Qwen3.5-9B, without a Mac, and prints them as JSON.

The bytes come from the emulator, which runs a few threadgroups of each launch. The dispatches and the time to build
the graph come from building the same round with the real `mx.fast.metal_kernel` while MLX traces it.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx.core as mx

from bench import random_9b
from mlx_spec import Model, load
from mlx_spec.drafters.dflash_drafter import DFlashState
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import Expansions, TableFrontier
from mlx_spec.kernels.kv_cache import ReferenceKVCache
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.library import GridSize, MetalLibrary, kernel_arguments, read_source
from mlx_spec.targets.native.cache import NativeCache
from tests.msl.emulator import Emulator
from tests.support.mac import M5
from tests.support.metal import UseEveryKernel

CONTEXT_TOKENS = 1024
PARENTS = [-1, 0, 1, 2, 3, 4, 5, 4, 2, 8, 1, 10, 11, 0, 13, 0]
ACCEPTED_PATH = [0, 1, 2, 3, 4, 7]
SAMPLED_THREADGROUPS = 2
ALL_THREADGROUPS = 2**31 - 1
TRACED_ROUNDS = 9
WEIGHTS_PER_BYTE = 2

# These inputs of the kernels hold weights, the KV cache or the recurrent state. All others are activations.
KV_CACHE_INPUTS = {"cache_keys", "cache_values"}
STORED_INPUTS = {"words", "scales", "biases", "state", "conv", "saved", *KV_CACHE_INPUTS}
# These primitives of MLX only make a view of an array, so the GPU does no work for them.
VIEWS = {"Reshape", "Slice", "Split", "Squeeze", "ExpandDims", "Transpose", "Broadcast", "Flatten", "Unflatten"}


class CountingEmulator(Emulator):
    """An emulator that also adds up the sizes of the inputs, which are the least that the launches need to read."""

    def __init__(self) -> None:
        super().__init__(most_groups=SAMPLED_THREADGROUPS)
        self.bytes_needed: dict[str, float] = defaultdict(float)  # by the input's name

    def _run(
        self,
        kernel: str,
        text: str,
        inputs: dict[str, mx.array],
        outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]],
        grid: GridSize,
        group: GridSize,
    ) -> list[mx.array]:
        for name, array in inputs.items():
            share_in_use = 1.0
            if name in KV_CACHE_INPUTS:
                cached_positions = int(inputs["sizes"][0])
                share_in_use = cached_positions / array.shape[1]
            self.bytes_needed[name] += array.nbytes * share_in_use
        # The splits of a KV cache are not equally full, so a sample of them would not stand for all.
        self.most_groups = ALL_THREADGROUPS if kernel == "attention_split" else SAMPLED_THREADGROUPS
        return super()._run(kernel, text, inputs, outputs, grid, group)


class EmulatedRound(NamedTuple):
    """The bytes of weights that MLX's built-in matmul read in a round, and the result of the draft's search."""

    builtin_matmul_bytes: int
    expansions: Expansions


class TracedRound(NamedTuple):
    """The time that Python took to build a round's graph, and the number of GPU dispatches in that graph."""

    seconds: float
    dispatches: int


def load_on_metal(folder: Path, library: MetalLibrary) -> Model:
    """Load the random model as an M5 would, but with every kernel in use and none autotuned."""
    target, bundle = random_9b.write(folder)
    backend = MetalBackend(library, UseEveryKernel(), M5, mx.bfloat16)
    with (
        patch("mlx_spec.loading.target.select_backend", return_value=backend),
        patch("mlx_spec.loading.load.warm_up"),  # Its launches would be counted as part of the round.
    ):
        model, _ = load(target, drafter=bundle, lookup=False)
    return model


def state_after_long_context(model: Model) -> SequenceState:
    """Return a state with `CONTEXT_TOKENS` positions of zeros, whose drafter has just been shown an accepted path."""
    state = SequenceState(model.target, model.trained_drafter)
    assert isinstance(state.cache, NativeCache)
    assert isinstance(state.draft_state, DFlashState)
    state.cache.length = CONTEXT_TOKENS
    for layer_state in (*state.cache.states, *state.draft_state._caches):
        if isinstance(layer_state, ReferenceKVCache):
            kv_heads, _, head_dim = layer_state.buffers[0].shape
            zeros = mx.zeros((kv_heads, CONTEXT_TOKENS, head_dim))
            layer_state.restore(zeros, zeros)
        mx.eval(layer_state.export())
    aux_size = len(random_9b.TARGET_LAYER_IDS) * random_9b.HIDDEN_SIZE
    state.draft_state.observe(
        aux_hidden=mx.ones((len(ACCEPTED_PATH), aux_size), mx.bfloat16),
        final_hidden=mx.ones((1, random_9b.HIDDEN_SIZE), mx.bfloat16),
    )
    return state


def build_round(model: Model, state: SequenceState) -> list[mx.array]:
    """Draft, verify and commit. Return the arrays whose evaluation completes the round.

    A fixed tree is verified in place of the draft, because a sample of the threadgroups gives no real candidates.
    """
    assert isinstance(state.cache, NativeCache)
    assert state.draft_state is not None
    size = len(PARENTS)
    state.draft_state.propose([1], DraftRequest(size, max_depth=size - 1))
    tree = Tree(tokens=list(range(size)), parents=PARENTS, logprobs=[0.0] * size)
    (output,) = model.target.verify([state.verify_input(tree, scored=size)])
    arrays = [model.target.backend.argmax(output.logits)]
    state.commit(tree, output, ACCEPTED_PATH)
    for layer_state in state.cache.states:
        if isinstance(layer_state, ReferenceKVCache):
            arrays.append(layer_state.buffers)
        else:
            arrays.extend(layer_state.export())
    return arrays


def emulate_round(model: Model) -> EmulatedRound:
    """Run a round in the emulator, which counts what our own kernels read."""
    builtin_matmul_bytes = []
    expansions = []
    read_frontier = TableFrontier.read

    def count_matmul(x: mx.array, words: mx.array, scales: mx.array, biases: mx.array, **_: object) -> mx.array:
        builtin_matmul_bytes.append(words.nbytes + scales.nbytes + biases.nbytes)
        return mx.zeros((x.shape[0], words.shape[0]), x.dtype)  # The values do not matter here.

    def read_and_keep(frontier: TableFrontier) -> Expansions:
        expansions.append(read_frontier(frontier))
        return expansions[-1]

    with patch.object(mx, "quantized_matmul", count_matmul), patch.object(TableFrontier, "read", read_and_keep):
        mx.eval(build_round(model, state_after_long_context(model)))
    return EmulatedRound(sum(builtin_matmul_bytes), expansions[0])


def use_real_kernels(library: MetalLibrary) -> None:
    """Replace the emulated kernels with MLX's own objects, which can be traced on any machine but not run."""
    for name in library._kernels:
        library._kernels[name] = mx.fast.metal_kernel(**kernel_arguments(name, read_source(f"{name}.metal")))


def trace_round(model: Model, expansions: Expansions) -> TracedRound:
    """Build a round's graph without running it. `expansions` stands in for the search result, which cannot be read."""
    state = state_after_long_context(model)
    records: list[dict[str, Any]] = []
    frontier_tables = []
    seconds = []

    def read_without_evaluating(frontier: TableFrontier) -> Expansions:
        frontier_tables.append(frontier._table)  # As an output, it keeps the draft in the traced graph.
        return expansions

    def build(_: mx.array) -> list[mx.array]:
        started = time.perf_counter()
        outputs = build_round(model, state)
        seconds.append(time.perf_counter() - started)
        return outputs + frontier_tables

    with (
        patch.object(MetalBackend, "submit", Backend.submit),  # Nothing may be evaluated during a trace.
        patch.object(TableFrontier, "read", read_without_evaluating),
        # On a GPU each of these is one primitive. On a CPU, MLX would trace fallbacks that have many steps.
        patch.object(mx.fast, "rms_norm", lambda x, weight, eps: x * weight),
        patch.object(mx.fast, "rope", lambda x, *_, **__: -x),
        patch.object(mx, "dequantize", lambda words, scales, *_: mx.repeat(-scales, random_9b.GROUP_SIZE, axis=-1)),
    ):
        mx.export_function(records.append, build, mx.zeros(1))
    dispatches = [record for record in records if record["type"] == "primitive" and record["name"] not in VIEWS]
    return TracedRound(seconds[0], len(dispatches))


def count(folder: Path) -> dict[str, float]:
    """Return the counts of one round. `folder` keeps the random weights."""
    emulator = CountingEmulator()
    library = MetalLibrary(emulator)
    model = load_on_metal(folder, library)
    emulated = emulate_round(model)
    use_real_kernels(library)
    traced = [trace_round(model, emulated.expansions) for _ in range(TRACED_ROUNDS)]

    bytes_read: dict[str, int] = defaultdict(int)  # by the input's name, over all kernels
    for (_, name), size in emulator.bytes_read.items():
        bytes_read[name] += size
    stored_bytes_read = sum(bytes_read[name] for name in STORED_INPUTS)
    return {
        "stored_bytes_read": stored_bytes_read,
        "stored_bytes_needed": round(sum(emulator.bytes_needed[name] for name in STORED_INPUTS)),
        "activation_bytes_read": sum(bytes_read.values()) - stored_bytes_read,
        "builtin_matmul_bytes": emulated.builtin_matmul_bytes,
        "weights_multiplied": WEIGHTS_PER_BYTE * bytes_read["words"],
        "our_dispatches": emulator.launches.total(),
        "dispatches": traced[0].dispatches,
        "graph_milliseconds": round(1000 * statistics.median(trace.seconds for trace in traced), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the random weights, which take 5.8 GB")
    print(json.dumps(count(parser.parse_args().folder), indent=2))


if __name__ == "__main__":
    main()
