"""The ways of decoding that are compared. Each turns a prompt into a timed greedy reply."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import generation_stream
from mlx_lm.models.cache import KVCache

from mlx_spec.checkpoints.target import activation_dtype, read_target
from mlx_spec.generating import generate, stream_generate
from mlx_spec.model import Model

# mlx-lm makes a token or two a second on a CPU, so its arm is rationed.
STOCK_SECONDS_A_REPLY, STOCK_SECONDS_IN_ALL = 15.0, 40.0


class Run(NamedTuple):
    tokens: list[int]
    seconds: float  # from the first token to the last
    passes: int


class Arm(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, prompt: list[int], max_tokens: int) -> Run | None:
        """None if the arm sits this prompt out."""


def _timed(responses: Iterable[Any], limit: float) -> Run:
    tokens, times = [], []
    for response in responses:
        tokens.append(response.token)
        times.append(time.perf_counter())
        if times[-1] - times[0] > limit:
            break
    passes = response.stats.passes if hasattr(response, "stats") else len(tokens) - 1
    return Run(tokens, times[-1] - times[0], passes)


@dataclass(frozen=True)
class OurArm:
    name: str
    model: Model
    tokenizer: Any
    tree_size: int | str

    def run(self, prompt: list[int], max_tokens: int) -> Run:
        responses = stream_generate(self.model, self.tokenizer, prompt, max_tokens, tree_size=self.tree_size)
        return _timed(responses, float("inf"))


class StockArm:
    """mlx-lm on the same files."""

    name = "mlx-lm"

    def __init__(self, model: Model, tokenizer: Any, trust_remote_code: bool) -> None:
        self._ours, self._tokenizer, self._spent = model, tokenizer, 0.0
        self._stock, _ = read_target(model.folder, trust_remote_code=trust_remote_code)

    def run(self, prompt: list[int], max_tokens: int) -> Run | None:
        if self._spent > STOCK_SECONDS_IN_ALL:
            self._stock = None  # frees its copy of the weights
            return None
        cache = None
        if self._ours.backend == "cpu" and len(prompt) > 2:
            cache, prompt = self._prefilled(prompt[:-1]), prompt[-1:]
        responses = mlx_lm.stream_generate(self._stock, self._tokenizer, prompt, max_tokens, prompt_cache=cache)
        run = _timed(responses, STOCK_SECONDS_A_REPLY)
        responses.close()
        mx.synchronize(generation_stream)  # it works a token ahead
        self._spent += run.seconds
        return run

    def _prefilled(self, tokens: list[int]) -> list[Any]:
        """Its own prefill would take minutes here, and is not what is timed."""
        cache = self._ours.make_cache()
        last = mx.array(tokens[-1:])
        generate(self._ours, self._tokenizer, tokens[:-1], max_tokens=1, sampler=lambda _: last, prompt_cache=cache)
        dtype = activation_dtype(self._stock)
        for layer in cache:
            if isinstance(layer, KVCache):
                layer.keys, layer.values = layer.keys.astype(dtype), layer.values.astype(dtype)
            elif hasattr(layer, "cache"):
                layer[0] = layer[0].astype(dtype)
        return cache
