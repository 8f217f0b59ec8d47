"""As much of Hugging Face's API as a download needs, serving one folder on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "owner/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.commit = "c" * 40
        self.requests = 0
        self.downloads = []
        self.range_ends = []
        self.fail_once = set()  # of requests, by method and file
        self.weights_flow = threading.Event()  # cleared, a download of weights stalls
        self.weights_flow.set()

    def handle_error(self, request, client_address):
        """Clients hang up."""


@contextmanager
def serving_hub(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.weights_flow.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if path.startswith(f"/api/models/{MODEL}/tree/"):
            sizes = {name: (len(data), _hash(data)) for name, data in hub.files.items()}
            self._json([{"type": "file", "path": name, "size": n, "oid": oid} for name, (n, oid) in sizes.items()])
        elif path.startswith(f"/api/models/{MODEL}"):
            self._json({"id": MODEL, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]})
        elif path.startswith(f"/{MODEL}/resolve/") and (name := path.split("/", 5)[5]) in hub.files:
            self._file(name, hub.files[name])
        else:
            self._head(404, {"X-Error-Code": "RepoNotFound"}, 0)

    do_HEAD = do_GET

    def _json(self, document):
        self._head(200, {}, len(body := json.dumps(document).encode()))
        self.wfile.write(body)

    def _file(self, name, data):
        if (self.command, name) in self.server.fail_once:
            self.server.fail_once.remove((self.command, name))
            self._head(503, {}, 0)
            return
        self._head(200, {"ETag": f'"{_hash(data)}"', "X-Repo-Commit": self.server.commit}, len(data))
        if self.command == "GET" and "Range" in self.headers:  # a header is wanted, and like some mirrors it sends all
            self.server.range_ends.append(int(self.headers["Range"].partition("-")[2]))
            self.wfile.write(data)
        elif self.command == "GET":
            self.server.downloads.append(name)
            if name.endswith(".safetensors"):
                self.server.weights_flow.wait()
            self.wfile.write(data)

    def _head(self, status, headers, length):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def _hash(data):
    return hashlib.sha1(data).hexdigest()
