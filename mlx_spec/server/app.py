"""The FastAPI application: its routes, its middleware and its error handler."""

import time
from datetime import UTC, datetime
from functools import partial

import mlx.core as mx
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import Request as HTTPRequest
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from mlx_spec.server import handler
from mlx_spec.server.apis.base import Body
from mlx_spec.server.apis.chat_completions import ChatCompletionBody
from mlx_spec.server.apis.completions import TextCompletionBody
from mlx_spec.server.apis.infill import InfillBody
from mlx_spec.server.apis.messages import MessagesBody
from mlx_spec.server.apis.responses import ResponsesBody
from mlx_spec.server.errors import APIError
from mlx_spec.server.guard import LOCAL_ORIGIN, Access, Guard
from mlx_spec.server.request_log import RequestLog
from mlx_spec.server.service import Service

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatCompletionBody,
    "/chat/completions": ChatCompletionBody,  # mlx-lm's server has this too.
    "/v1/completions": TextCompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/infill": InfillBody,
}

FRONT_PAGE = """\
mlx-spec is serving {name}.

  POST /v1/chat/completions       OpenAI's Chat Completions API
  POST /v1/responses              OpenAI's Responses API, without stored state
  POST /v1/completions            OpenAI's Completions API
  POST /v1/messages               Anthropic's Messages API
  POST /v1/messages/count_tokens  The length of a prompt for that API
  POST /infill                    llama.cpp's completion for editors
  GET  /v1/models                 The model's name and context length
  GET  /health                    The server's load

The base URL is {url}/v1 for OpenAI's clients, and {url} for Anthropic's. Try this:

  curl {url}/v1/chat/completions{key} \\
    -d '{{"messages": [{{"role": "user", "content": "Hello"}}]}}'
"""


def make_app(service: Service, access: Access) -> ASGIApp:
    """Return the application that serves the model of `service` to the clients that `access` allows."""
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
        app.add_route(path, partial(handler.generate, service, body_class=body_class), ["POST"])
    count_tokens = partial(handler.count_tokens, service, body_class=MessagesBody)
    app.add_route("/v1/messages/count_tokens", count_tokens, ["POST"])
    model_info = _model_info(service)

    @app.api_route("/", methods=["GET", "HEAD"])
    @app.api_route("/v1", methods=["GET", "HEAD"])
    async def front_page(http_request: HTTPRequest) -> Response:
        url = str(http_request.base_url).rstrip("/")
        key = "" if access.key is None else ' -H "Authorization: Bearer YOUR_KEY"'
        return PlainTextResponse(FRONT_PAGE.format(name=service.model.name, url=url, key=key))

    @app.get("/health")
    async def health() -> dict[str, object]:
        return {
            "status": "ok",
            "requests": service.worker.reserved_slots,
            "memory_bytes": mx.get_active_memory(),
            "prompt_cache_bytes": service.worker.cached_bytes,
        }

    @app.get("/v1/models")
    async def models() -> dict[str, object]:
        return {"object": "list", "data": [model_info], "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, object]:
        service.check_name(name)
        return model_info

    return RequestLog(app)


def _model_info(service: Service) -> dict[str, object]:
    """Return the model's description, with the fields of both vendors. `max_model_len` is vLLM's."""
    name = service.model.name
    now = int(time.time())
    openai_fields = {"id": name, "object": "model", "created": now, "owned_by": "mlx-spec"}
    created_at = datetime.fromtimestamp(now, UTC).isoformat()
    anthropic_fields = {"type": "model", "display_name": name, "created_at": created_at}
    return {**openai_fields, **anthropic_fields, "max_model_len": service.model.context_length}


async def _error_response(http_request: HTTPRequest, error: Exception) -> Response:
    """Return any error in the format of the request's API. The text of an unexpected one is kept from the client."""
    if isinstance(error, HTTPException):  # The router raises this for an unknown path or method.
        message = f"{error.detail}: {http_request.method} {http_request.url.path}. GET / lists the routes."
        error = APIError(error.status_code, message)
    if not isinstance(error, APIError):
        error = APIError(500, "The server failed. Its log says why.")
    return error.response(http_request.scope)
