"""Serves one completion on the event loop: reads its body, submits it to the worker, and sends its tokens."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HTTPRequest
from starlette.responses import JSONResponse, Response, StreamingResponse

from mlx_spec.server.errors import APIError
from mlx_spec.server.formatter import CompletionFormatter
from mlx_spec.server.service import Service
from mlx_spec.server.worker import Delivery, Job, TokenEvent

MAX_BODY_BYTES = 32 * 10**6
BODY_TIMEOUT_SECONDS = 60
CLIENT_CLOSED_REQUEST = 499  # This is nginx's status. No client is there to read it.


async def complete(service: Service, http_request: HTTPRequest, is_chat: bool) -> Response:
    """Return the response to a chat completion or a text completion, either whole or as a stream."""
    loop = asyncio.get_running_loop()
    deliveries: asyncio.Queue[Delivery] = asyncio.Queue()  # It has no limit, so the worker never waits for a client.

    def deliver(delivery: Delivery) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            loop.call_soon_threadsafe(deliveries.put_nowait, delivery)

    raw_body = await _read_body(http_request)
    service.worker.reserve()
    try:
        body, request = await run_in_threadpool(service.prepare, raw_body, is_chat)
    except BaseException:
        service.worker.release()
        raise
    job = Job(request, deliver, top_logprobs=body.top_logprobs_count(), single_tool_call=body.wants_single_tool_call())
    formatter = CompletionFormatter(service.model.name, service.tokenizer, len(request.prompt), is_chat)
    service.worker.submit(job)

    disconnect_watcher = asyncio.create_task(_cancel_on_disconnect(http_request, job, deliveries))
    rounds = _receive_rounds(deliveries, job, disconnect_watcher)
    if body.stream:
        stream = _server_sent_events(rounds, formatter, body.stream_options.include_usage)
        return StreamingResponse(stream, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    all_events = []
    async for events in rounds:
        all_events.extend(events)
    return JSONResponse(formatter.whole(all_events))


async def _read_body(http_request: HTTPRequest) -> bytes:
    """Return the body, unless it is too large or too slow. A chunked body declares no length, so bytes are counted."""
    _check_body_size(int(http_request.headers.get("content-length", 0)))
    raw_body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for piece in http_request.stream():
                raw_body += piece
                _check_body_size(len(raw_body))
    except (ClientDisconnect, TimeoutError):
        raise APIError(408, "The request's body did not arrive whole. Send it again.") from None
    return bytes(raw_body)


def _check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise APIError(413, f"The request is over the limit of {MAX_BODY_BYTES // 10**6} MB. Shorten it.")


async def _cancel_on_disconnect(http_request: HTTPRequest, job: Job, deliveries: asyncio.Queue[Delivery]) -> None:
    """Wait until the client disconnects. Then cancel `job`, and wake whatever is waiting for its tokens."""
    while True:
        message = await http_request.receive()
        if message["type"] == "http.disconnect":
            break
    job.cancelled.set()
    deliveries.put_nowait(APIError(CLIENT_CLOSED_REQUEST, "The client has disconnected."))


async def _receive_rounds(
    deliveries: asyncio.Queue[Delivery], job: Job, disconnect_watcher: asyncio.Task[None]
) -> AsyncIterator[list[TokenEvent]]:
    """Yield each round's events until the reply ends, or raise the job's error. Leaving early cancels the job."""
    try:
        while True:
            delivery = await deliveries.get()
            if isinstance(delivery, APIError):
                raise delivery
            yield delivery
            if delivery[-1].finish_reason is not None:
                return
    finally:
        job.cancelled.set()
        disconnect_watcher.cancel()


async def _server_sent_events(
    rounds: AsyncIterator[list[TokenEvent]], formatter: CompletionFormatter, include_usage: bool
) -> AsyncIterator[str]:
    """Yield one chunk for each round. The HTTP status has been sent by then, so an error becomes a chunk too."""
    try:
        async for events in rounds:
            yield _data_line(formatter.chunk(events))
        if include_usage:
            yield _data_line(formatter.usage_chunk())
    except APIError as error:
        yield _data_line(error.body)
    yield "data: [DONE]\n\n"


def _data_line(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"
