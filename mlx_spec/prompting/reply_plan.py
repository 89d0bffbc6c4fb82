"""Decides, from a request's prompt and options, how its reply is constrained and parsed."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.errors import ArgumentError
from mlx_spec.formats.grammar import ReplyMatcher, grammar_vocabulary, reply_matcher
from mlx_spec.formats.output_parser import OutputParser
from mlx_spec.formats.reply_format import Opening, ReplyFormat, ReplyRules
from mlx_spec.formats.template_profile import template_profile
from mlx_spec.formats.tools import ToolSet
from mlx_spec.options import ResolvedOptions
from mlx_spec.prompting.chat_template import THINK_TAG_REACH, trailing_think_tags
from mlx_spec.prompting.prompt import ChatTurn, Prompt


@dataclass(frozen=True)
class ReplyPlan:
    """How one reply is constrained and parsed.

    Attributes:
        reply_format: How the model writes it.
        rules: What it may hold.
        eos_ids: The tokens that end it.
        matcher: The state of its grammar before its first token, if it has a grammar.
        control_tokens: The format's markers that this grammar knows as single tokens.
    """

    reply_format: ReplyFormat
    rules: ReplyRules
    eos_ids: frozenset[int]
    matcher: ReplyMatcher | None = None
    control_tokens: Sequence[str] = ()

    def new_parser(self) -> OutputParser:
        return OutputParser(self.reply_format, self.rules, self.control_tokens)


def plan_reply(prompt: Prompt, options: ResolvedOptions) -> ReplyPlan:
    """Return the plan for a reply, or raise an `ArgumentError`."""
    model = options.model
    tokenizer = options.tokenizer
    tools = options.tools
    schema = options.schema
    turn = prompt.turn
    reply_format = template_profile(tokenizer).own_format if turn is None else turn.reply_format
    has_grammar = schema is not None or options.holds_calls
    if has_grammar and tools is not None and not reply_format.can_hold_calls:
        raise ArgumentError(
            f"No grammar can hold the tool calls of {model.name} after this prompt. Give messages in its place."
        )
    continues_thought = turn is not None and turn.continues_thought
    opening = Opening.IN_REASONING if continues_thought else _opening(tokenizer, prompt.tokens, turn, tools)
    rules = ReplyRules(opening, tools, schema, has_grammar, continues_thought)

    eos_ids = frozenset(tokenizer.eos_token_ids)
    if prompt.gap is not None:
        eos_ids |= prompt.gap.end_ids
    if tools is not None:
        encoded = [tokenizer.encode(text, add_special_tokens=False) for text in reply_format.end_tokens]
        eos_ids |= {tokens[0] for tokens in encoded if len(tokens) == 1}
    if not has_grammar:
        return ReplyPlan(reply_format, rules, eos_ids)

    vocabulary = grammar_vocabulary(tokenizer, model.vocab_size, eos_ids)
    matcher = reply_matcher(vocabulary, reply_format, rules)
    if turn is not None and schema is not None and not rules.must_call:
        matcher = _after_prefill(matcher, vocabulary.tokenizer.tokenize_str(turn.prefill.lstrip()))
    markers = [each.marker for transitions in reply_format.transitions(rules).values() for each in transitions]
    all_markers = " ".join([*markers, *reply_format.other_markers])
    control_tokens = [token for token in vocabulary.control_tokens if token in all_markers]
    return ReplyPlan(reply_format, rules, eos_ids, matcher, control_tokens)


def _opening(tokenizer: TokenizerWrapper, prompt: list[int], turn: ChatTurn | None, tools: ToolSet | None) -> Opening:
    if turn is not None and turn.prefill:
        return Opening.IN_ANSWER
    if tokenizer.has_thinking:
        ending = _after_last_turn(tokenizer, prompt) if turn is None else trailing_think_tags(tokenizer, prompt)
        end = tokenizer.rfind_think_end(ending)
        if tokenizer.rfind_think_start(ending) > end:
            return Opening.IN_REASONING
        if end >= 0 or (turn is not None and not turn.may_think):
            return Opening.BEFORE_ANSWER
    # The caller of a plain completion with a schema parses its whole text, so that must not begin with a thought.
    return Opening.BEFORE_ANSWER if turn is None and tools is None else Opening.MAY_THINK


def _after_last_turn(tokenizer: TokenizerWrapper, prompt: list[int]) -> list[int]:
    """Return the last tokens of a caller's own prompt, but none from a turn that has ended."""
    ending = prompt[-THINK_TAG_REACH:]
    turn_ends = [index for index, token in enumerate(ending) if token in tokenizer.eos_token_ids]
    return ending[max(turn_ends, default=-1) + 1 :]


def _after_prefill(matcher: ReplyMatcher, tokens: list[int]) -> ReplyMatcher:
    for token in tokens:
        successor = matcher.after(token)
        if successor is None:
            raise ArgumentError(
                "The reply would continue the last message, which is the assistant's, but that does not start as the "
                "JSON schema demands. Remove that message, or add a user's message after it."
            )
        matcher = successor
    return matcher
