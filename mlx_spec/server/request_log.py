"""Logs one line for each HTTP request."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

NOTE_KEY = "mlx_spec.log_note"
QUIET_PATHS = ("/health",)  # Monitors poll these.
MAX_LINE_LENGTH = 600  # characters


def set_log_note(scope: Scope, note: Callable[[], str]) -> None:
    """Have the line for the request `scope` end with what `note` returns once the request has ended."""
    scope[NOTE_KEY] = note


@dataclass
class RequestLog:
    """The ASGI middleware that writes the lines."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note_status)
        finally:
            line = f"{scope['method']} {scope['path']} {status}"
            if NOTE_KEY in scope:
                line += f": {scope[NOTE_KEY]()}"
            is_routine = status == 200 and scope["path"] in QUIET_PATHS
            logger.log(logging.DEBUG if is_routine else logging.INFO, _one_printable_line(line))


def _one_printable_line(text: str) -> str:
    """Escape the control characters. The path and an error's message can both hold a client's text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:MAX_LINE_LENGTH])
