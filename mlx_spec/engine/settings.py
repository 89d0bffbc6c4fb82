"""The settings with which the engine runs one sequence."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

import mlx.core as mx

from mlx_spec.engine.cache import FULL_CACHE, CacheSettings
from mlx_spec.engine.checks import whole_number
from mlx_spec.engine.ngrams.cache import NgramCache
from mlx_spec.engine.ngrams.lookup import KnownText
from mlx_spec.engine.penalties import Penalties
from mlx_spec.engine.protocols import GrammarMatcher
from mlx_spec.engine.sampling_options import checked_values
from mlx_spec.kernels.layout import MAX_NODES
from mlx_spec.kernels.sampling import SamplingParams

SamplerFunction = Callable[[mx.array], mx.array]  # as in mlx-lm: from log-probabilities [1, V] to a token [1]
LogitsProcessor = Callable[[mx.array, mx.array], mx.array]  # as in mlx-lm: from tokens and logits [1, V] to logits
TreeSize = int | Literal["auto"]

MAX_TEMPERATURE = 1e30  # Sampling is uniform long before this, and a higher one would overflow float32.
DEFAULT_MAX_TOKENS = 256
DEFAULT_PREFILL_STEP_SIZE = 512
NO_TEXT = KnownText([])


@dataclass(frozen=True)
class SequenceSettings:
    """A request's options, checked and in the form in which the engine uses them.

    Attributes:
        max_tokens: The greatest number of tokens to generate, or -1 for no limit.
        tree_size: The number of nodes in each round. With a `TreeSizePolicy`, it is only the first draft budget.
        sampling: How tokens are sampled, unless there is a `sampler`.
        sampler: The caller's own sampler.
        temperature_first: Whether the temperature and top-k come before top-p and min-p, as in vLLM.
        penalties: The penalties and `logit_bias`, if any of them changes the logits.
        logits_processors: The caller's own processors, which come after the penalties.
        eos_ids: The tokens that end the reply.
        prefill_step_size: The greatest number of this sequence's prompt tokens in one pass.
        matcher: The grammar's state before the reply's first token, if there is a grammar.
        ngrams: The n-gram cache, if it adds to the drafts and learns from the reply.
        prediction: The tokens of a further text from which it drafts.
        known_text: That text with the prompt. The sequences that continue one prompt share it.
        rejection: Whether draft tokens are accepted by rejection sampling.
        chains_only: Whether drafts must have no branches.
        cache: How the KV cache saves memory.
        checkpoint_lengths: The lengths within the prompt at which the cache keeps a checkpoint for later requests.
        keeps_state: Whether later requests will reuse the state.
    """

    max_tokens: int = DEFAULT_MAX_TOKENS
    tree_size: int = 1
    sampling: SamplingParams = field(default_factory=SamplingParams)
    sampler: SamplerFunction | None = None
    temperature_first: bool = False
    penalties: Penalties | None = None
    logits_processors: Sequence[LogitsProcessor] = ()
    eos_ids: frozenset[int] = frozenset()
    prefill_step_size: int = DEFAULT_PREFILL_STEP_SIZE
    matcher: GrammarMatcher | None = None
    ngrams: NgramCache | None = None
    prediction: Sequence[int] = ()
    known_text: KnownText = NO_TEXT
    rejection: bool = False
    chains_only: bool = False
    cache: CacheSettings = FULL_CACHE
    checkpoint_lengths: Sequence[int] = ()
    keeps_state: bool = False


def checked_tree_size(value: object, auto: int) -> int:
    """Return a `tree_size` argument as a number of nodes. "auto" gives the number `auto`."""
    if value == "auto":
        return auto
    return whole_number("tree_size (or 'auto')", value, 1, MAX_NODES)


def checked_sampling(options: Mapping[str, object]) -> SamplingParams:
    """Return the sampling parameters that `options` asks for. The seed is random unless it is given."""
    names = [parameter.name for parameter in fields(SamplingParams)]
    values = checked_values(options, *names)
    values.setdefault("seed", secrets.randbits(64))
    if values.get("top_p") == 0:
        values["top_p"] = 1.0  # As in mlx-lm, 0 switches the filter off.
    if values.get("temperature", 0) > MAX_TEMPERATURE:
        values["temperature"] = MAX_TEMPERATURE
    return SamplingParams(**values)
