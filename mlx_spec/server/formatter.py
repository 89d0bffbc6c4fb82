"""Writes a reply's tokens in OpenAI's format, either whole or as the chunks of a stream."""

import json
import time
import uuid
from collections.abc import Sequence

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_spec.generation.output_parser import ToolCall
from mlx_spec.server.worker import TokenEvent, TokenLogprob

MIN_LOGPROB = -9999.0  # This stands in for minus infinity and NaN, which JSON lacks.
REPLACEMENT_CHARACTER = "\ufffd"  # A token that holds only part of a character decodes to this.

JsonObject = dict[str, object]


class CompletionFormatter:
    """Formats one reply, and counts its usage. Call `whole` once, or else `chunk` for each round in order."""

    def __init__(self, model_name: str, tokenizer: TokenizerWrapper, prompt_tokens: int, is_chat: bool) -> None:
        self._tokenizer = tokenizer
        self._is_chat = is_chat
        id_prefix = "chatcmpl" if is_chat else "cmpl"
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._prompt_tokens = prompt_tokens
        self._cached_tokens = 0
        # These count what has been formatted so far.
        self._completion_tokens = 0
        self._accepted_draft_tokens = 0
        self._reasoning_tokens = 0
        self._tool_call_count = 0
        self._text_offset = 0

    def whole(self, events: Sequence[TokenEvent]) -> JsonObject:
        """Return the response for all the events of a reply that is not streamed."""
        choice = self._choice(events, is_delta=False)
        object_type = "chat.completion" if self._is_chat else "text_completion"
        return {**self._common_fields, "object": object_type, "choices": [choice], "usage": self._usage()}

    def chunk(self, events: Sequence[TokenEvent]) -> JsonObject:
        """Return the stream's chunk for the events of one round."""
        return {**self._chunk_fields(), "choices": [self._choice(events, is_delta=True)]}

    def usage_chunk(self) -> JsonObject:
        """Return the stream's last chunk, which has the usage and no choices."""
        return {**self._chunk_fields(), "choices": [], "usage": self._usage()}

    def _chunk_fields(self) -> JsonObject:
        object_type = "chat.completion.chunk" if self._is_chat else "text_completion"
        return {**self._common_fields, "object": object_type}

    def _usage(self) -> JsonObject:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._accepted_draft_tokens,
                "reasoning_tokens": self._reasoning_tokens,
            },
        }

    def _choice(self, events: Sequence[TokenEvent], is_delta: bool) -> JsonObject:
        """Return the entry of `choices` for `events`, and add them to the usage."""
        choice: JsonObject = {"index": 0}
        if self._is_chat:
            key = "delta" if is_delta else "message"
            choice[key] = self._message(events, is_delta)
        else:
            choice["text"] = "".join(event.text for event in events)
        choice["logprobs"] = self._logprobs(events)
        finish_reason = events[-1].finish_reason
        if finish_reason == "stop" and self._tool_call_count > 0:
            finish_reason = "tool_calls"
        choice["finish_reason"] = finish_reason
        self._add_to_usage(events)
        return choice

    def _add_to_usage(self, events: Sequence[TokenEvent]) -> None:
        self._cached_tokens = events[-1].cached_tokens
        self._completion_tokens += len(events)
        for event in events:
            if event.from_draft:
                self._accepted_draft_tokens += 1
            if event.reasoning:
                self._reasoning_tokens += 1

    def _message(self, events: Sequence[TokenEvent], is_delta: bool) -> JsonObject:
        """Return the assistant's message, or in a stream the part of it that `events` add."""
        message: JsonObject = {}
        if self._completion_tokens == 0:  # In a stream, only the first chunk names the role.
            message["role"] = "assistant"
        content = "".join(event.answer for event in events)
        message["content"] = content
        reasoning = "".join(event.reasoning for event in events)
        if reasoning:  # Some clients know one of these names, and some the other.
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
        tool_calls = []
        for event in events:
            for call in event.tool_calls:
                tool_calls.append(self._next_tool_call(call, is_delta))
        if tool_calls:
            message["tool_calls"] = tool_calls
            if not content:
                message["content"] = None
        return message

    def _next_tool_call(self, call: ToolCall, is_delta: bool) -> JsonObject:
        """Return the entry of `tool_calls` for `call`. In a stream it has the call's index within the whole reply."""
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        entry: JsonObject = {"id": call.id, "type": "function", "function": function}
        if is_delta:
            entry = {"index": self._tool_call_count, **entry}
        self._tool_call_count += 1
        return entry

    def _logprobs(self, events: Sequence[TokenEvent]) -> JsonObject | None:
        if not events[0].logprobs:
            return None
        return self._chat_logprobs(events) if self._is_chat else self._text_logprobs(events)

    def _chat_logprobs(self, events: Sequence[TokenEvent]) -> JsonObject:
        content = []
        for event in events:
            sampled, *likeliest = [self._chat_logprob(entry) for entry in event.logprobs]
            content.append({**sampled, "top_logprobs": likeliest})
        return {"content": content}

    def _chat_logprob(self, entry: TokenLogprob) -> JsonObject:
        text = self._tokenizer.decode([entry.token])
        text_bytes = None if REPLACEMENT_CHARACTER in text else list(text.encode())
        return {"token": text, "logprob": _finite(entry.logprob), "bytes": text_bytes}

    def _text_logprobs(self, events: Sequence[TokenEvent]) -> JsonObject:
        """Return the log-probabilities in the format of `/v1/completions`, whose top ones include the sampled token."""
        tokens = []
        token_logprobs = []
        top_logprobs = []
        text_offsets = []
        for event in events:
            decoded = [(self._tokenizer.decode([token]), _finite(logprob)) for token, logprob in event.logprobs]
            sampled_text, sampled_logprob = decoded[0]
            tokens.append(sampled_text)
            token_logprobs.append(sampled_logprob)
            top_logprobs.append(dict(reversed(decoded)))  # Of two tokens with the same text, the earlier one is kept.
            text_offsets.append(self._text_offset)
            self._text_offset += len(event.text)
        return {
            "tokens": tokens,
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": text_offsets,
        }


def _finite(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB
