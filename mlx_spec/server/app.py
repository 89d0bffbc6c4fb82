"""The FastAPI application: its routes, its middleware and its error handler."""

import time
from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial

import mlx.core as mx
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import Request as HTTPRequest
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from mlx_spec.generation.asynchronous import off_the_loop
from mlx_spec.server import handler
from mlx_spec.server.apis.base import Body
from mlx_spec.server.apis.chat_completions import ChatCompletionBody
from mlx_spec.server.apis.completions import TextCompletionBody
from mlx_spec.server.apis.infill import InfillBody
from mlx_spec.server.apis.messages import MessagesBody
from mlx_spec.server.apis.responses import ResponsesBody
from mlx_spec.server.catalog import CatalogEntry
from mlx_spec.server.errors import APIError
from mlx_spec.server.guard import LOCAL_ORIGIN, Access, Guard
from mlx_spec.server.models import ServedModels
from mlx_spec.server.request_log import RequestLog

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatCompletionBody,
    "/chat/completions": ChatCompletionBody,  # mlx-lm's server has this too.
    "/v1/completions": TextCompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/infill": InfillBody,
}

FRONT_PAGE = """\
mlx-spec is serving {name}, and any other model on its disk that a request names.

  POST /v1/chat/completions       OpenAI's Chat Completions API
  POST /v1/responses              OpenAI's Responses API, without stored state
  POST /v1/completions            OpenAI's Completions API
  POST /v1/messages               Anthropic's Messages API
  POST /v1/messages/count_tokens  The length of a prompt for that API
  POST /infill                    llama.cpp's completion for editors
  GET  /v1/models                 The models, with their context lengths
  GET  /health                    The server's load

The base URL is {url}/v1 for OpenAI's clients, and {url} for Anthropic's. Try this:

  curl {url}/v1/chat/completions{key} \\
    -d '{{"messages": [{{"role": "user", "content": "Hello"}}]}}'
"""


def make_app(models: ServedModels, access: Access) -> ASGIApp:
    """Return the application that serves `models` to the clients that `access` allows."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, access=access)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=list(access.origins),
        allow_origin_regex=LOCAL_ORIGIN,
        allow_methods=["*"],
        allow_headers=["*"],
    )
    for error_class in (APIError, HTTPException, Exception):
        app.add_exception_handler(error_class, _error_response)
    for path, body_class in BODIES.items():
        app.add_route(path, partial(handler.generate, models, body_class=body_class), ["POST"])
    count_tokens = partial(handler.count_tokens, models, body_class=MessagesBody)
    app.add_route("/v1/messages/count_tokens", count_tokens, ["POST"])
    started = int(time.time())

    @app.api_route("/", methods=["GET", "HEAD"])
    @app.api_route("/v1", methods=["GET", "HEAD"])
    async def front_page(http_request: HTTPRequest) -> Response:
        url = str(http_request.base_url).rstrip("/")
        key = "" if access.key is None else ' -H "Authorization: Bearer YOUR_KEY"'
        return PlainTextResponse(FRONT_PAGE.format(name=models.catalog.default.name, url=url, key=key))

    @app.get("/health")
    async def health() -> dict[str, object]:
        return {
            "status": "ok",
            "requests": models.worker.reserved_slots,
            "loaded_models": len(models.pool.names),
            "memory_bytes": mx.get_active_memory(),
            "prompt_cache_bytes": models.worker.cached_bytes,
        }

    @app.get("/v1/models")
    async def list_models() -> dict[str, object]:
        entries = await off_the_loop(models.catalog.entries)
        data = [_model_info(entry, started, models.pool.names) for entry in entries]
        return {"object": "list", "data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, object]:
        return _model_info(await off_the_loop(models.catalog.find, name), started, models.pool.names)

    return RequestLog(app)


def _model_info(entry: CatalogEntry, created: int, loaded: Collection[str | None]) -> dict[str, object]:
    """Return a model's description, with the fields of both vendors. `max_model_len` is vLLM's."""
    return {
        **{"id": entry.name, "object": "model", "created": created, "owned_by": "mlx-spec"},
        **{"type": "model", "display_name": entry.name, "created_at": datetime.fromtimestamp(created, UTC).isoformat()},
        **{"lifecycle": "active", "max_input_tokens": entry.context_length},
        **{"max_model_len": entry.context_length, "loaded": entry.name in loaded},
    }


async def _error_response(http_request: HTTPRequest, error: Exception) -> Response:
    """Return any error in the format of the request's API. The text of an unexpected one is kept from the client."""
    if isinstance(error, HTTPException):  # The router raises this for an unknown path or method.
        message = f"{error.detail}: {http_request.method} {http_request.url.path}. GET / lists the routes."
        error = APIError(error.status_code, message)
    if not isinstance(error, APIError):
        error = APIError(500, "The server failed. Its log says why.")
    return error.response(http_request.scope)
