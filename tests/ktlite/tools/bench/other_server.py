"""An OpenAI-compatible server with other habits than ktlite's: no /metrics, and by default no usage."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def token(text, finish=None):
    return {"choices": [{"text": text, "finish_reason": finish}]}


@contextmanager
def other_server(reply, pages=None, tokenize=None):
    """`reply` takes a request's body, and gives the chunks to send, or the whole answer if none are asked for.

    `pages` are more answers to GET, by path. `tokenize` answers a body of /tokenize. Yields the URL.
    """

    pages = {"/v1/models": {"data": [{"id": "<other>"}]}, **(pages or {})}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.begin(200 if self.path in pages else 404)
            self.wfile.write(json.dumps(pages.get(self.path)).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.begin(200)
            if self.path == "/tokenize" and tokenize:
                self.wfile.write(json.dumps({"tokens": tokenize(body)}).encode())
                return
            if not body.get("stream"):
                self.wfile.write(json.dumps(reply(body)).encode())
                return
            for chunk in reply(body):
                self.wfile.write(f"data:{json.dumps(chunk)}\r\n\r\n".encode())

        def begin(self, status):
            self.send_response_only(status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
