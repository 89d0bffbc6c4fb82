"""The socket, and uvicorn on it."""

import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from mlx_spec.errors import MlxSpecError
from mlx_spec.server.worker import Worker

MOST_CONNECTIONS = 1024
GRACE = 3  # seconds for the last words to reach the clients


def listen(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use is reported at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise MlxSpecError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port."
        ) from error


def run_server(app: ASGIApp, listening: socket.socket, worker: Worker, level: str, ready: Callable[[], None]) -> None:
    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            ready()

        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            self.force_exit, self.should_exit = self.should_exit, True
            worker.stop()

    config = uvicorn.Config(
        app,
        log_level=level.lower(),
        ws="none",
        lifespan="off",
        limit_concurrency=MOST_CONNECTIONS,
        timeout_graceful_shutdown=GRACE,
        log_config={**uvicorn.config.LOGGING_CONFIG, "handlers": _to_stderr(uvicorn.config.LOGGING_CONFIG["handlers"])},
    )
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    worker.start()
    try:
        Server(config).run([listening])
    finally:
        worker.stop()
        worker.join()


def _to_stderr(handlers: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    return {name: {**handler, "stream": "ext://sys.stderr"} for name, handler in handlers.items()}
