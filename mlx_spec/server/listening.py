"""Opens the server's socket, and runs uvicorn on it."""

import logging.config
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.config import LOGGING_CONFIG

from mlx_spec.errors import MlxSpecError
from mlx_spec.loading import pool
from mlx_spec.prefix import cache as prefix_cache
from mlx_spec.prefix import store as prefix_store
from mlx_spec.server import request_log
from mlx_spec.server.models import ServedModels
from mlx_spec.server.worker import Worker

MAX_CONNECTIONS = 1024
SHUTDOWN_SECONDS = 3  # the time for the last responses to reach their clients


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. Call this before the model is loaded, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        # The error's number is left out, and so is the address that Python adds in parentheses.
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        message = f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port."
        raise MlxSpecError(message) from error


def run_server(
    app: ASGIApp, listening: socket.socket, models: ServedModels, level: str, ready: Callable[[], None]
) -> None:
    """Serve `app` until Ctrl-C or SIGTERM.

    Args:
        app: The application from `make_app`.
        listening: The socket from `listen`.
        models: The application's models. Their threads are started here, and have ended when this function returns.
        level: The name of uvicorn's log level, such as "INFO".
        ready: Called once the server accepts connections.
    """
    config = uvicorn.Config(
        app,
        log_level=level.lower(),
        ws="none",
        lifespan="off",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        access_log=False,
        log_config=None,
    )
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each small chunk of a stream is sent at once.
    models.start()
    try:
        _UvicornServer(config, models.worker, ready).run([listening])
    finally:
        models.stop()


class _UvicornServer(uvicorn.Server):
    """A uvicorn server that reports when it is ready, and that stops the worker on a signal."""

    def __init__(self, config: uvicorn.Config, worker: Worker, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._worker = worker
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down. After a second signal, uvicorn no longer waits for open connections.

        The inherited method is not called, because uvicorn would then raise the signal again after the shutdown, and
        the exit status would not be 0.
        """
        self.force_exit = self.should_exit
        self.should_exit = True
        self._worker.stop()


def start_logging(level: str) -> None:
    """Send uvicorn's log to stderr, and with it our logs of requests, of models, of memory and of the prefix cache."""
    requests = {"handlers": ["default"], "level": level.upper(), "propagate": False}
    ours = {module.logger.name: requests for module in (request_log, pool, prefix_cache, prefix_store)}
    ours[Worker.__module__] = requests
    logging.config.dictConfig({**LOGGING_CONFIG, "loggers": {**LOGGING_CONFIG["loggers"], **ours}})
