"""Reads the bodies of requests, and refuses those that would cost too much before that cost is paid."""

import asyncio
import re
from collections.abc import Callable, Iterator

from starlette.requests import Request as HTTPRequest

from mlx_spec.server.errors import APIError, ContextOverflow

MAX_BODY_BYTES = 32 * 10**6
# A body may take half of what the other uploads leave of this. So large uploads that stall cannot keep small ones out.
UPLOAD_BUDGET_BYTES = 72 * 10**6
BODY_TIMEOUT_SECONDS = 60
POLL_SECONDS = 0.5

# A body may have so many bytes for each token of the context length, plus the slack. Inline images do not count.
MAX_BYTES_PER_TOKEN = 64
BODY_SLACK_BYTES = 2**21
INLINE_DATA = re.compile(rb'(?:;base64,|"data"\s{0,4}:\s{0,4}")[\w+/=\\-]*')
# Parsed JSON takes about 1 KB for each object, however short it is. The values suffice for a long prompt of token ids.
MAX_CONTAINERS = 25_000
MAX_VALUES = 600_000
SCAN_BYTES = 2**16


class Uploads:
    """The bodies that are arriving. Only the event loop may use this."""

    def __init__(self, check_running: Callable[[], None]) -> None:
        """`check_running` raises an `APIError` once the server is shutting down."""
        self._check_running = check_running
        self._reserved_bytes: dict[int, int] = {}  # by the id of the request

    async def read(self, http_request: HTTPRequest) -> bytes:
        """Return a request's body, unless it is too large or too slow, or too many bytes are arriving at once."""
        declared = int(http_request.headers.get("content-length", 0))  # A chunked body declares no length.
        deadline = asyncio.get_running_loop().time() + BODY_TIMEOUT_SECONDS
        pieces = []
        received = 0
        try:
            self._reserve(http_request, declared)
            has_more = True
            while has_more:
                piece, has_more = await self._next_piece(http_request, deadline)
                pieces.append(piece)
                received += len(piece)
                if received > declared:
                    self._reserve(http_request, received)
        finally:
            self._reserved_bytes.pop(id(http_request), None)
        return b"".join(pieces)

    def _reserve(self, http_request: HTTPRequest, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise APIError(413, f"The request is over the limit of {MAX_BODY_BYTES // 10**6} MB. Shorten it.")
        self._reserved_bytes.pop(id(http_request), None)
        if size > (UPLOAD_BUDGET_BYTES - sum(self._reserved_bytes.values())) / 2:
            message = "Too many large requests are arriving at once. Try again in a moment."
            raise APIError(429, message, code="rate_limit_exceeded")
        self._reserved_bytes[id(http_request)] = size

    async def _next_piece(self, http_request: HTTPRequest, deadline: float) -> tuple[bytes, bool]:
        """Return the next bytes of the body, and whether more will follow."""
        while asyncio.get_running_loop().time() < deadline:
            self._check_running()
            try:
                async with asyncio.timeout(POLL_SECONDS):
                    message = await http_request.receive()
            except TimeoutError:
                continue
            if message["type"] == "http.disconnect":
                break
            return message.get("body", b""), message.get("more_body", False)
        raise APIError(408, "The request's body did not arrive whole. Send it again.")


def check_text_size(raw_body: bytes, context_length: int | None) -> None:
    """Refuse a body that has far too much text for its model, before that model is loaded."""
    if context_length is None or len(raw_body) <= BODY_SLACK_BYTES:
        return
    text_bytes = len(raw_body) - sum(match.end() - match.start() for match in INLINE_DATA.finditer(raw_body))
    if text_bytes > MAX_BYTES_PER_TOKEN * context_length + BODY_SLACK_BYTES:
        message = f"The request is far beyond the model's context length, {context_length} tokens. Shorten it."
        raise ContextOverflow(message, text_bytes // MAX_BYTES_PER_TOKEN, context_length)


def check_structure(raw_body: bytes) -> None:
    """Refuse a body that has too many JSON values, without parsing it."""
    containers = 0
    values = 0
    for text in _outside_strings(raw_body):
        containers += text.count(b"{") + text.count(b"[")
        values += text.count(b",")
        if containers > MAX_CONTAINERS or values > MAX_VALUES:
            raise APIError(
                400,
                f"The request is over the limit of {MAX_CONTAINERS:,} JSON objects and arrays, or of {MAX_VALUES:,} "
                "values. Send fewer messages, tools or prompts.",
            )


def _outside_strings(raw_json: bytes) -> Iterator[bytes]:
    """Yield the text between the strings of some JSON, a piece at a time."""
    unescaped = raw_json.replace(b"\\\\", b"").replace(b'\\"', b"")  # Each quote that is left starts or ends a string.
    is_in_string = False
    for start in range(0, len(unescaped), SCAN_BYTES):
        parts = unescaped[start : start + SCAN_BYTES].split(b'"')
        yield b"".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0
