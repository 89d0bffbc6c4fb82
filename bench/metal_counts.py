"""Counts for one Metal round of Qwen3.5-9B, taken without a Mac. Run: python -m bench.metal_counts FOLDER

Bytes come from the emulator, which runs a few threadgroups of each launch. Graph time and dispatches come from
building the same round with the real `mx.fast.metal_kernel` while MLX traces it.
"""

import json
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from bench import random_9b
from mlx_spec import load
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.backend import Backend
from mlx_spec.kernels.frontier import TableFrontier
from mlx_spec.kernels.metal.backend import MetalBackend
from mlx_spec.kernels.metal.library import MetalLibrary, kernel_arguments, read_source
from mlx_spec.model import Model
from tests.msl.emulator import Emulator
from tests.support.mac import M5
from tests.support.metal import UseEveryKernel

PARENTS = [-1, 0, 1, 2, 3, 4, 5, 4, 2, 8, 1, 10, 11, 0, 13, 0]
CONTEXT, ACCEPTED = 1024, [0, 1, 2, 3, 4, 7]
# The inputs that hold weights, the KV cache or the recurrent state. All others are activations.
STORED = {"words", "scales", "biases", "cache_keys", "cache_values", "state", "conv", "saved"}
VIEWS = {"Reshape", "Slice", "Split", "Squeeze", "ExpandDims", "Transpose", "Broadcast", "Flatten", "Unflatten"}


class CountingEmulator(Emulator):
    """Also adds up the size of each input, which is what a launch needs to read at least."""

    def __init__(self) -> None:
        super().__init__(most_groups=2)
        self.needed: Counter[str] = Counter()

    def _run(self, kernel: str, text: str, inputs: dict[str, mx.array], *rest: Any) -> list[mx.array]:
        for name, array in inputs.items():
            used = inputs["sizes"][0].item() / array.shape[1] if name.startswith("cache_") else 1
            self.needed[name] += array.nbytes * used
        # A KV split is more or less full, so two of them would not stand for all.
        self.most_groups = 2**31 - 1 if kernel == "attention_split" else 2
        return super()._run(kernel, text, inputs, *rest)


def long_context(model: Model) -> SequenceState:
    context = SequenceState(model.target, model.trained_drafter)
    context.cache.length = CONTEXT
    for store in (*context.cache.states, *context.draft_state._caches):
        if hasattr(store, "buffers"):
            store.restore(*[mx.zeros((store.buffers[0].shape[0], CONTEXT, store.buffers[0].shape[2]))] * 2)
        mx.eval(store.export())
    context.draft_state.observe(mx.ones((len(ACCEPTED), 8 * 4096), mx.bfloat16), mx.ones((1, 4096), mx.bfloat16))
    return context


def one_round(model: Model, context: SequenceState) -> list[mx.array]:
    """Draft, verify and commit. The tree is a fixed one, since the sampled threadgroups give no real candidates."""
    context.draft_state.propose([1], DraftRequest(len(PARENTS), len(PARENTS) - 1))
    tree = Tree(list(range(len(PARENTS))), PARENTS, [0.0] * len(PARENTS))
    (verified,) = model.target.verify([context.verify_input(tree, len(tree))])
    picks = model.target.backend.argmax(verified.logits)
    context.commit(tree, verified, ACCEPTED)
    return [picks, *(a for s in context.cache.states for a in getattr(s, "buffers", None) or s.export())]


def traced_round(model: Model, expansions: Any) -> tuple[float, int]:
    context, records, tables, seconds = long_context(model), [], [], []

    def build(_: mx.array) -> list[mx.array]:
        started = time.perf_counter()
        outputs = one_round(model, context)
        seconds.append(time.perf_counter() - started)
        return outputs + tables

    with (
        patch.object(MetalBackend, "submit", Backend.submit),
        patch.object(TableFrontier, "read", lambda self: tables.append(self._table) or expansions),
        # On a GPU each of these is one primitive. On a CPU, MLX traces their many-step fallbacks.
        patch.object(mx.fast, "rms_norm", lambda x, weight, eps: x * weight),
        patch.object(mx.fast, "rope", lambda x, *_, **__: -x),
        patch.object(mx, "dequantize", lambda words, scales, *_: mx.repeat(-scales, 64, axis=-1)),
    ):
        mx.export_function(records.append, build, mx.zeros(1))
    return seconds[0], sum(r["type"] == "primitive" and r["name"] not in VIEWS for r in records)


def count(folder: Path) -> dict[str, float]:
    target, bundle = random_9b.write(folder)
    library = MetalLibrary(emulator := CountingEmulator())
    with (
        patch(
            "mlx_spec.loading.target.select_backend",
            lambda *_: MetalBackend(library, UseEveryKernel(), M5, mx.bfloat16),
        ),
        patch("mlx_spec.loading.load.warm_up"),  # it would count as a part of the round
    ):
        model, _ = load(target, drafter=bundle, lookup=False)

    stock_bytes, expansions, read = [], [], TableFrontier.read

    def stock_matmul(x: mx.array, *matrix: Any) -> mx.array:
        stock_bytes.append(sum(array.nbytes for array in matrix[:3]))
        return mx.zeros((x.shape[0], matrix[0].shape[0]), x.dtype)  # the values do not matter here

    with (
        patch.object(mx, "quantized_matmul", stock_matmul),
        patch.object(TableFrontier, "read", lambda self: expansions.append(read(self)) or expansions[0]),
    ):
        mx.eval(one_round(model, long_context(model)))
    for name in library._kernels:
        library._kernels[name] = mx.fast.metal_kernel(**kernel_arguments(name, read_source(f"{name}.metal")))
    rounds = [traced_round(model, expansions[0]) for _ in range(9)]

    def bytes_read(names: set[str], keep: bool = True) -> int:
        return sum(size for (_, name), size in emulator.bytes_read.items() if (name in names) == keep)

    return {
        "stored_bytes_read": bytes_read(STORED),
        "stored_bytes_needed": round(sum(emulator.needed[name] for name in STORED)),
        "activation_bytes_read": bytes_read(STORED, keep=False),
        "stock_matmul_bytes": sum(stock_bytes),
        "weights_multiplied": 2 * bytes_read({"words"}),
        "our_dispatches": emulator.launches.total(),
        "dispatches": rounds[0][1],
        "graph_milliseconds": round(1000 * statistics.median(seconds for seconds, _ in rounds), 2),
    }


if __name__ == "__main__":
    print(json.dumps(count(Path(sys.argv[1])), indent=2))
