"""The FastAPI application: its routes, its middleware and its error handler."""

import time

import mlx.core as mx
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.requests import Request as HTTPRequest
from starlette.responses import Response

from mlx_spec.server.completions import complete
from mlx_spec.server.errors import APIError
from mlx_spec.server.guard import Access, Guard
from mlx_spec.server.service import Service


def make_app(service: Service, access: Access) -> FastAPI:
    """Return the application that serves the model of `service` to the clients that `access` allows."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, access=access)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"])
    for error_class in (APIError, HTTPException, Exception):
        app.add_exception_handler(error_class, _error_response)
    model_info = {"id": service.model.name, "object": "model", "created": int(time.time()), "owned_by": "mlx-spec"}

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
        return {"object": "list", "data": [model_info]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, object]:
        service.check_name(name)
        return model_info

    @app.post("/v1/chat/completions")
    async def chat_completions(http_request: HTTPRequest) -> Response:
        return await complete(service, http_request, is_chat=True)

    @app.post("/v1/completions")
    async def completions(http_request: HTTPRequest) -> Response:
        return await complete(service, http_request, is_chat=False)

    return app


async def _error_response(http_request: HTTPRequest, error: Exception) -> Response:
    """Return any error in OpenAI's format. The text of an unexpected one is kept from the client."""
    if isinstance(error, APIError):
        return error.response()
    if isinstance(error, HTTPException):  # The router raises this for an unknown path or method.
        message = f"{error.detail}: {http_request.method} {http_request.url.path}"
        return APIError(error.status_code, message).response()
    return APIError(500, "The server failed. Its log says why.").response()
