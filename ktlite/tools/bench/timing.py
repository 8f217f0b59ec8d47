"""Timing one request."""

import time
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote, Usage

Api = Literal["completions", "chat"]


class Timed(Struct, frozen=True, kw_only=True):
    sent: float
    arrivals: list[float]  # of each chunk, from the first that has text
    text: str
    new_tokens: int
    prompt_tokens: int | None  # None if the server reports no usage
    cached_tokens: int


class Timer:
    def __init__(self, server: Remote, api: Api, model: str, extra: Mapping[str, Any]) -> None:
        self._server = server
        self._api = api
        body = {"model": model, "temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
        self._body = {key: value for key, value in {**body, **extra}.items() if value is not None}

    def time(self, prompt: str, new_tokens: int) -> Timed:
        body: dict[str, Any] = {**self._body, "max_tokens": new_tokens}
        if self._api == "chat":
            path = "/v1/chat/completions"
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            path = "/v1/completions"
            body["prompt"] = prompt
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
        return Timed(
            sent=sent,
            arrivals=arrivals or [ended],
            text="".join(texts),
            new_tokens=new,
            prompt_tokens=usage.prompt_tokens if usage else None,
            cached_tokens=_cached(usage),
        )


def _cached(usage: Usage | None) -> int:
    return (usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens) or 0
