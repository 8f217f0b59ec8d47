"""uvicorn, on a socket that is already listening."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ktlite.server.backend import Unavailable
from ktlite.server.refusals import logged_refusal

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


class Downloading:
    """The application while the model downloads. Without it, clients would connect and then hear nothing."""

    def __init__(self) -> None:
        self.refusals = 0  # for the metrics, which begin with the real application

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response
        if scope["path"] == "/health":
            response = JSONResponse({"status": "loading", "detail": _DOWNLOADING}, 503)
        else:
            self.refusals += 1
            response = logged_refusal(scope, Unavailable(_DOWNLOADING))
        await response(scope, receive, send)


@contextlib.contextmanager
def answering(listener: socket.socket, app: ASGIApp) -> Iterator[None]:
    """On a thread, and leaving the socket open."""
    http = HttpServer(app)
    thread = threading.Thread(target=http.run, args=([listener.dup()],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        http.should_exit = True
        thread.join()
