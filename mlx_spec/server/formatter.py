"""A reply's events in OpenAI's format, whole or as the chunks of a stream."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from mlx_spec.server.worker import Event

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Answer:
    def __init__(self, model: str, tokenizer: Any, prompt_tokens: int, is_chat: bool) -> None:
        self._tokenizer, self._prompt_tokens, self._is_chat = tokenizer, prompt_tokens, is_chat
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._tokens = self._drafted = self._reasoned = self._cached = self._calls = self._offset = 0

    def whole(self, events: Sequence[Event]) -> dict[str, Any]:
        choice = self._choice(events, "message")
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice], "usage": self._usage()}

    def chunk(self, events: Sequence[Event] | None) -> dict[str, Any]:
        """Of these events, or else the last chunk, with the usage."""
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        if events is None:
            return {**head, "choices": [], "usage": self._usage()}
        return {**head, "choices": [self._choice(events, "delta")]}

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._drafted,
                "reasoning_tokens": self._reasoned,
            },
        }

    def _choice(self, events: Sequence[Event], key: str) -> dict[str, Any]:
        text = (
            {key: self._message(events, key == "delta")} if self._is_chat else {"text": "".join(e.text for e in events)}
        )
        self._tokens, self._cached = self._tokens + len(events), events[-1].cached_tokens
        self._drafted += sum(event.from_draft for event in events)
        self._reasoned += sum(bool(event.reasoning) for event in events)
        reason = "tool_calls" if self._calls and events[-1].finish_reason == "stop" else events[-1].finish_reason
        return {"index": 0, **text, "logprobs": self._logprobs(events), "finish_reason": reason}

    def _message(self, events: Sequence[Event], is_delta: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if not self._tokens else {}
        message["content"] = "".join(event.answer for event in events)
        if reasoning := "".join(event.reasoning for event in events):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # clients know one name or the other
        for call in (call for event in events for call in event.tool_calls):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            place = {"index": self._calls} if is_delta else {}
            message.setdefault("tool_calls", []).append(
                {**place, "id": call.id, "type": "function", "function": function}
            )
            message["content"], self._calls = message["content"] or None, self._calls + 1
        return message

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._tokenizer.decode([token])
        whole = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB, "bytes": whole}

    def _logprobs(self, events: Sequence[Event]) -> dict[str, Any] | None:
        if not events[0].logprobs:
            return None
        rows = [[self._entry(*pair) for pair in event.logprobs] for event in events]
        if self._is_chat:
            return {"content": [{**own, "top_logprobs": best} for own, *best in rows]}
        offsets = []
        for event in events:
            offsets.append(self._offset)
            self._offset += len(event.text)
        return {
            "tokens": [row[0]["token"] for row in rows],
            "token_logprobs": [row[0]["logprob"] for row in rows],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in reversed(row)} for row in rows],
            "text_offset": offsets,
        }
