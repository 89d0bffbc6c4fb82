"""A JSON schema as a grammar, through llguidance."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import llguidance.hf
import mlx.core as mx
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from mlx_spec.engine.protocols import GrammarMatcher
from mlx_spec.errors import ArgumentError, MlxSpecError, first_line

LARGEST_SCHEMA, DEEPEST_SCHEMA = 10**6, 64  # bytes, and levels
# With free whitespace a model can go on for ever. A schema's own "x-guidance" overrides these.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

OPEN_KEYWORDS = {"allOf", "patternProperties", "minProperties"}  # under which other keys may be needed
NAMED_PARTS = {"properties", "$defs", "definitions"}  # keywords that hold schemas
OTHER_PARTS = {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}
ADVICE = "Give a dict or a Pydantic model."

_tokenizers: WeakKeyDictionary[Any, dict[object, LLTokenizer]] = WeakKeyDictionary()  # each takes a second to make


def schema_text(schema: Any) -> str:
    """Of a dict, of its JSON, or of a Pydantic model."""
    too_deep = ArgumentError(f"The JSON schema is over the limit of {DEEPEST_SCHEMA} levels. Flatten it with $defs.")
    try:
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False, ensure_ascii=False)
        content, size = json.loads(text), len(text.encode())
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"The schema is not JSON ({first_line(error)}). {ADVICE}") from error
    if size > LARGEST_SCHEMA:
        raise ArgumentError("The JSON schema is over the limit of 1 MB. Shorten it.")
    if not isinstance(content, dict):
        raise ArgumentError(f"The JSON schema is a {type(content).__name__}. {ADVICE}")
    level: list[Any] = [content]
    for _ in range(DEEPEST_SCHEMA):
        parts = (part for value in level for part in (value.values() if isinstance(value, dict) else value))
        level = [part for part in parts if isinstance(part, dict | list)]
    if level:
        raise too_deep
    _close(content)
    return json.dumps(content)


def _close(schema: Any) -> None:
    """An object that lists its properties gets no others, unless it says so. A model would invent keys for ever."""
    if not isinstance(schema, dict) or schema.keys() & OPEN_KEYWORDS:
        return
    names, required = schema.get("properties"), schema.get("required", [])
    if isinstance(names, dict) and names and isinstance(required, list):
        if schema.keys() & {"anyOf", "oneOf", "$ref"}:  # they may add properties of their own
            return
        if set(map(str, required)) <= names.keys():
            schema.setdefault("additionalProperties", False)
    for key, value in schema.items():
        if key in NAMED_PARTS and isinstance(value, dict):
            value = list(value.values())
        if key in NAMED_PARTS | OTHER_PARTS:
            for part in value if isinstance(value, list) else [value]:
                _close(part)


def compile_schema(schema: Any, tokenizer: Any, vocab_size: int) -> GrammarMatcher:
    text, ends = schema_text(schema), sorted(tokenizer.eos_token_ids)
    known, key = _tokenizers.setdefault(tokenizer._tokenizer, {}), (vocab_size, *ends)
    try:
        if key not in known:
            known[key] = llguidance.hf.from_tokenizer(tokenizer._tokenizer, max(vocab_size, len(tokenizer)), ends)
    except ValueError as error:
        raise ArgumentError(f"This tokenizer cannot follow a schema ({first_line(error)}). Leave that out.") from error
    try:
        matcher = LLMatcher(known[key], LLMatcher.grammar_from_json_schema(text, defaults=SPACING), log_level=0)
        matcher.compute_bitmask()
        problem = matcher.get_error()
    except ValueError as error:
        problem = str(error)
    if problem:
        raise ArgumentError(f"The JSON schema cannot be enforced: {first_line(ValueError(problem))}. Mend it.")
    return JsonMatcher(matcher)


class JsonMatcher:
    """The states that the tree builder visits are kept, so that accepting a path computes no mask again."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher, self._next = matcher, dict[int, JsonMatcher]()

    @cached_property
    def _mask(self) -> bytes:
        return self._matcher.compute_bitmask()

    def allows(self, token: int) -> bool:
        return bool(self._mask[token >> 3] >> (token & 7) & 1)

    def restrict(self, logits: mx.array) -> mx.array:
        allowed = np.unpackbits(np.frombuffer(self._mask, np.uint8), count=logits.shape[-1], bitorder="little")
        return logits + mx.array(np.where(allowed, np.float32(0), np.float32(-np.inf)))

    def forced(self) -> int | None:
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def _step(self, token: int) -> "JsonMatcher":
        if token not in self._next:
            matcher = self._matcher.deep_copy()
            matcher.consume_token(token)
            self._next[token] = JsonMatcher(matcher)
        return self._next[token]

    def after(self, token: int) -> "JsonMatcher | None":
        following = self._step(token)
        return None if following._matcher.is_error() else following

    def take(self, token: int) -> "JsonMatcher":
        following, self._next = self._step(token), {}
        if not following._mask or following._matcher.is_error():
            problem = first_line(ValueError(following._matcher.get_error()))
            raise MlxSpecError(f"The JSON schema could not be followed: {problem}. Simplify it.")
        return following


@dataclass(frozen=True)
class AfterThinking:
    """Lets a model finish the reasoning that its prompt has opened. The grammar holds from there on."""

    then: GrammarMatcher
    closing: Sequence[int]
    ends: frozenset[int]  # with which it may not leave without an answer
    matched: int = 0

    def allows(self, token: int) -> bool:
        return token not in self.ends

    def restrict(self, logits: mx.array) -> mx.array:
        bias = np.zeros(logits.shape[-1], np.float32)
        bias[list(self.ends)] = -np.inf
        return logits + mx.array(bias)

    def forced(self) -> int | None:
        return None

    def after(self, token: int) -> GrammarMatcher:
        matched = self.matched + 1 if token == self.closing[self.matched] else int(token == self.closing[0])
        return self.then if matched == len(self.closing) else replace(self, matched=matched)

    take = after
