"""llama-benchy measures the default model, served as a user would serve it."""

import json
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import httpx
import pytest

from tests.clients.programs import from_pypi, run
from tests.ktlite.family.chat.checkpoints import real_granite

NEW_TOKENS = 16


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", "ktlite", "serve", "--port", str(port)]) as server:
        try:
            while not is_ready(f"http://127.0.0.1:{port}"):
                assert server.poll() is None, "the server did not start"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.fixture
def book_url(tmp_path):
    """llama-benchy cuts its prompts from a text that it downloads."""
    (tmp_path / "book.txt").write_text((Path(__file__).parents[2] / "LICENSE").read_text())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as shelf:
        threading.Thread(target=shelf.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{shelf.server_port}/book.txt"
        shelf.shutdown()


def is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).status_code == 200
    except httpx.TransportError:
        return False


@pytest.mark.default_model
def test_llama_benchy_completes_a_run(url, book_url, tmp_path):
    results = tmp_path / "results.json"
    command = [
        from_pypi("llama-benchy", "0.4.0"),
        *["--base-url", f"{url}/v1", "--model", "local/granite", "--tokenizer", real_granite(), "--book-url", book_url],
        *["--pp", "64", "--tg", str(NEW_TOKENS), "--runs", "1", "--exact-tg", "--no-cache", "--exit-on-first-fail"],
        *["--format", "json", "--save-result", results],
    ]
    assert "Coherence test PASSED" in run(command, tmp_path, {"HF_HUB_OFFLINE": "1"})
    (measured,) = json.loads(results.read_text())["benchmarks"]
    assert measured["response_size"] == NEW_TOKENS
    assert measured["pp_throughput"]["mean"] > 0 and measured["tg_throughput"]["mean"] > 0
