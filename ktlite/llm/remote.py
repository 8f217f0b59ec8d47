"""A client for any OpenAI-compatible server. It follows no redirect and uses no proxy, so it times the server alone."""

import http.client
import os
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, field

from ktlite.errors import KtliteError
from ktlite.llm.replies import Piece

_QUICK_S = 10  # for what a server answers without its model
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d+(/.*)?")

Answer = TypeVar("Answer")


class Refused(KtliteError):
    """The server answered, with an error."""


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: PromptDetails | None = None


class Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Choice(Struct):
    text: str | None = None
    delta: Delta = field(default_factory=Delta)
    finish_reason: str | None = None

    @property
    def piece(self) -> Piece:
        text = self.text or self.delta.content or ""
        reasoning = self.delta.reasoning_content or self.delta.reasoning or ""
        return Piece(text, reasoning, finish_reason=self.finish_reason)


class Chunk(Struct):
    choices: list[Choice] = []
    usage: Usage | None = None
    error: Any = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


def names_a_server(text: str) -> bool:
    """Where a file could be meant too."""
    return "://" in text or (bool(_HOST_AND_PORT.fullmatch(text)) and not Path(text).exists())


class Remote:
    """`url` may be host:port. Sends KTLITE_API_KEY, if it is set. `timeout_s` limits each silence."""

    def __init__(self, url: str, timeout_s: float | None = None) -> None:
        try:
            parts = urlsplit(f"http://{url}" if _HOST_AND_PORT.fullmatch(url) else url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError
            self.host = parts.hostname
            self._port = parts.port
        except ValueError:
            raise KtliteError(f"{url} is not a server's URL, such as http://127.0.0.1:8000.") from None
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._timeout_s = timeout_s
        self._headers = {"Content-Type": b"application/json"}
        if key := os.environ.get("KTLITE_API_KEY", "").strip():
            self._headers["Authorization"] = b"Bearer " + os.fsencode(key)  # a text would go out as Latin-1

    def get(self, path: str) -> bytes:
        with self._exchange(path, None, _QUICK_S) as response:
            return response.read()

    def post(self, path: str, body: Mapping[str, Any], kind: type[Answer]) -> Answer:
        with self._exchange(path, msgspec.json.encode(body), self._timeout_s) as response:
            return msgspec.json.decode(response.read(), type=kind)

    def first_model(self) -> str:
        try:
            return msgspec.json.decode(self.get("/v1/models"), type=_Models).data[0].id
        except (msgspec.DecodeError, IndexError):
            raise KtliteError(f"{self.url}/v1/models lists no model. Is it an OpenAI-compatible server?") from None

    def stream(self, path: str, body: Mapping[str, Any]) -> Generator[Chunk, None, None]:
        """Closing it hangs up, which stops the reply."""
        finished = False
        with self._exchange(path, msgspec.json.encode({**body, "stream": True}), self._timeout_s) as response:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    chunk = msgspec.json.decode(data, type=Chunk)
                    if chunk.error:
                        raise Refused(f"{self.url} failed: {_explanation(data)}")
                    finished = finished or any(choice.finish_reason for choice in chunk.choices)
                    yield chunk
        if not finished:
            raise KtliteError(f"{self.url} ended its stream before the reply's end.")

    @contextmanager
    def _exchange(self, path: str, body: bytes | None, timeout_s: float | None) -> Iterator[http.client.HTTPResponse]:
        try:
            with closing(self._kind(self.host, self._port, timeout=timeout_s)) as connection:
                connection.request("POST" if body else "GET", self._root + path, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        remedy = " Set KTLITE_API_KEY to its key." if response.status == 401 else ""
                        reason = _explanation(response.read())
                        raise Refused(f"{self.url}{path} answered {response.status}: {reason.rstrip('.')}.{remedy}")
                    yield response
        except (OSError, UnicodeError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise KtliteError(f"No usable answer from {self.url}{path}: {error}") from None


def _explanation(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return " ".join(body[:300].decode(errors="replace").split())
