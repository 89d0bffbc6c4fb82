"""Counts the tokens that each keystroke in an editor has the server prefill, beyond those of the suffix.

    python -m bench.keystrokes MODEL

The model needs fill-in-the-middle tokens. The counts depend only on its tokenizer and on whether its cache can be
rewound, so the machine need not be idle. The results are in docs/benchmarks.md.
"""

import sys
from collections.abc import Iterator
from statistics import mean

from bench.edit import FIELDS, HEAD, METHODS, TAIL
from mlx_spec import load
from mlx_spec.generation.request import Request
from mlx_spec.generation.resolve import resolve
from mlx_spec.generation.scheduler import Scheduler
from mlx_spec.options import ResolvedOptions
from mlx_spec.prefix.cache import PrefixCache
from mlx_spec.prompting.infill import Infill, Snippet
from mlx_spec.prompting.prompt import prepare

PREFIX = HEAD + "".join(METHODS.format(field=field) for field in FIELDS)
SUFFIX = TAIL[: TAIL.index("def running_low")]
SNIPPETS = [Snippet("report.py", TAIL)]
TYPED = '\n    def describe(self):\n        return f"{self.get_name()} in aisle {self.get_aisle()}"\n'
BACKSPACES = 30


def prefilled_beyond_suffix(options: ResolvedOptions, cache: PrefixCache, prefix: str, is_dropped: bool) -> int:
    """Run a request as the server does. One that `is_dropped` ends after its first pass."""
    prompt = prepare(Infill(prefix, SUFFIX, SNIPPETS), options, is_reused=True)
    request = Request(prompt, options)
    scheduler = Scheduler(options.model, prefix_cache=cache)
    scheduler.add(request)
    list(scheduler.step())
    while not is_dropped and not request.is_finished:
        list(scheduler.step())
    scheduler.remove(request)
    return len(prompt) - request.cached_tokens - len(options.tokenizer.encode(SUFFIX, add_special_tokens=False))


def sessions() -> Iterator[tuple[str, list[str], bool]]:
    """Yield a name, the prefix after each keystroke, and whether the editor drops the requests."""
    typing = [PREFIX + TYPED[:length] for length in range(1, len(TYPED) + 1)]
    yield "typing", typing, False
    yield "backspace", typing[-2::-1][:BACKSPACES], False
    yield "typing, dropped", typing[-BACKSPACES:], True


def main() -> None:
    options = resolve(*load(sys.argv[1]), {"max_tokens": 2})
    cache = PrefixCache(max_entries=10)
    print(f"first request: {prefilled_beyond_suffix(options, cache, PREFIX, is_dropped=False)}")
    for name, prefixes, is_dropped in sessions():
        counts = [prefilled_beyond_suffix(options, cache, prefix, is_dropped) for prefix in prefixes]
        print(f"{name}: {len(counts)} keystrokes, {mean(counts):.1f} on average, {max(counts)} at most")


if __name__ == "__main__":
    main()
