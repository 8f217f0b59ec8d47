"""Timing one request."""

import threading
import time
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, Literal

from msgspec import Struct

from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote

Api = Literal["completions", "chat"]


class Timed(Struct, frozen=True, kw_only=True):
    sent: float
    arrivals: list[float]  # of each chunk, from the first that has text
    text: str
    new_tokens: int
    prompt_tokens: int | None  # None if the server reports no usage
    cached_tokens: int | None  # None if it does not say


class Timer:
    def __init__(self, server: Remote, api: Api, model: str, extra: Mapping[str, Any]) -> None:
        self.replies = 0  # that have ended
        self._lock = threading.Lock()
        self._server = server
        self._api = api
        body = {"model": model, "temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
        self._body = {key: value for key, value in {**body, **extra}.items() if value is not None}

    def time(self, prompt: str, new_tokens: int) -> Timed:
        return self.time_turn([prompt], new_tokens)

    def time_turn(self, history: Sequence[str], new_tokens: int) -> Timed:
        """`history` has the user's texts and the model's in turn."""
        body: dict[str, Any] = {**self._body, "max_tokens": new_tokens}
        if self._api == "chat":
            path = "/v1/chat/completions"
            body["messages"] = [
                {"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), history)
            ]
        else:
            path = "/v1/completions"
            body["prompt"] = "".join(history)
        arrivals: list[float] = []
        texts = []
        usage = None
        ended = 0.0
        sent = time.perf_counter()
        for chunk in self._server.stream(path, body):
            now = time.perf_counter()
            usage = chunk.usage or usage
            for choice in chunk.choices:
                text = choice.piece.reasoning + choice.piece.text
                ended = now
                # Some servers open a chat with an empty chunk before they have computed anything.
                if text or (not choice.finish_reason and (arrivals or self._api == "completions")):
                    arrivals.append(now)
                    texts.append(text)
        if not (new := usage.completion_tokens if usage else len(arrivals)):
            raise KtliteError("The server replied with no token.")
        with self._lock:
            self.replies += 1
        details = usage.prompt_tokens_details if usage else None
        return Timed(
            sent=sent,
            arrivals=arrivals or [ended],
            text="".join(texts),
            new_tokens=new,
            prompt_tokens=usage.prompt_tokens if usage else None,
            cached_tokens=details.cached_tokens if details else None,
        )
