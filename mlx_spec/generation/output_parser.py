"""Splits a reply's text into reasoning, answer and tool calls, by the markers that mlx-lm knows for its tokenizer."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.generation.chat_template import ToolSchema
from mlx_spec.generation.stop_strings import start_of_partial_match

# The parser's states, under mlx-lm's names.
ANSWER = "normal"
REASONING = "reasoning"
TOOL = "tool"

OPEN_TAG_REACH = 8  # A think tag counts as open only if it is among this many tokens at the end of the prompt.
# What mlx-lm's tool parsers raise for text that is not a call.
PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, IndexError, SyntaxError)


class ToolCall(NamedTuple):
    """A call that the model wants made. Its result goes back in a message whose `tool_call_id` is this `id`."""

    name: str
    arguments: dict[str, Any]
    id: str


@dataclass
class ParsedOutput:
    """What one piece of a reply adds to each of its parts."""

    answer: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class _Transition(NamedTuple):
    """A marker in the text, and the state that the parser is in after it."""

    marker: str
    state: str


# These are gpt-oss's channels, which mlx-lm leaves in the text.
HARMONY_FROM_ANSWER = [
    _Transition("<|channel|>analysis<|message|>", REASONING),
    _Transition("<|channel|>final<|message|>", ANSWER),
    _Transition("<|start|>assistant", ANSWER),
]
HARMONY_FROM_REASONING = [_Transition("<|end|>", ANSWER)]


def opens_reasoning(tokenizer: TokenizerWrapper, prompt: Sequence[int]) -> bool:
    """Return whether the prompt ends inside a think tag, so that the reply starts with reasoning."""
    if not tokenizer.has_thinking:
        return False
    ending = prompt[-OPEN_TAG_REACH:]
    return tokenizer.rfind_think_start(ending) > tokenizer.rfind_think_end(ending)


def _transitions(tokenizer: TokenizerWrapper, has_tools: bool) -> dict[str, list[_Transition]]:
    """Return the markers that count in each state."""
    table: dict[str, list[_Transition]] = {ANSWER: [], REASONING: [], TOOL: []}
    has_call_marker = False
    for state, pairs in tokenizer.response_transitions.items():
        table[state] = [_Transition(*pair) for pair in pairs]
        if any(transition.state == TOOL for transition in table[state]):
            has_call_marker = True
    table[ANSWER] += [_Transition(marker, ANSWER) for marker in tokenizer.structural_markers]
    if tokenizer.has_thinking:
        table[ANSWER].append(_Transition(tokenizer.think_start, REASONING))
        table[REASONING].append(_Transition(tokenizer.think_end, ANSWER))
    elif _has_harmony_tokens(tokenizer):
        table[ANSWER] += HARMONY_FROM_ANSWER
        table[REASONING] += HARMONY_FROM_REASONING
    if has_tools:
        if not has_call_marker:
            table[ANSWER].append(_Transition(tokenizer.tool_call_start, TOOL))
        table[REASONING].append(_Transition(tokenizer.tool_call_start, TOOL))
        if tokenizer.tool_call_end:
            table[TOOL].append(_Transition(tokenizer.tool_call_end, ANSWER))
    return table


def _has_harmony_tokens(tokenizer: TokenizerWrapper) -> bool:
    return len(tokenizer.encode("<|channel|><|message|>", add_special_tokens=False)) == 2


def _first_transition(text: str, transitions: list[_Transition]) -> _Transition | None:
    """Return the transition whose marker comes first in `text`. Of two that start together, the longer wins."""
    present = [transition for transition in transitions if transition.marker in text]
    return min(present, key=lambda found: (text.find(found.marker), -len(found.marker), found.state), default=None)


class OutputParser:
    """A state machine over the streamed text of one reply. It holds back whatever may turn out to start a marker."""

    def __init__(
        self, tokenizer: TokenizerWrapper, prompt: Sequence[int], tools: list[ToolSchema] | None, follows_schema: bool
    ) -> None:
        """If the reply `follows_schema`, its answer is JSON, in which a marker is only text."""
        self._tokenizer = tokenizer
        self._tools = tools
        self._transitions = _transitions(tokenizer, has_tools=bool(tools))
        self._state = REASONING if opens_reasoning(tokenizer, prompt) else ANSWER
        if follows_schema:
            self._transitions[ANSWER] = []
        elif tokenizer.response_initial_state:
            self._state = tokenizer.response_initial_state
        self._held = ""
        self._call_text = ""
        self._follows_marker = self._state != ANSWER  # The newlines directly after a marker are dropped.
        self._has_answered = False

    def add(self, text: str, is_last: bool) -> ParsedOutput:
        """Take the next piece of the reply. With `is_last`, nothing is held back."""
        text = self._held + text
        output = ParsedOutput()
        while True:
            transitions = self._active_transitions()
            found = _first_transition(text, transitions)
            if found is not None:
                end = text.find(found.marker)
            elif is_last:
                end = len(text)
            else:
                end = start_of_partial_match(text, [transition.marker for transition in transitions])
            if self._state == ANSWER and not self._has_answered and text[:end].strip():
                self._has_answered = True
                continue  # The marker that was found may be plain text now.

            self._take_text(text[:end], output)
            if self._state == TOOL and (found is not None or is_last):
                self._end_call("" if found is None else found.marker, output)
            if found is None:
                self._held = text[end:]
                return output
            text = text[end + len(found.marker) :]
            self._state = found.state
            self._follows_marker = True

    def _active_transitions(self) -> list[_Transition]:
        """Return the markers that count at this point. Once the answer has begun, a think tag is a part of it."""
        transitions = self._transitions.get(self._state, [])
        if self._has_answered and self._tokenizer.has_thinking:
            return [transition for transition in transitions if transition.marker != self._tokenizer.think_start]
        return transitions

    def _take_text(self, text: str, output: ParsedOutput) -> None:
        """Add text that holds no marker to the part that the parser is in. mlx-lm's other states drop their text."""
        if self._state == TOOL:
            self._call_text += text
            return
        if self._follows_marker:
            text = text.lstrip("\n")
        if text:
            self._follows_marker = False
        if self._state == ANSWER:
            output.answer += text
        elif self._state == REASONING:
            output.reasoning += text

    def _end_call(self, end_marker: str, output: ParsedOutput) -> None:
        """Parse the text of a tool call. If it does not parse, it stays in the answer, so that nothing is lost."""
        calls = self._parse_calls(self._call_text)
        output.tool_calls += calls
        if not calls:
            output.answer += self._tokenizer.tool_call_start + self._call_text + end_marker
        self._call_text = ""

    def _parse_calls(self, text: str) -> list[ToolCall]:
        calls = []
        try:
            parsed = self._tokenizer.tool_parser(text, self._tools)
            for call in parsed if isinstance(parsed, list) else [parsed]:
                call_id = call.get("id") or uuid.uuid4().hex[:9]
                calls.append(ToolCall(call["name"], dict(call["arguments"]), call_id))
        except PARSE_ERRORS:
            return []
        return calls
