"""What a caller gets for each token."""

from dataclasses import dataclass, field
from functools import cached_property

import mlx.core as mx

from mlx_spec.engine.sequence import SampledToken
from mlx_spec.generation.output_parser import ToolCall
from mlx_spec.kernels.sampling import log_softmax
from mlx_spec.kernels.stream import engine_stream


@dataclass(frozen=True)
class GenerationStats:
    passes: int  # of the target, after the prefill
    tokens_per_pass: float  # without the first token, which the prefill gives; 1 for plain decoding
    cached_tokens: int  # of the prompt, that an earlier turn had read
    draft_seconds: float  # in those passes' rounds
    verify_seconds: float


@dataclass
class GenerationResponse:
    """mlx-lm's fields, then `stats`, and then `text` again, sorted and without its markers."""

    text: str
    token: int
    from_draft: bool
    prompt_tokens: int
    prompt_tps: float
    generation_tokens: int
    generation_tps: float
    peak_memory: float  # GB
    finish_reason: str | None
    stats: GenerationStats
    answer: str
    reasoning: str
    tool_calls: list[ToolCall]  # those that end with this token
    _pick: SampledToken = field(repr=False, compare=False)

    @property
    def source(self) -> str:
        """Who first named the token: "drafter", "lookup" or "grammar", or else "target"."""
        return self._pick.source

    @cached_property
    def logprobs(self) -> mx.array:
        """Over the whole vocabulary, after processors and before temperature. Computed when first read."""
        with engine_stream():
            logits, guide = self._pick.logits[self._pick.row], self._pick.guide
            logprobs = log_softmax(logits if guide is None else guide.restrict(logits))
            mx.eval(logprobs)
        return logprobs

    def summary(self) -> str:
        return (
            f"{self.generation_tokens} tokens at {self.generation_tps:.1f} tok/s, "
            f"{self.stats.tokens_per_pass:.2f} per pass; "
            f"prompt of {self.prompt_tokens} at {self.prompt_tps:.0f} tok/s"
        )
