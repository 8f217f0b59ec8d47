"""Carries one generation over one HTTP connection, whole or as server-sent events."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ktlite.server.admission import Admission
from ktlite.server.backend import Event
from ktlite.server.dialects.reply import ReplyWriter
from ktlite.server.generation import Generation
from ktlite.server.settings import ServerSettings
from ktlite.server.wire import JsonResponse

logger = logging.getLogger(__name__)

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the keep-alives back
]


class Exchange(Response):
    """An error raised before the headers go out becomes an ordinary error response."""

    def __init__(self, admission: Admission, reply: ReplyWriter, settings: ServerSettings) -> None:
        super().__init__()
        self._admission = admission
        self._reply = reply
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        async with self._admission.admit(reply.job) as generation:
            reply.start(generation.prepared)
            if reply.job.stream:
                stream = EventStream(reply, send, self._settings)
                await _race(_disconnect(receive), stream.run(generation), stream.keep_alive())
                return
            await _race(_disconnect(receive), generation.run(reply.id, self._collect))
        if reply.finished:
            await JsonResponse(reply.whole(), headers={"x-request-id": reply.id})(scope, receive, send)

    async def _collect(self, choice: int, event: Event) -> None:
        self._reply.feed(choice, event)


class EventStream:
    def __init__(self, reply: ReplyWriter, send: Send, settings: ServerSettings) -> None:
        self._reply = reply
        self._send = send
        self._settings = settings
        self._writing = asyncio.Lock()  # keeps frames in order while the client is slow
        self._last_write = time.monotonic()

    async def run(self, generation: Generation) -> None:
        headers = [*STREAM_HEADERS, (b"x-request-id", self._reply.id.encode())]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._flush()
        try:
            await generation.run(self._reply.id, self._forward)
        except Exception as error:
            self._reply.fail(error)
        else:
            self._reply.end()
        await self._flush(more=False)

    async def keep_alive(self) -> None:
        """Fill every silence with a keep-alive. Returns if the client stops reading."""
        interval = self._settings.keep_alive_seconds
        timeout = self._settings.stall_seconds
        while True:
            silence = time.monotonic() - self._last_write
            if silence < interval:
                await asyncio.sleep(interval - silence)
                continue
            try:
                async with asyncio.timeout(timeout), self._writing:
                    self._reply.keep_alive()
                    await self._write(self._reply.take_frames())
            except TimeoutError:
                logger.warning("%s: the client has read nothing for %g s", self._reply.id, timeout)
                return

    async def _forward(self, choice: int, event: Event) -> None:
        self._reply.feed(choice, event)
        await self._flush()

    async def _flush(self, more: bool = True) -> None:
        async with self._writing:
            if (frames := self._reply.take_frames()) or not more:
                await self._write(frames, more)

    async def _write(self, frames: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": frames, "more_body": more})
        self._last_write = time.monotonic()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run until the first one ends, and wait for the others to clean up."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
