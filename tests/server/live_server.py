"""The app under uvicorn on a loopback port, in a thread of its own."""

import socket
import threading
import time
from contextlib import contextmanager

from ktlite.launch.http import HttpServer
from ktlite.server import create_app


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


@contextmanager
def serving(backend, settings):
    """Yields the URL."""
    server = HttpServer(create_app(backend, settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
