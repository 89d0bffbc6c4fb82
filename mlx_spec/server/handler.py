"""Serves one request on the event loop: reads its body, submits it to the worker, and sends the tokens."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from starlette.requests import Request as HTTPRequest
from starlette.responses import Response, StreamingResponse

from mlx_spec.generation.asynchronous import off_the_loop
from mlx_spec.loading.pool import Lease
from mlx_spec.server.apis.base import Body, Formatter, InferenceRequest
from mlx_spec.server.catalog import CatalogEntry
from mlx_spec.server.errors import APIError
from mlx_spec.server.models import ServedModels
from mlx_spec.server.reply import ServerReply, summarize
from mlx_spec.server.request_log import set_log_note
from mlx_spec.server.service import Service
from mlx_spec.server.uploads import POLL_SECONDS, check_structure, check_text_size
from mlx_spec.server.worker import Delivery, Job, TokenEvent

KEEP_ALIVE_SECONDS = 2.0
CLIENT_CLOSED_REQUEST = 499  # This is nginx's status. No client is there to read it.

Round = tuple[int, list[TokenEvent]]  # the index of a reply, and its new tokens


async def generate(models: ServedModels, http_request: HTTPRequest, body_class: type[Body]) -> Response:
    """Return the response to a request for text, either whole or as a stream."""
    inbox, formatter = await _submit(models, http_request, body_class)
    if formatter.body.stream:
        stream = _server_sent_events(inbox, formatter, http_request)
        return StreamingResponse(stream, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
    async for new in inbox.rounds():
        if new is not None:
            formatter.replies[new[0]].add(new[1])
    return _json_response(formatter.whole())


async def _submit(
    models: ServedModels, http_request: HTTPRequest, body_class: type[Body]
) -> tuple["_Inbox", Formatter]:
    """Give the worker a job for each reply. Only those jobs then hold the model, so that it can be unloaded."""
    raw_body = await models.uploads.read(http_request)
    worker = models.worker
    worker.reserve()
    slots = 1
    try:
        body, inference, entry = await off_the_loop(_translate, models, raw_body, body_class)
        if inference.reply_count > worker.max_slots:
            message = f"This server takes at most {worker.max_slots} replies at once. Lower n, or send fewer prompts."
            raise APIError(400, message, param="n")
        worker.reserve(inference.reply_count - 1)
        slots = inference.reply_count
        async with _leased(models, entry, body, http_request) as lease:
            requests = await off_the_loop(lease.item.requests, inference)
            replies = [ServerReply(len(request.prompt)) for request in requests]
            formatter = body.formatter(entry.name, lease.item.tokenizer, replies)
            leases = [lease.share() for _ in requests]
    except BaseException:
        worker.release(slots)
        raise

    set_log_note(http_request.scope, lambda: summarize(replies))
    inbox = _Inbox(http_request)
    for index, (request, own_lease) in enumerate(zip(requests, leases, strict=True)):
        inbox.jobs.append(Job(request, partial(inbox.deliver, index), inference.top_logprobs, on_end=own_lease.release))
        worker.submit(inbox.jobs[-1])
    return inbox, formatter


async def count_tokens(models: ServedModels, http_request: HTTPRequest, body_class: type[Body]) -> Response:
    """Return the length of the prompt that `generate` would make of the same body."""
    raw_body = await models.uploads.read(http_request)
    models.worker.reserve()  # This bounds the number of bodies that are being tokenized.
    try:
        body, inference, entry = await off_the_loop(_translate, models, raw_body, body_class)
        async with _leased(models, entry, body, http_request) as lease:
            count = await off_the_loop(lease.item.count_tokens, inference)
    finally:
        models.worker.release()
    set_log_note(http_request.scope, lambda: f"prompt of {count} tokens")
    return _json_response({"input_tokens": count})


def _translate(
    models: ServedModels, raw_body: bytes, body_class: type[Body]
) -> tuple[Body, InferenceRequest, CatalogEntry]:
    check_structure(raw_body)
    body = body_class.parse(raw_body)
    entry = models.catalog.find(body.model)
    check_text_size(raw_body, entry.context_length)
    return body, body.inference(), entry


@asynccontextmanager
async def _leased(
    models: ServedModels, entry: CatalogEntry, body: Body, http_request: HTTPRequest
) -> AsyncIterator[Lease[Service]]:
    """Wait until the model is loaded, unless the client leaves or the server stops first, and keep it for the block."""
    lease = models.lease(entry, body.keep_alive)
    try:
        loaded = asyncio.Event()
        lease.ready.add_done_callback(partial(_set_from_any_thread, asyncio.get_running_loop(), loaded))
        while not lease.ready.done():
            with suppress(TimeoutError):
                await asyncio.wait_for(loaded.wait(), POLL_SECONDS)
            models.worker.check_running()
            if await http_request.is_disconnected():
                raise APIError(CLIENT_CLOSED_REQUEST, "The client has disconnected.")
        if (error := lease.ready.exception()) is not None:
            raise APIError(400, str(error), param="model")
        yield lease
    finally:
        lease.release()


def _set_from_any_thread(loop: asyncio.AbstractEventLoop, event: asyncio.Event, _: object) -> None:
    with suppress(RuntimeError):  # The event loop has closed.
        loop.call_soon_threadsafe(event.set)


def _json_response(content: object) -> Response:
    # The text is ASCII, because a model can write half of a surrogate pair into an argument, and UTF-8 has none.
    # It has no spaces, because llama.vim drops a response in which one follows `"content":`.
    return Response(json.dumps(content, separators=(",", ":")), media_type="application/json")


class _Inbox:
    """Carries the tokens of one HTTP request's jobs from the worker's thread to the event loop."""

    def __init__(self, http_request: HTTPRequest) -> None:
        self.jobs: list[Job] = []
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Delivery]] = asyncio.Queue()  # The worker never waits for a client.
        self._disconnect_watcher = asyncio.create_task(self._cancel_on_disconnect(http_request))

    def deliver(self, index: int, delivery: Delivery) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, delivery))

    async def rounds(self) -> AsyncGenerator[Round | None, None]:
        """Yield the new tokens until all replies have ended, and None whenever a while has passed without any.

        A job's error is raised. That, or leaving early, cancels all jobs.
        """
        unfinished = len(self.jobs)
        try:
            while unfinished > 0:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        index, delivery = await self._queue.get()
                except TimeoutError:
                    yield None
                    continue
                if isinstance(delivery, APIError):
                    raise delivery
                if delivery[-1].finish_reason is not None:
                    unfinished -= 1
                yield index, delivery
        finally:
            self._cancel_jobs()
            self._disconnect_watcher.cancel()

    async def _cancel_on_disconnect(self, http_request: HTTPRequest) -> None:
        """Wait until the client disconnects. Then cancel the jobs, and wake whatever is waiting for their tokens."""
        while True:
            message = await http_request.receive()
            if message["type"] == "http.disconnect":
                break
        self._cancel_jobs()
        self._queue.put_nowait((0, APIError(CLIENT_CLOSED_REQUEST, "The client has disconnected.")))

    def _cancel_jobs(self) -> None:
        for job in self.jobs:
            job.cancelled.set()


async def _server_sent_events(inbox: _Inbox, formatter: Formatter, http_request: HTTPRequest) -> AsyncIterator[str]:
    """Yield the text of the stream. The HTTP status has been sent by then, so an error becomes an event too.

    Clients give up on a silent stream. So a keep-alive is sent while the request waits, during its prefill, and while
    the parser holds text back.
    """
    clock = asyncio.get_running_loop().time
    last_sent_at = clock()
    try:
        async with aclosing(inbox.rounds()) as rounds:
            yield formatter.opening()
            async for new in rounds:
                text = "" if new is None else formatter.update(*new)
                if not text and (new is None or clock() - last_sent_at >= KEEP_ALIVE_SECONDS):
                    text = formatter.keep_alive()
                if text:
                    last_sent_at = clock()
                    yield text
        yield formatter.closing()
    except APIError as error:
        reason = error.message
        set_log_note(http_request.scope, lambda: f"{summarize(formatter.replies)}: {reason}")
        yield formatter.failure(error)
