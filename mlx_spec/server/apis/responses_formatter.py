"""Writes a reply as OpenAI's Responses API does. Each block of the reply is one output item."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from mlx_spec.server.apis.base import Formatter, JsonObject, named_event
from mlx_spec.server.errors import APIError
from mlx_spec.server.reply import Block, BlockEvent, ServerReply
from mlx_spec.server.worker import TokenEvent

ID_PREFIXES = {"reasoning": "rs", "answer": "msg", "call": "fc"}


class ClientTool(NamedTuple):
    """A tool as the client knows it. One that `is_custom` takes free text in place of JSON."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ResponsesFormatter(Formatter):
    def __init__(
        self, model_name: str, replies: list[ServerReply], tools: Mapping[str, ClientTool], settings: JsonObject
    ) -> None:
        """`tools` are listed by the names that the model knows. The response repeats the request's `settings`."""
        super().__init__(model_name, replies)
        (self._reply,) = replies
        self._tools = tools
        self._settings = settings
        self._sequence_numbers = count()

    def whole(self) -> JsonObject:
        return self._ended_response()

    def opening(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def update(self, index: int, tokens: Sequence[TokenEvent]) -> str:
        return "".join(map(self._block_events, self._reply.add(tokens)))

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response("in_progress"))  # Codex ignores comments.

    def closing(self) -> str:
        response = self._ended_response()
        return self._event(response["status"], response=response)

    def failure(self, error: APIError) -> str:
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        return self._event("failed", response=self._response("failed", error={"code": code, "message": error.message}))

    def _event(self, name: str, /, **fields: object) -> str:
        return named_event({"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields})

    def _response(self, status: str, **fields: object) -> JsonObject:
        names = {"id": f"resp_{self.id}", "object": "response", "created_at": self.created, "model": self.model_name}
        empty: JsonObject = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return {**names, "status": status, **empty, **fields, **self._settings, "store": False}

    def _ended_response(self) -> JsonObject:
        reply = self._reply
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + len(reply.tokens),
        }
        output = [self._item(block, is_empty=False) for block in reply.blocks]
        if reply.finish_reason != "length":
            return self._response("completed", output=output, usage=usage)
        details = {"reason": "max_output_tokens"}
        return self._response("incomplete", output=output, usage=usage, incomplete_details=details)

    def _tool_of(self, block: Block) -> ClientTool:
        return self._tools.get(block.call.name, ClientTool(block.call.name))

    def _item(self, block: Block, is_empty: bool) -> JsonObject:
        """Return a block's item, or with `is_empty` the item that starts it in a stream."""
        is_cut = block.kind != "call" and self._reply.finish_reason == "length" and block is self._reply.blocks[-1]
        status = "incomplete" if is_cut else "completed"
        item: JsonObject = {"id": _item_id(block), "status": "in_progress" if is_empty else status}
        content = [] if is_empty else [_content_part(block, block.text)]
        if block.kind == "answer":
            return {"type": "message", **item, "role": "assistant", "content": content}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        tool = self._tool_of(block)
        item |= {"call_id": block.call.id, "name": tool.name}
        if tool.namespace is not None:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return {"type": "custom_tool_call", **item, "input": "" if is_empty else _custom_input(block)}
        return {"type": "function_call", **item, "arguments": "" if is_empty else block.text}

    def _block_events(self, event: BlockEvent) -> str:
        block = event.block
        if event.step == "start":
            added = self._event("output_item.added", output_index=block.index, item=self._item(block, is_empty=True))
            return added + self._content_events(event)
        events = self._content_events(event)
        if event.step == "end":
            events += self._event("output_item.done", output_index=block.index, item=self._item(block, is_empty=False))
        return events

    def _content_events(self, event: BlockEvent) -> str:
        block = event.block
        place: JsonObject = {"item_id": _item_id(block), "output_index": block.index}
        if block.kind == "call":
            tool = self._tool_of(block)
            if event.step == "start" or tool.is_custom:  # A custom tool's input comes whole, with the finished item.
                return ""
            if event.step == "delta":
                return self._event("function_call_arguments.delta", **place, delta=event.text)
            return self._event("function_call_arguments.done", **place, name=tool.name, arguments=block.text)

        place["content_index"] = 0
        if event.step == "start":
            return self._event("content_part.added", **place, part=_content_part(block, ""))
        kind = _content_part(block, "")["type"]
        logprobs: JsonObject = {"logprobs": []} if block.kind == "answer" else {}
        if event.step == "delta":
            return self._event(f"{kind}.delta", **place, delta=event.text, **logprobs)
        text_done = self._event(f"{kind}.done", **place, text=block.text, **logprobs)
        return text_done + self._event("content_part.done", **place, part=_content_part(block, block.text))


def _custom_input(block: Block) -> str:
    """Return the text for a custom tool. The model may have given its one argument another name, or written several."""
    values = list(block.call.arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else block.text


def _item_id(block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.id}"


def _content_part(block: Block, text: str) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
