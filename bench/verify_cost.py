"""What a pass costs for each tree size, in plain steps. Run: python -m bench.verify_cost [MODEL]"""

import statistics
import sys
import time
from collections.abc import Callable

import mlx.core as mx

from mlx_spec import load
from mlx_spec.engine.loop import prefill
from mlx_spec.engine.protocols import DraftRequest
from mlx_spec.engine.state import SequenceState
from mlx_spec.engine.tree import Tree
from mlx_spec.kernels.stream import engine_stream
from mlx_spec.model import Model


def measure(model: Model, sizes: list[int], context_tokens: int, repeats: int) -> dict[str, float]:
    """Median milliseconds to verify and to draft each size, graph building included. The jobs take turns."""
    target, tokens = model.target, [7 * i % 500 for i in range(context_tokens + 1)]
    with engine_stream():
        context = SequenceState(target, model.default_drafter)
    prefill(target, context, tokens[:-1], 256)

    def verify(size: int) -> None:
        tree = Tree(tokens[:size], [(node - 1) // 2 for node in range(size)], [0.0] * size)
        (verified,) = target.verify([context.verify_input(tree, size)])
        mx.eval(target.backend.argmax(verified.logits))
        context.cache.commit([])

    jobs: dict[str, Callable[[], object]] = {f"verify {size}": lambda size=size: verify(size) for size in sizes}
    if model.drafter is not None:
        jobs |= {
            f"draft {n}": lambda n=n: context.draft_state.propose(tokens, DraftRequest(n, n - 1))
            for n in sizes
            if n > 1
        }
    times: dict[str, list[float]] = {name: [] for name in jobs}
    with engine_stream():
        for _ in range(repeats + 1):
            for name, job in sorted(jobs.items(), key=lambda item: int(item[0].split()[1])):
                started = time.perf_counter()
                job()
                times[name].append(time.perf_counter() - started)
    return {name: 1000 * statistics.median(values[1:]) for name, values in times.items()}


def report(milliseconds: dict[str, float]) -> None:
    for name, value in milliseconds.items():
        print(f"{name:<10} {value:8.2f} ms {value / milliseconds['verify 1']:6.2f} plain steps")


if __name__ == "__main__":
    report(measure(load(*sys.argv[1:2])[0], [1, 2, 4, 6, 8, 16], context_tokens=200, repeats=60))
