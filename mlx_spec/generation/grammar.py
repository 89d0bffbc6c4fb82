"""Grammar matchers, which hold a reply to a JSON schema by means of llguidance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import llguidance.hf
import mlx.core as mx
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.engine.protocols import GrammarMatcher
from mlx_spec.errors import ArgumentError, MlxSpecError, first_line
from mlx_spec.generation.json_schema import schema_text

# With free whitespace a model can go on forever. A schema's own "x-guidance" overrides these defaults.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Making one of llguidance's tokenizers takes a second, so they are kept for as long as Hugging Face's tokenizer lives.
_llguidance_tokenizers: WeakKeyDictionary[object, dict[tuple[int, ...], LLTokenizer]] = WeakKeyDictionary()


def compile_schema(schema: object, tokenizer: TokenizerWrapper, vocab_size: int) -> GrammarMatcher:
    """Return the matcher at the start of a reply that follows `schema`, or raise an `ArgumentError`."""
    text = schema_text(schema)
    llguidance_tokenizer = _llguidance_tokenizer(tokenizer, vocab_size)
    try:
        grammar = LLMatcher.grammar_from_json_schema(text, defaults=SPACING)
        matcher = LLMatcher(llguidance_tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        problem = matcher.get_error()
    except ValueError as error:
        problem = str(error)
    if problem:
        reason = first_line(ValueError(problem))
        raise ArgumentError(f"The JSON schema cannot be enforced: {reason}. Change or remove that part of it.")
    return JsonMatcher(matcher)


def _llguidance_tokenizer(tokenizer: TokenizerWrapper, vocab_size: int) -> LLTokenizer:
    eos_ids = sorted(tokenizer.eos_token_ids)
    made = _llguidance_tokenizers.setdefault(tokenizer._tokenizer, {})
    key = (vocab_size, *eos_ids)
    if key not in made:
        try:
            made[key] = llguidance.hf.from_tokenizer(tokenizer._tokenizer, max(vocab_size, len(tokenizer)), eos_ids)
        except ValueError as error:
            reason = first_line(error)
            raise ArgumentError(f"This tokenizer cannot follow a schema ({reason}). Leave the schema out.") from error
    return made[key]


class JsonMatcher:
    """A `GrammarMatcher` over llguidance's.

    It remembers the successors that the tree builder has visited, so that accepting a path computes no mask again.
    """

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._successors: dict[int, JsonMatcher] = {}

    @cached_property
    def _bitmask(self) -> bytes:
        """One bit for each token, which is set if the token may come next."""
        return self._matcher.compute_bitmask()

    def allows(self, token: int) -> bool:
        byte, bit = divmod(token, 8)
        return self._bitmask[byte] & (1 << bit) != 0

    def restrict(self, logits: mx.array) -> mx.array:
        allowed = np.unpackbits(np.frombuffer(self._bitmask, np.uint8), count=logits.shape[-1], bitorder="little")
        return logits + mx.array(np.where(allowed, np.float32(0), np.float32(-np.inf)))

    def forced(self) -> int | None:
        forced_tokens = self._matcher.compute_ff_tokens()
        return forced_tokens[0] if forced_tokens else None

    def after(self, token: int) -> "JsonMatcher | None":
        successor = self._successor(token)
        return None if successor._matcher.is_error() else successor

    def take(self, token: int) -> "JsonMatcher":
        successor = self._successor(token)
        self._successors = {}
        # Computing the mask can itself fail, so that is done before the matcher is asked for errors.
        if not successor._bitmask or successor._matcher.is_error():
            reason = first_line(ValueError(successor._matcher.get_error()))
            raise MlxSpecError(f"The JSON schema could not be followed: {reason}. Simplify it.")
        return successor

    def _successor(self, token: int) -> "JsonMatcher":
        if token not in self._successors:
            matcher = self._matcher.deep_copy()
            matcher.consume_token(token)
            self._successors[token] = JsonMatcher(matcher)
        return self._successors[token]


@dataclass(frozen=True)
class AfterThinking:
    """A `GrammarMatcher` that lets a model finish the reasoning that its prompt has opened.

    Attributes:
        answer_matcher: The matcher that takes over after the reasoning.
        think_end: The tokens of the tag that ends the reasoning.
        eos_ids: These are forbidden, so that the reply cannot end without an answer.
        matched: How many tokens of `think_end` the text ends with.
    """

    answer_matcher: GrammarMatcher
    think_end: Sequence[int]
    eos_ids: frozenset[int]
    matched: int = 0

    def allows(self, token: int) -> bool:
        return token not in self.eos_ids

    def restrict(self, logits: mx.array) -> mx.array:
        bias = np.zeros(logits.shape[-1], np.float32)
        bias[list(self.eos_ids)] = -np.inf
        return logits + mx.array(bias)

    def forced(self) -> int | None:
        return None

    def after(self, token: int) -> GrammarMatcher:
        if token == self.think_end[self.matched]:
            matched = self.matched + 1
        elif token == self.think_end[0]:
            matched = 1
        else:
            matched = 0
        if matched == len(self.think_end):
            return self.answer_matcher
        return replace(self, matched=matched)

    take = after
