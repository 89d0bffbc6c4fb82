"""The base class of the formats, and what a format is told about one reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from mlx_spec.formats.cursor import Cursor, Reading
from mlx_spec.formats.lark import ANY_TEXT, GrammarWriter
from mlx_spec.formats.parts import PendingCall
from mlx_spec.formats.tools import JsonSchema, Tool, ToolSchema, ToolSet

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

Message = dict[str, Any]  # a JSON object in OpenAI's format

# The parser's states, under mlx-lm's names. A format may have further states, whose text is dropped.
ANSWER = "normal"
REASONING = "reasoning"
TOOL = "tool"


class Transition(NamedTuple):
    """A marker in the text, and the state that the parser is in after it.

    A marker that `opens_reply` counts only before the answer has any text. After that it is a part of the answer.
    One that `is_bare` begins a call before which the model has left out the format's own marker.
    """

    marker: str
    state: str
    opens_reply: bool = False
    is_bare: bool = False


class Opening(Enum):
    """The state in which a reply starts, as the end of its prompt decides."""

    IN_REASONING = auto()
    MAY_THINK = auto()
    BEFORE_ANSWER = auto()
    IN_ANSWER = auto()  # The prompt ends with the start of the answer, which is called a prefill.


@dataclass(frozen=True)
class ReplyRules:
    """What one reply may hold.

    Attributes:
        opening: Where it starts.
        tools: The tools that it may call, if any.
        schema: The JSON schema that its answer follows, if any.
        has_grammar: Whether a grammar holds it to these rules. Its markers are then exactly the grammar's.
        continues_thought: Whether its reasoning goes on from text of the caller's, so that its first newlines count.
    """

    opening: Opening
    tools: ToolSet | None = None
    schema: JsonSchema | None = None
    has_grammar: bool = False
    continues_thought: bool = False

    @property
    def must_call(self) -> bool:
        return self.tools is not None and self.tools.is_required


class ReplyFormat:
    """How a family of models writes a reply. Reasoning stands between the think tags that mlx-lm knows.

    A subclass says how a tool call is written.

    Attributes:
        call_start: The marker with which a call begins.
        other_markers: The further markers within a call that may be single tokens.
        end_tokens: Tokens after which the model waits for a tool's result. Not every config lists them as EOS tokens.
        allows_parallel_calls: Whether one message can have several calls.
        can_hold_calls: Whether a grammar can constrain its calls, which takes an implementation of `call_grammar`.
        calls_template: Jinja that writes the calls of a `message`, for a chat template that leaves them out.
    """

    call_start = ""
    other_markers: Sequence[str] = ()
    end_tokens: Sequence[str] = ()
    allows_parallel_calls = True
    can_hold_calls = True
    calls_template: str | None = None

    def __init__(self, tokenizer: "TokenizerWrapper") -> None:
        self.think_start: str | None = tokenizer.think_start
        self.think_end: str | None = tokenizer.think_end
        self.initial_state: str = tokenizer.response_initial_state or ANSWER
        self._mlx_lm_transitions: dict[str, list[tuple[str, str]]] = tokenizer.response_transitions
        self._dropped_markers: Sequence[str] = tokenizer.structural_markers

    def fit_history(self, messages: list[Message], tools: list[ToolSchema] | None) -> list[Message]:
        """Return the messages as this family's chat template needs them. They must not be changed in place."""
        return messages

    def tool_variables(self, tools: list[ToolSchema]) -> dict[str, Any]:
        """Return the variables through which this family's chat template is given the tools."""
        return {"tools": [self.fit_tool(tool) for tool in tools]}

    def fit_tool(self, tool: ToolSchema) -> ToolSchema:
        """Return a tool as this family's chat template needs it."""
        return tool

    def transitions(self, rules: ReplyRules) -> dict[str, list[Transition]]:
        """Return the markers that count in each state."""
        table: dict[str, list[Transition]] = {ANSWER: [], REASONING: []}
        for state, pairs in self._mlx_lm_transitions.items():
            table[state] = [Transition(*pair) for pair in pairs]
        table[ANSWER] += [Transition(marker, ANSWER) for marker in self._dropped_markers]
        if self.think_start is not None and self.think_end is not None:
            table[ANSWER].append(Transition(self.think_start, REASONING, opens_reply=True))
            table[REASONING].append(Transition(self.think_end, ANSWER))
        for transition in self.call_transitions(rules):
            table[ANSWER].append(transition)
            # A grammar makes the model end its reasoning before a real call.
            if not transition.opens_reply and not transition.is_bare and not rules.has_grammar:
                table[REASONING].append(transition)
        return table

    def call_transitions(self, rules: ReplyRules) -> list[Transition]:
        return [Transition(self.call_start, TOOL)]

    def read_call(self, cursor: Cursor, call: PendingCall) -> Reading[None]:
        """Read a call from its first marker on, and pass it to `call`. Raise `MalformedCall` if it is not one."""
        raise NotImplementedError

    def call_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        """Return the expression for a call of `tool`, from after `call_start`.

        Raises:
            ValueError: If the tool's schema cannot be enforced in this format.
        """
        raise NotImplementedError

    def reply_grammar(self, writer: GrammarWriter, rules: ReplyRules, call: str | None) -> str:
        """Return the expression for a whole reply. `call` matches what `call_grammar` gives for any of the tools."""
        is_free = rules.schema is None and not rules.must_call
        options = []
        if rules.schema is not None and not rules.must_call:
            options.append(writer.json(rules.schema))
        if call is not None:
            options.append(self.text_with_calls(writer, rules, call) if is_free else self.calls(writer, rules, call))
        answer = writer.either(options)
        if self.think_start is None or self.think_end is None:
            return answer

        end = writer.literal(self.think_end)
        text = writer.free_text
        if not is_free:
            thought = f"{text} {end} /\\n{{1,2}}/? {answer}"
        elif writer.starts_with_control_token(self.call_start):
            # The reply may end in its reasoning, which keeps sampling quick, but not once that has drafted a call.
            thought = f"{text} (({writer.literal(self.call_start)} {text})* {end} {answer})?"
        else:
            thought = f"{text} ({end} {answer})?"
        if rules.opening is Opening.IN_REASONING:
            return thought
        if rules.opening is Opening.MAY_THINK:
            return f"{writer.literal(self.think_start)} {thought} | {answer}"
        return answer

    def calls(self, writer: GrammarWriter, rules: ReplyRules, call: str) -> str:
        """Return the expression for an answer that consists of calls."""
        one_call = f"{writer.literal(self.call_start)} {call}"
        if self.allows_parallel_calls and rules.tools is not None and rules.tools.allows_parallel:
            return f'{one_call} ("\\n"? {one_call})*'
        return one_call

    def text_with_calls(self, writer: GrammarWriter, rules: ReplyRules, call: str) -> str:
        """Return the expression for an answer of free text, in which the model may call tools."""
        start = writer.literal(self.call_start)
        if writer.starts_with_control_token(self.call_start):
            return f"{writer.free_text} ({start} {call} {writer.free_text})*"
        text_and_start = writer.rule(f"{ANY_TEXT} {start}", "[lazy]")
        return f"({text_and_start} {call})* {ANY_TEXT}"


def end_call(cursor: Cursor, end_marker: str, next_call: Sequence[str] = (), is_bare: bool = False) -> Reading[None]:
    """Read the marker that ends a call.

    A model may leave it out at the end of its reply, before `next_call`, and after any call that `is_bare`.
    """
    mark = cursor.mark()
    yield from cursor.skip_space()
    if is_bare:
        if not (yield from cursor.accept(end_marker)):
            cursor.rewind(mark)
    elif not (yield from cursor.at_end()) and not (yield from cursor.peek(*next_call)):
        yield from cursor.expect(end_marker)


def bare_call_transitions(first_text: str) -> list[Transition]:
    """Return the transitions for a call that begins with `first_text`, at the start of a line."""
    at_start = Transition(first_text, TOOL, opens_reply=True, is_bare=True)
    return [at_start, Transition(f"\n{first_text}", TOOL, is_bare=True)]
