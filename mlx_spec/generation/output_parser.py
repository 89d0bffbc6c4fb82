"""Sorts a reply's text into reasoning, answer and tool calls, by the markers that mlx-lm knows for its tokenizer."""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

ANSWER, REASONING, TOOL = "normal", "reasoning", "tool"  # mlx-lm's names
# gpt-oss's channels, which mlx-lm leaves in the text.
HARMONY = {
    ANSWER: [("<|channel|>analysis<|message|>", REASONING), ("<|channel|>final<|message|>", ANSWER)],
    REASONING: [("<|end|>", ANSWER)],
}
OPEN_TAG_REACH = 8  # tokens from the end of a prompt


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str


class ParsedOutput(NamedTuple):
    answer: str
    reasoning: str
    tool_calls: list[ToolCall]


def opens_reasoning(tokenizer: Any, prompt: Sequence[int]) -> bool:
    end = prompt[-OPEN_TAG_REACH:]
    return bool(tokenizer.has_thinking) and tokenizer.rfind_think_start(end) > tokenizer.rfind_think_end(end)


def _transitions(tokenizer: Any, has_tools: bool) -> dict[str, list[tuple[str, str]]]:
    edges = {state: list(pairs) for state, pairs in tokenizer.response_transitions.items()}
    starts_calls = any(state == TOOL for pairs in edges.values() for _, state in pairs)
    answer, reasoning, tool = (edges.setdefault(state, []) for state in (ANSWER, REASONING, TOOL))
    answer += [(marker, ANSWER) for marker in tokenizer.structural_markers]
    if tokenizer.has_thinking:
        answer.append((tokenizer.think_start, REASONING))
        reasoning.append((tokenizer.think_end, ANSWER))
    elif len(tokenizer.encode("<|channel|><|message|>", add_special_tokens=False)) == 2:
        answer += [*HARMONY[ANSWER], ("<|start|>assistant", ANSWER)]
        reasoning += HARMONY[REASONING]
    if has_tools:
        answer += [] if starts_calls else [(tokenizer.tool_call_start, TOOL)]
        reasoning.append((tokenizer.tool_call_start, TOOL))
        tool += [(tokenizer.tool_call_end, ANSWER)] if tokenizer.tool_call_end else []
    return edges


class OutputParser:
    """It holds back whatever may turn out to start a marker. With `plain`, the answer has no markers."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], tools: list[Any] | None, plain: bool) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._edges = {**_transitions(tokenizer, bool(tools)), **({ANSWER: []} if plain else {})}
        self._state = REASONING if opens_reasoning(tokenizer, prompt) else ANSWER
        if not plain:
            self._state = tokenizer.response_initial_state or self._state
        self._held, self._call, self._trims = "", "", self._state != ANSWER
        self._has_answered = False

    def add(self, text: str, is_last: bool) -> ParsedOutput:
        text, self._held = self._held + text, ""
        pieces, calls = {ANSWER: "", REASONING: ""}, list[ToolCall]()
        while True:
            edges = self._open_edges()
            found = min(((text.find(m), -len(m), state) for m, state in edges if m in text), default=None)
            end = len(text) if found is None else found[0]
            if found is None and not is_last:
                reach = range(max(0, end - max((len(marker) for marker, _ in edges), default=0)), end)
                end = next((i for i in reach if any(marker.startswith(text[i:]) for marker, _ in edges)), end)
            if self._state == ANSWER and not self._has_answered and text[:end].strip():
                self._has_answered = True
                continue  # the marker that was found may now be plain text
            if self._state == TOOL:
                self._call += text[:end]
            elif piece := text[:end].lstrip("\n") if self._trims else text[:end]:
                pieces[self._state], self._trims = pieces.get(self._state, "") + piece, False
            if self._state == TOOL and (found is not None or is_last):
                parsed, raw, self._call = self._parse(self._call), self._call, ""
                calls += parsed
                if not parsed:  # it is not lost
                    pieces[ANSWER] += self._tokenizer.tool_call_start + raw + text[end:][: -found[1] if found else 0]
            if found is None:
                self._held = text[end:]
                return ParsedOutput(pieces[ANSWER], pieces[REASONING], calls)
            text, self._state, self._trims = text[end - found[1] :], found[2], True

    def _open_edges(self) -> list[tuple[str, str]]:
        """Return the markers that count at this point. Once the answer has begun, a think tag is a part of it."""
        edges = self._edges.get(self._state, [])
        if self._has_answered and self._tokenizer.has_thinking:
            return [edge for edge in edges if edge[0] != self._tokenizer.think_start]
        return edges

    def _parse(self, text: str) -> list[ToolCall]:
        try:
            parsed = self._tokenizer.tool_parser(text, self._tools)
            return [
                ToolCall(call["name"], dict(call["arguments"]), call.get("id") or uuid.uuid4().hex[:9])
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except (ValueError, TypeError, KeyError, AttributeError, IndexError, SyntaxError):
            return []
