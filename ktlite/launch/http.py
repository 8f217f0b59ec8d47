"""uvicorn, on a socket that is already listening."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ktlite.server.backend import Unavailable
from ktlite.server.errors import error_response

_DOWNLOADING = "the model is still downloading"


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            # httptools, which uvicorn prefers if it is installed, loses the body of a request that offers HTTP/2.
            http="h11",
            ws="none",
            log_config=None,
            access_log=False,
            lifespan="off",
            # Clients keep an idle connection for up to 90 s, and a request fails if ours closes just as they reuse it.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=3,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: open requests must get their endings before uvicorn waits for them."""
        yield


@contextlib.contextmanager
def answering_downloading(listener: socket.socket) -> Iterator[None]:
    """Without this, clients would connect and then hear nothing until the download ends."""
    http = HttpServer(_downloading)
    thread = threading.Thread(target=http.run, args=([listener.dup()],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        http.should_exit = True
        thread.join()


async def _downloading(scope: Scope, receive: Receive, send: Send) -> None:
    health = JSONResponse({"status": "loading", "detail": _DOWNLOADING}, 503)
    response = health if scope["path"] == "/health" else error_response(scope["path"], Unavailable(_DOWNLOADING))
    await response(scope, receive, send)
