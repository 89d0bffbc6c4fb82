"""Holds a reply to its JSON schema and its tools, by means of llguidance."""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import llguidance.hf
import mlx.core as mx
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.errors import ArgumentError, MlxSpecError, first_line
from mlx_spec.formats.json_schema import prepared_schema
from mlx_spec.formats.lark import GrammarWriter
from mlx_spec.formats.reply_format import ReplyFormat, ReplyRules
from mlx_spec.formats.schema_rewrites import locate_refusal
from mlx_spec.formats.tools import Tool

# Each optional property of an object takes four items, and the default allows 2,000.
PARSER_LIMITS = LLParserLimits(max_items_in_row=20_000)
SCHEMA_ERRORS = (ValueError, TypeError, RecursionError)  # what writing the grammar for a bad schema raises


@dataclass(frozen=True)
class GrammarVocabulary:
    """A tokenizer as llguidance sees it.

    Attributes:
        tokenizer: llguidance's own.
        control_tokens: The ids of the tokens that it does not take for text, by their spelling.
        free_token: The id that stands for free text in a grammar. No model can write it.
        eos_ids: The tokens that end a reply.
        tag_spellings: For the token of each think tag and call tag, ordinary tokens that spell the same text.
    """

    tokenizer: LLTokenizer
    control_tokens: dict[str, int]
    free_token: int
    eos_ids: frozenset[int]
    tag_spellings: dict[int, list[int]]

    def new_writer(self) -> GrammarWriter:
        return GrammarWriter(self.control_tokens, self.free_token)

    def compile(self, grammar: str) -> "ReplyMatcher":
        """Return the matcher at the start of a text, or raise a `ValueError` if llguidance refuses the grammar."""
        matcher = LLMatcher(self.tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=PARSER_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(_reason(matcher))
        return ReplyMatcher(matcher, self)


# Making one of llguidance's tokenizers takes a second, so they are kept for as long as Hugging Face's tokenizer lives.
_vocabularies: WeakKeyDictionary[object, dict[tuple[int, frozenset[int]], GrammarVocabulary]] = WeakKeyDictionary()


def grammar_vocabulary(tokenizer: TokenizerWrapper, vocab_size: int, eos_ids: frozenset[int]) -> GrammarVocabulary:
    made = _vocabularies.setdefault(tokenizer._tokenizer, {})
    if (vocab_size, eos_ids) not in made:
        free_token = max(vocab_size, len(tokenizer))
        try:
            converted = llguidance.hf.from_tokenizer(tokenizer._tokenizer, free_token + 1, sorted(eos_ids))
        except ValueError as error:
            advice = "Leave out the JSON schema, and any strict or required tool"
            raise ArgumentError(f"This tokenizer cannot follow a grammar ({first_line(error)}). {advice}.") from error
        added = tokenizer.get_added_vocab()
        control_tokens = {text: token for text, token in added.items() if converted.is_special_token(token)}
        spellings = {}
        for tag in (tokenizer.think_start, tokenizer.think_end, tokenizer.tool_call_start, tokenizer.tool_call_end):
            if tag in control_tokens:
                spellings[control_tokens[tag]] = [token for letter in tag for token in converted.tokenize_str(letter)]
        made[vocab_size, eos_ids] = GrammarVocabulary(converted, control_tokens, free_token, eos_ids, spellings)
    return made[vocab_size, eos_ids]


def reply_matcher(vocabulary: GrammarVocabulary, reply_format: ReplyFormat, rules: ReplyRules) -> "ReplyMatcher":
    """Return the matcher at the start of a reply that follows `rules`, or raise an `ArgumentError`."""
    writer = vocabulary.new_writer()
    try:
        call = None
        if rules.tools is not None:
            tools = [_enforceable(vocabulary, reply_format, tool) for tool in rules.tools.allowed.values()]
            call = writer.either(reply_format.call_grammar(writer, tool) for tool in tools)
        return vocabulary.compile(writer.grammar(reply_format.reply_grammar(writer, rules, call)))
    except ArgumentError:
        raise
    except SCHEMA_ERRORS as error:
        subject = "The tools' schemas" if rules.schema is None else "The JSON schema"
        reason = locate_refusal(rules.schema or {}, first_line(error))
        raise ArgumentError(f"{subject} cannot be enforced: {reason}. Change or remove that part.") from error


def _enforceable(vocabulary: GrammarVocabulary, reply_format: ReplyFormat, tool: Tool) -> Tool:
    """Return the tool with the schema to compile. One that is not strict may end up with any object as arguments."""
    parameters = {}
    try:
        parameters = prepared_schema({"type": "object", **tool.parameters})
        if parameters.get("properties") == {} and not parameters.get("required"):
            parameters.setdefault("additionalProperties", False)
        prepared = tool._replace(parameters=parameters)
        writer = vocabulary.new_writer()
        vocabulary.compile(writer.grammar(reply_format.call_grammar(writer, prepared)))
    except SCHEMA_ERRORS as error:
        if not tool.is_strict:
            return tool._replace(parameters={"type": "object"})
        reason = locate_refusal(parameters, first_line(error))
        raise ArgumentError(
            f"The schema of the tool {tool.name!r} cannot be enforced: {reason}. "
            "Change that part, or do not make the tool strict."
        ) from error
    return prepared


def _reason(matcher: LLMatcher) -> str:
    """Return the cause in llguidance's error, without its place in a grammar that the user has never seen."""
    if "NoExtensionBias" in matcher.get_error():
        return "no JSON value satisfies it, as when a $ref leads only to itself"
    return first_line(ValueError(matcher.get_error().rpartition("failed to compile JSON schema: ")[2]))


class ReplyMatcher:
    """A `GrammarMatcher` over llguidance's.

    It remembers the successors that the tree builder has visited, so that accepting a path computes no mask again.

    Where the grammar has free text, any token is allowed. Only the first of them is passed to llguidance, as the free
    token. The matcher then stays the same until a token comes that the grammar itself expects.

    A model writes a tag such as `</tool_call>` as one token even within a string, where llguidance forbids control
    tokens. There the token is allowed too, and llguidance is given its spelling.
    """

    def __init__(self, matcher: LLMatcher, vocabulary: GrammarVocabulary, is_after_free_token: bool = False) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._is_after_free_token = is_after_free_token
        self._successors: dict[int, ReplyMatcher] = {}

    @cached_property
    def _bitmask(self) -> bytes:
        """One bit for each token, which is set if the grammar expects that token."""
        return self._matcher.compute_bitmask()

    def _expects(self, token: int) -> bool:
        byte, bit = divmod(token, 8)
        return self._bitmask[byte] & (1 << bit) != 0

    @cached_property
    def _is_in_free_text(self) -> bool:
        return self._expects(self._vocabulary.free_token)

    @cached_property
    def _tags_as_text(self) -> list[int]:
        """The tokens of the tags whose text may come next."""
        tokens = []
        for token, spelling in self._vocabulary.tag_spellings.items():
            may_begin = self._expects(spelling[0]) and not self._expects(token)
            if may_begin and self._matcher.validate_tokens(spelling) == len(spelling):
                tokens.append(token)
        return tokens

    @cached_property
    def allows_all(self) -> bool:
        return self._is_in_free_text and all(map(self._expects, self._vocabulary.eos_ids))

    def allows(self, token: int) -> bool:
        if self._expects(token):
            return True
        return token not in self._vocabulary.eos_ids if self._is_in_free_text else token in self._tags_as_text

    def restrict(self, logits: mx.array) -> mx.array:
        if self.allows_all:
            return logits
        if self._is_in_free_text:
            bias = np.zeros(logits.shape[-1], np.float32)
            bias[list(self._vocabulary.eos_ids)] = -np.inf
        else:
            allowed = np.unpackbits(np.frombuffer(self._bitmask, np.uint8), count=logits.shape[-1], bitorder="little")
            bias = np.where(allowed, np.float32(0), np.float32(-np.inf))
            bias[self._tags_as_text] = 0
        return logits + mx.array(bias)

    def forced(self) -> int | None:
        forced_tokens = [] if self._is_in_free_text else self._matcher.compute_ff_tokens()
        return forced_tokens[0] if forced_tokens else None

    def after(self, token: int) -> "ReplyMatcher | None":
        successor = self._successor(token)
        return None if successor._matcher.is_error() else successor

    def take(self, token: int) -> "ReplyMatcher":
        successor = self._successor(token)
        self._successors = {}
        # Computing the mask can itself fail, so that is done before the matcher is asked for errors.
        if not successor._bitmask or successor._matcher.is_error():
            if not self.allows(token):
                raise MlxSpecError(
                    "Every token that the schema allows next is banned. Check logit_bias and the sampler."
                )
            raise MlxSpecError(f"The JSON schema could not be followed: {_reason(successor._matcher)}. Simplify it.")
        return successor

    def _successor(self, token: int) -> "ReplyMatcher":
        is_free = self._is_in_free_text and not self._expects(token)
        if is_free and self._is_after_free_token:
            return self
        if is_free:
            token = self._vocabulary.free_token
        if token not in self._successors:
            matcher = self._matcher.deep_copy()
            spellings = self._vocabulary.tag_spellings
            matcher.consume_tokens(spellings[token] if token in spellings and token in self._tags_as_text else [token])
            self._successors[token] = ReplyMatcher(matcher, self._vocabulary, is_after_free_token=is_free)
        return self._successors[token]
