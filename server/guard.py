"""Who may call the server. Any web page can reach loopback, so the defaults distrust browsers."""

import hmac
import ipaddress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ktlite.server import dashboard
from ktlite.server.refusals import refuse
from ktlite.server.settings import ServerSettings

KEYLESS_PATHS = ("/", "/health", "/metrics")


class Guard:
    """Plain ASGI middleware: it hands `send` on untouched, so it costs a stream nothing."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._key = settings.api_key
        self._hosts = {"localhost", *map(host_name, settings.allowed_hosts)}
        self._origins = set(listed_origins(settings))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        if refusal is None:
            app = self._app
        elif (refusal.status_code, scope["path"]) == (401, dashboard.PATH):
            app = dashboard.asking_for_key()
        else:
            app = refuse(scope, refusal)
        await app(scope, receive, send)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "localhost")
        origin = headers.get("origin")
        if not self._knows_host(name := host_name(host)):
            return HTTPException(403, f"the host name {name!r} is not allowed; add it with --allowed-host")
        if origin is not None and not self._knows_origin(origin.lower(), host.lower()):
            return HTTPException(403, f"the origin {origin!r} is not allowed; add it with --allowed-origin")
        if scope["path"] not in KEYLESS_PATHS and not self._accepts_key(headers):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return None

    def _knows_host(self, name: str) -> bool:
        if "*" in self._hosts or name in self._hosts:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False

    def _knows_origin(self, origin: str, host: str) -> bool:
        return "*" in self._origins or origin in self._origins or origin in (f"http://{host}", f"https://{host}")

    def _accepts_key(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(key and hmac.compare_digest(key.encode("latin-1"), self._key.encode()) for key in offered)


def listed_origins(settings: ServerSettings) -> list[str]:
    """As a browser spells them."""
    return [origin.lower().rstrip("/") for origin in settings.allowed_origins]


def host_name(host: str) -> str:
    """Without its port or an IPv6 address's brackets."""
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    return host.lower().removesuffix(".")
