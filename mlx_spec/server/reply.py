"""Collects the tokens of one reply into blocks of reasoning, answer and tool calls. Every API is written from these."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mlx_spec.formats.parts import Part, PartKind
from mlx_spec.formats.tools import ToolCall
from mlx_spec.server.worker import TokenEvent

NO_CALL = ToolCall("", {}, "")


@dataclass(eq=False)
class Block:
    """A run of reasoning or of answer, or one tool call.

    Attributes:
        kind: Which of those it is.
        index: Its place among the reply's blocks.
        pieces: Its text so far. A call's text is the JSON of its arguments.
        call: The call, if it is one.
        id: A random name, for the APIs that name each block.
    """

    kind: PartKind
    index: int
    pieces: list[str] = field(default_factory=list)
    call: ToolCall = NO_CALL
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEvent(NamedTuple):
    """A block has started, has grown by `text`, or has ended. A block ends before the next one starts."""

    step: Literal["start", "delta", "end"]
    block: Block
    text: str = ""


class ServerReply:
    """One reply, as far as it has been generated.

    Attributes:
        prompt_tokens: The length of its prompt.
        tokens: An event for each of its tokens. Under a limit of 0 tokens, one event ends it all the same.
        blocks: Its blocks, in order.
        hides_reasoning: Whether the reasoning gets no block.
    """

    def __init__(self, prompt_tokens: int) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens: list[TokenEvent] = []
        self.blocks: list[Block] = []
        self.hides_reasoning = False
        self._open_block: Block | None = None

    @property
    def finish_reason(self) -> str | None:
        """None until the reply has ended. Then it is "stop", "length" or "tool_calls"."""
        reason = self.tokens[-1].finish_reason if self.tokens else None
        return "tool_calls" if reason == "stop" and self.blocks_of(PartKind.CALL) else reason

    @property
    def generation_tokens(self) -> int:
        return self.tokens[-1].generation_tokens if self.tokens else 0

    @property
    def cached_tokens(self) -> int:
        return self.tokens[0].stats.cached_tokens if self.tokens else 0

    @property
    def reasoning_tokens(self) -> int:
        return sum(any(part.kind is PartKind.REASONING for part in token.parts) for token in self.tokens)

    def blocks_of(self, kind: PartKind) -> list[Block]:
        return [block for block in self.blocks if block.kind is kind]

    def text_of(self, kind: PartKind) -> str:
        return "".join(block.text for block in self.blocks_of(kind))

    def add(self, tokens: Sequence[TokenEvent]) -> list[BlockEvent]:
        """Take the tokens of one round, and return what they have done to the blocks."""
        self.tokens += tokens
        events: list[BlockEvent] = []
        for token in tokens:
            for part in token.parts:
                if part.kind is not PartKind.REASONING or not self.hides_reasoning:
                    self._add_part(part, events)
        if tokens[-1].finish_reason is not None:
            self._end_block(events)
        return events

    def _add_part(self, part: Part, events: list[BlockEvent]) -> None:
        block = self._open_block
        if block is None or block.kind is not part.kind:
            self._end_block(events)
            block = Block(part.kind, len(self.blocks), call=part.call or NO_CALL)
            self.blocks.append(block)
            self._open_block = block
            events.append(BlockEvent("start", block))
        block.pieces.append(part.text)
        earlier = events.pop().text if events and events[-1].step == "delta" else ""
        events.append(BlockEvent("delta", block, earlier + part.text))
        if part.kind is PartKind.CALL:
            self._end_block(events)

    def _end_block(self, events: list[BlockEvent]) -> None:
        if self._open_block is not None:
            events.append(BlockEvent("end", self._open_block))
        self._open_block = None


def summarize(replies: Sequence[ServerReply]) -> str:
    """Return what the log says about the replies to one request."""
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    cached_tokens = sum(reply.cached_tokens for reply in replies)
    generated = sum(reply.generation_tokens for reply in replies)
    summary = f"prompt of {prompt_tokens} tokens ({cached_tokens} cached), {generated} generated"
    last_tokens = [reply.tokens[-1] for reply in replies if reply.tokens]
    if last_tokens:
        speed = sum(token.generation_tps for token in last_tokens) / len(last_tokens)
        per_pass = sum(token.stats.tokens_per_pass for token in last_tokens) / len(last_tokens)
        summary += f" at {speed:.1f} tok/s, {per_pass:.2f} per pass"
    endings = sorted({reply.finish_reason or "unfinished" for reply in replies})
    return f"{summary}, {', '.join(endings)}"
