"""The scheduler and the client that talks to it, kept going by a thread of their own.

The caller's thread may be busy or have an event loop already, as a notebook's has. And the scheduler dies with the
thread that started it, so that has to be one that lasts.
"""

import asyncio
import contextlib
import queue
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from ktlite.config import Config
from ktlite.errors import KtliteError
from ktlite.frontend.engine_client import EngineClient
from ktlite.launch.defaults import request_defaults
from ktlite.launch.scheduler import SchedulerProcess
from ktlite.launch.sockets import socket_folder
from ktlite.launch.supervision import SHUTDOWN_S, until_scheduler_ends
from ktlite.messages import Addresses
from ktlite.models import open_model
from ktlite.server.backend import BackendError, Event, Finish, Prepared
from ktlite.server.generation import GenerationJob


class Background:
    _client: EngineClient

    def __init__(self, config: Config, path: Path) -> None:
        self._defaults = request_defaults(config)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(config, path), name="ktlite", daemon=True)
        self._thread.start()
        try:
            self._ready.result()
        except BaseException:
            self.close()
            raise

    @property
    def can_see(self) -> bool:
        return self._client.model().can_see

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended already
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # a collection of garbage may run anywhere
            self._thread.join()

    def prepare(self, job: GenerationJob) -> Prepared:
        self._require_open()
        # Without the API's own defaults: 16 tokens for a completion is a relic that nobody expects here.
        request = self._defaults.fill(job.requests[0])
        try:
            return asyncio.run_coroutine_threadsafe(self._client.prepare(request), self._loop).result()
        except BackendError as error:
            raise KtliteError(str(error)) from None

    @contextlib.contextmanager
    def generating(self, prepared: Prepared, seed: int | None) -> Iterator[Iterator[Event]]:
        """The request runs from entry, whether or not its events are read. Leaving aborts it."""
        self._require_open()
        events: queue.SimpleQueue[Event | Future[None]] = queue.SimpleQueue()

        async def relay() -> None:
            async with contextlib.aclosing(prepared.generate(f"llm-{uuid.uuid4().hex}", seed)) as stream:
                async for event in stream:
                    events.put(event)

        relaying = asyncio.run_coroutine_threadsafe(relay(), self._loop)
        relaying.add_done_callback(events.put)
        try:
            yield _until_finish(events)
        finally:
            relaying.cancel()

    def _require_open(self) -> None:
        if self._closing.is_set():
            raise KtliteError("This LLM has been closed.")

    def _run(self, config: Config, path: Path) -> None:
        try:
            with (
                contextlib.closing(self._loop),
                socket_folder() as sockets,
                contextlib.closing(
                    EngineClient(open_model(path, config.release), config.model, Addresses.inside(sockets))
                ) as self._client,
                contextlib.closing(SchedulerProcess(config, path, sockets)) as scheduler,
            ):
                # Not `asyncio.run`: it starts a thread as it ends, which Python refuses while the program exits.
                self._loop.run_until_complete(self._serve(scheduler))
        except Exception as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)

    async def _serve(self, scheduler: SchedulerProcess) -> None:
        client = self._client
        scheduler_ended = asyncio.create_task(until_scheduler_ends(scheduler, client))
        tasks = [scheduler_ended, asyncio.create_task(client.run()), asyncio.create_task(self._announce())]
        await self._closing.wait()
        was_ready = client.health().state == "ready"
        client.shutdown_engine()
        if was_ready:  # a scheduler that is loading has nothing to save, and would not hear us
            await asyncio.wait([scheduler_ended], timeout=SHUTDOWN_S)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    async def _announce(self) -> None:
        try:
            await self._client.wait_ready()
            self._ready.set_result(None)
        except KtliteError as error:
            self._ready.set_exception(error)


def _until_finish(events: queue.SimpleQueue[Event | Future[None]]) -> Iterator[Event]:
    while not isinstance(event := events.get(), Future):
        yield event
        if isinstance(event, Finish):
            return
    error = event.exception()
    raise KtliteError(str(error)) from (None if isinstance(error, BackendError) else error)
