"""The ways of decoding that are compared. Each turns a prompt into a timed reply."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten, tree_map
from mlx_lm.generate import generation_stream
from mlx_lm.models.cache import ArraysCache
from mlx_lm.sample_utils import make_sampler

from mlx_spec.checkpoints.target import activation_dtype, read_target
from mlx_spec.drafters.dflash_drafter import DFlashDrafter
from mlx_spec.engine.state import SequenceState
from mlx_spec.generation.api import generate
from mlx_spec.generation.request import Request
from mlx_spec.generation.scheduler import run_alone
from mlx_spec.model import Model
from mlx_spec.targets.mlx_lm_caches import flatten_caches

PLAIN, DRAFTED = "plain", "drafted"
# mlx-lm makes a token or two a second on a CPU, so its arms are rationed.
STOCK_SECONDS_A_REPLY, STOCK_SECONDS_IN_ALL = 10.0, 25.0


class Run(NamedTuple):
    tokens: list[int]
    seconds: float  # from the first token to the last
    passes: int
    first_token_seconds: float | None = None
    draft_seconds: float | None = None
    verify_seconds: float | None = None
    peak_bytes: int = 0  # of MLX's memory: this arm's weights, and what the reply added


class Arm(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, prompt: list[int], max_tokens: int) -> Run | None:
        """None if the arm sits this prompt out."""


def _timed(responses: Iterable[Any], weights: int, limit: float = float("inf")) -> Run:
    mx.reset_peak_memory()
    tokens, times, held, started = [], [], mx.get_active_memory(), time.perf_counter()
    drafted = 0
    for response in responses:
        tokens.append(response.token)
        times.append(time.perf_counter())
        drafted += response.from_draft
        if times[-1] - times[0] > limit and not response.from_draft:
            break
    peak = weights + max(0, mx.get_peak_memory() - held)
    run = Run(tokens, times[-1] - times[0], max(len(tokens) - 1 - drafted, 1), times[0] - started, peak_bytes=peak)
    if (stats := getattr(response, "stats", None)) is None:
        return run
    return run._replace(passes=stats.passes, draft_seconds=stats.draft_seconds, verify_seconds=stats.verify_seconds)


@dataclass
class OurArm:
    name: str
    model: Model
    tokenizer: Any
    tree_size: int | str
    options: dict[str, Any] = field(default_factory=dict)
    weights: int = 0  # bytes
    keeps_context: bool = False  # so that what all prompts start with is read once
    _context: SequenceState | None = None

    def run(self, prompt: list[int], max_tokens: int) -> Run:
        options: Any = {**self.options, "tree_size": self.tree_size}
        request = Request(self.model, self.tokenizer, prompt, max_tokens, options)
        run = _timed(run_alone(request, (lambda _: self._context) if self.keeps_context else None), self.weights)
        self._context = request.sequence.state if self.keeps_context else None
        return run


def variants(model: Model) -> dict[str, Model]:
    """The model with each of its ways of drafting alone, and then as it was loaded."""
    if model.default_drafter is None:
        return {}
    parts = {}
    trained = model.trained_drafter
    if model.lookup and trained is not None:
        parts["lookup"] = replace(model, trained_drafter=None)
    if isinstance(trained, DFlashDrafter):
        dflash_alone = replace(model, trained_drafter=replace(trained, weaver=None), lookup=False)
        parts["chain"] = replace(dflash_alone, chains_only=True)
        parts["tree"] = dflash_alone
        if trained.weaver is not None and model.lookup:
            parts["weaver"] = replace(model, lookup=False)
    return {**parts, DRAFTED: model}


def drafted_arms(plain: OurArm, wanted: set[str], sizes: list[int | str], small: Model | None) -> list[OurArm]:
    arms = [replace(plain, name=name, model=model) for name, model in variants(plain.model).items() if name in wanted]
    if small is not None:
        options = {**plain.options, "draft_model": small}
        arms.append(
            replace(
                plain,
                name="draft model",
                model=replace(plain.model, trained_drafter=None, lookup=False),
                options=options,
            )
        )
    return [
        replace(arm, name=arm.name if size == "auto" else f"{arm.name}, {size} nodes", tree_size=size)
        for arm in arms
        for size in sizes
    ]


class StockArm:
    """mlx-lm on the same files. Its weights are read at its first reply, and given up when its time is spent."""

    def __init__(self, name: str, ours: list[Model], tokenizer: Any, temperature: float, **reading: Any) -> None:
        """`ours` is the model, and perhaps a draft model."""
        self.name, self._ours, self._tokenizer, self._spent = name, ours, tokenizer, 0.0
        self._sampler, self._reading, self._stock = make_sampler(temperature), reading, list[Any]()
        self.is_comparable = temperature == 0  # its noise is not ours

    def run(self, prompt: list[int], max_tokens: int) -> Run | None:
        if self._spent > STOCK_SECONDS_IN_ALL:
            self._stock = []
            return None
        if not self._stock:
            self._stock = [read_target(self._ours[0].folder, **self._reading)[0]]
            self._stock += (read_target(small.folder)[0] for small in self._ours[1:])
            mx.eval([stock.parameters() for stock in self._stock])
        options: dict[str, Any] = {"sampler": self._sampler, "draft_model": next(iter(self._stock[1:]), None)}
        if is_prefilled := self._ours[0].backend == "cpu" and len(prompt) > 2:
            pairs = zip(self._ours, self._stock, strict=True)
            options["prompt_cache"] = [layer for pair in pairs for layer in self._prefilled(*pair, prompt[:-1])]
            prompt = prompt[-1:]
        responses = mlx_lm.stream_generate(self._stock[0], self._tokenizer, prompt, max_tokens, **options)
        weights = sum(array.nbytes for _, array in tree_flatten([stock.parameters() for stock in self._stock]))
        run = _timed(responses, weights, STOCK_SECONDS_A_REPLY)
        responses.close()
        mx.synchronize(generation_stream)  # it works a token ahead
        self._spent += run.seconds + (run.first_token_seconds or 0)
        return run._replace(first_token_seconds=None) if is_prefilled else run

    def _prefilled(self, ours: Model, stock: Any, tokens: list[int]) -> list[Any]:
        """Its own prefill would take minutes here."""
        cache, last, dtype = ours.make_cache(), mx.array(tokens[-1:]), activation_dtype(stock)
        generate(ours, self._tokenizer, tokens[:-1], max_tokens=1, sampler=lambda _: last, prompt_cache=cache)
        for layer in flatten_caches(cache):
            if isinstance(layer, ArraysCache):
                layer[0] = layer[0].astype(dtype)
            else:
                layer.state = tree_map(lambda a: a.astype(dtype) if isinstance(a, mx.array) else a, layer.state)
        return cache
