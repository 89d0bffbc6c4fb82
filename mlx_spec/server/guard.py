"""Who may talk to the server. The checks of Host and Origin keep a web page from using it."""

import ipaddress
import re
import secrets
import socket
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_spec.server.errors import APIError


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None


def _listed(text: str) -> frozenset[str]:
    return frozenset(filter(None, (item.strip().lower().rstrip("/") for item in text.split(","))))


@dataclass(frozen=True)
class Access:
    is_local: bool  # it listens on a loopback address
    key: str | None
    origins: frozenset[str]
    names: frozenset[str]

    @classmethod
    def of(cls, listening: socket.socket, host: str, key: str | None, origins: str, names: str) -> "Access":
        is_local, own = ipaddress.ip_address(listening.getsockname()[0]).is_loopback, socket.gethostname()
        known = f"localhost,{host},{names}" + ("" if is_local else f",{own},{own.partition('.')[0]}.local")
        return cls(is_local, key, _listed(origins), _listed(known))

    def check(self, headers: Headers, needs_key: bool) -> None:
        # A page can point a name of its own at this machine, but cannot make the browser send a bare address.
        name = re.sub(r":\d+$", "", headers.get("host", "")).lower()
        address = _address(name)
        if name not in self.names and (address is None or (self.is_local and not address.is_loopback)):
            raise APIError(403, f"This server does not answer to the name {name!r}. Start it with --allowed-hosts.")
        origin = headers.get("origin")
        if origin is not None and not {origin.lower(), "*"} & self.origins:
            raise APIError(403, f"Pages from {origin} may not use this server. Start it with --allowed-origins.")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if needs_key and self.key is not None and not secrets.compare_digest(given, self.key.encode()):
            raise APIError(401, "The API key is missing or wrong. Send it as a bearer token.", code="invalid_api_key")


@dataclass
class Guard:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            try:
                self.access.check(Headers(scope=scope), needs_key=scope["path"] != "/health")
            except APIError as refusal:
                app = refusal.response()
        await app(scope, receive, send)
