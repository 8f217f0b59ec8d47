"""The app under uvicorn on a loopback port, in a thread of its own."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager, nullcontext

import uvicorn

from server import create_app


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


@contextmanager
def serving(backend, settings):
    """Yields the URL. `backend` may be an async context manager, for one that has to live on the server's loop."""
    servers = []

    async def serve(listener):
        async with backend if hasattr(backend, "__aenter__") else nullcontext(backend) as entered:
            config = uvicorn.Config(create_app(entered, settings), log_config=None, timeout_graceful_shutdown=1)
            servers.append(uvicorn.Server(config))
            await servers[0].serve([listener])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=asyncio.run, args=(serve(listener),), daemon=True)
        thread.start()
        wait_until(lambda: servers and servers[0].started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            servers[0].should_exit = True
            thread.join()
