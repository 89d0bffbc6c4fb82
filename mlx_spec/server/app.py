"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import mlx.core as mx
from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mlx_spec.server.errors import APIError
from mlx_spec.server.formatter import Answer
from mlx_spec.server.guard import Access, Guard
from mlx_spec.server.schemas import ChatCompletion
from mlx_spec.server.service import Service
from mlx_spec.server.worker import Event, Job

LARGEST_BODY = 32 * 10**6
BODY_SECONDS = 60
GONE = 499  # no client is there to read it


def make_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, access=access)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"])
    card = {"id": service.model.name, "object": "model", "created": int(time.time()), "owned_by": "mlx-spec"}

    @app.exception_handler(Exception)
    @app.exception_handler(HTTPException)
    @app.exception_handler(APIError)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = APIError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        return (
            error if isinstance(error, APIError) else APIError(500, "The server failed. Its log says why.")
        ).response()

    @app.get("/health")
    async def health() -> dict[str, Any]:
        memory = {"memory_bytes": mx.get_active_memory(), "prompt_cache_bytes": service.worker.cached_bytes}
        return {"status": "ok", "requests": service.worker.load, **memory}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return card

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _complete(service, request, is_chat=True)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _complete(service, request, is_chat=False)

    return app


async def _read_body(request: Request) -> bytes:
    too_large, body = APIError(413, "The request is over the limit of 32 MB. Shorten it."), bytearray()
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > LARGEST_BODY:
                    raise too_large
    except (ClientDisconnect, TimeoutError):
        raise APIError(408, "The request's body did not arrive whole. Send it again.") from None
    return bytes(body)


async def _complete(service: Service, request: Request, is_chat: bool) -> Response:
    loop, inbox = asyncio.get_running_loop(), asyncio.Queue[list[Event] | APIError]()

    def deliver(item: list[Event] | APIError) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(inbox.put_nowait, item)

    body = await _read_body(request)
    service.worker.reserve()
    try:
        asked, reply = await run_in_threadpool(service.prepare, body, is_chat)
    except BaseException:
        service.worker.release()
        raise
    if isinstance(asked, ChatCompletion):
        job = Job(reply, deliver, asked.top_logprobs or 0 if asked.logprobs else None, not asked.parallel_tool_calls)
    else:
        job = Job(reply, deliver, asked.logprobs)
    answer = Answer(service.model.name, service.tokenizer, len(reply.prompt), is_chat)
    service.worker.submit(job)

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        job.cancelled.set()
        inbox.put_nowait(APIError(GONE, "The client has gone."))

    rounds = _rounds(inbox, job, asyncio.create_task(watch()))
    if not asked.stream:
        return JSONResponse(answer.whole([event async for events in rounds for event in events]))
    stream = _stream(rounds, answer, asked.stream_options.include_usage)
    return StreamingResponse(stream, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


async def _rounds(
    inbox: asyncio.Queue[list[Event] | APIError], job: Job, watching: asyncio.Task[None]
) -> AsyncIterator[list[Event]]:
    try:
        while not isinstance(item := await inbox.get(), APIError):
            yield item
            if item[-1].finish_reason:
                return
        raise item
    finally:
        job.cancelled.set()
        watching.cancel()


async def _stream(rounds: AsyncIterator[list[Event]], answer: Answer, with_usage: bool) -> AsyncIterator[str]:
    try:
        async for events in rounds:
            yield f"data: {json.dumps(answer.chunk(events))}\n\n"
        if with_usage:
            yield f"data: {json.dumps(answer.chunk(None))}\n\n"
    except APIError as refusal:
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"
