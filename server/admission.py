"""Which requests are let in: the queue's limit, and none while the engine loads or the server stops."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.exceptions import HTTPException

from ktlite.server.backend import Backend, Health, InvalidRequest, Unavailable
from ktlite.server.generation import Generation, GenerationJob
from ktlite.server.limits import MAX_CHOICES
from ktlite.server.metrics import Metrics
from ktlite.server.settings import ServerSettings

_NOT_READY = {
    "loading": "the model is still loading",
    "stopping": "the server is stopping",
    "dead": "the engine has stopped",
}


class Admission:
    def __init__(self, backend: Backend, settings: ServerSettings) -> None:
        self._backend = backend
        self._max_queue = settings.max_queue
        self._defaults = settings.defaults
        self._is_stopping = False
        self._drained = asyncio.Event()
        self.admitted = 0
        self.metrics = Metrics(backend, self.health)

    def health(self) -> Health:
        health = self._backend.health()
        return Health("stopping") if self._is_stopping and health.state == "ready" else health

    async def drain(self) -> None:
        """Lets no more requests in, and returns when those in progress have ended."""
        self._is_stopping = True
        if self.admitted:
            await self._drained.wait()

    @asynccontextmanager
    async def admit(self, job: GenerationJob) -> AsyncIterator[Generation]:
        """Hold the job's places in the queue. Everything that can refuse it does so on entry."""
        arrival = time.monotonic()
        if job.choices > (most := min(MAX_CHOICES, self._max_queue)):
            raise InvalidRequest(f"the request asks for {job.choices} choices, and the limit is {most}", "n")
        with self.places(job.choices):
            requests = (job.api_defaults.fill(self._defaults.fill(request)) for request in job.requests)
            prepared = [await self._backend.prepare(request) for request in requests]
            yield Generation(job, prepared, self.metrics, arrival)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        if (health := self.health()).state != "ready":
            summary = _NOT_READY[health.state]
            raise Unavailable(f"{summary}: {health.detail}" if health.detail else summary)
        if self.admitted + count > self._max_queue:
            raise HTTPException(429, f"the queue of {self._max_queue} requests is full; retry, or raise --max-queue")
        self.admitted += count
        try:
            yield
        finally:
            self.admitted -= count
            if self._is_stopping and not self.admitted:
                self._drained.set()
