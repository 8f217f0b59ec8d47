"""What every dialect shares: admission to the queue, fan-out over choices, and metrics."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager

from msgspec import Struct
from starlette.exceptions import HTTPException

from ktlite.server.backend import (
    Backend,
    BackendError,
    Delta,
    Event,
    Finish,
    GenerationRequest,
    InvalidRequest,
    Prepared,
    Unavailable,
)
from ktlite.server.limits import MAX_CHOICES
from ktlite.server.metrics import Metrics

logger = logging.getLogger(__name__)

Sink = Callable[[int, Event], Awaitable[None]]  # takes a choice's index and its next event


class GenerationJob(Struct, frozen=True, kw_only=True):
    """What one HTTP request asks for: `n` choices for each of its prompts."""

    api: str
    requests: tuple[GenerationRequest, ...]
    n: int = 1
    seed: int | None = None
    stream: bool = False

    @property
    def choices(self) -> int:
        return len(self.requests) * self.n

    def seed_of(self, choice: int) -> int | None:
        """The first choice keeps the client's seed. The stride keeps the others apart from the seeds next to it."""
        return None if self.seed is None else (self.seed + choice % self.n * 0x9E3779B97F4A7C15) % 2**63


class Generation:
    """An admitted job."""

    def __init__(self, job: GenerationJob, prepared: list[Prepared], metrics: Metrics, arrival: float) -> None:
        self.prepared = prepared
        self._job = job
        self._metrics = metrics
        self._arrival = arrival

    async def run(self, request_id: str, sink: Sink) -> None:
        """One choice's failure aborts the rest, and cancelling this aborts them all."""
        try:
            async with asyncio.TaskGroup() as group:
                for choice in range(self._job.choices):
                    name = request_id if self._job.choices == 1 else f"{request_id}-{choice}"
                    group.create_task(self._run_choice(choice, name, sink))
        except ExceptionGroup as failures:
            first_failure = failures.exceptions[0]
        else:
            return
        raise first_failure

    async def _run_choice(self, choice: int, name: str, sink: Sink) -> None:
        ending = "aborted"
        tokens = 0
        first_token = 0.0
        try:
            stream = self.prepared[choice // self._job.n].generate(name, self._job.seed_of(choice))
            async with aclosing(stream) as events:
                async for event in events:
                    if isinstance(event, Delta) and event.token is not None:
                        tokens += 1
                        if tokens == 1:
                            first_token = time.monotonic()
                            self._metrics.first_token.observe(first_token - self._arrival)
                    elif isinstance(event, Finish):
                        ending = event.reason
                        self._record(name, event, first_token)
                    await sink(choice, event)
            if ending == "aborted":
                raise BackendError("the engine dropped the request without an ending")
        except Exception as error:
            ending = "error"
            logger.error("%s failed: %s", name, error, exc_info=not isinstance(error, BackendError))
            raise
        finally:
            self._metrics.generated_tokens.inc(tokens)
            self._metrics.replies.labels(self._job.api, ending).inc()
            if ending == "aborted":
                logger.info("%s aborted after %d tokens", name, tokens)

    def _record(self, name: str, finish: Finish, first_token: float) -> None:
        now = time.monotonic()
        usage = finish.usage
        metrics = self._metrics
        metrics.prompt_tokens.inc(usage.prompt_tokens)
        metrics.cached_tokens.inc(usage.cached_tokens)
        if usage.cached_tokens:
            metrics.cache_hits.inc()
        metrics.duration.observe(now - self._arrival)
        if usage.completion_tokens > 1:
            metrics.per_token.observe((now - first_token) / (usage.completion_tokens - 1))
        counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        logger.info(
            "%s: %d prompt tokens (%d cached), %d new, %.2f s, %s", name, *counts, now - self._arrival, finish.reason
        )


class Admission:
    def __init__(self, backend: Backend, metrics: Metrics, max_queue: int) -> None:
        self._backend = backend
        self._metrics = metrics
        self._max_queue = max_queue
        self._admitted = 0

    @asynccontextmanager
    async def admit(self, job: GenerationJob) -> AsyncIterator[Generation]:
        """Hold the job's places in the queue. Everything that can refuse it does so on entry."""
        arrival = time.monotonic()
        if job.choices > (most := min(MAX_CHOICES, self._max_queue)):
            raise InvalidRequest(f"the request asks for {job.choices} choices, and the limit is {most}", "n")
        with self.places(job.choices):
            prepared = [await self._backend.prepare(request) for request in job.requests]
            yield Generation(job, prepared, self._metrics, arrival)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        _require_ready(self._backend)
        if self._admitted + count > self._max_queue:
            raise HTTPException(429, f"the queue of {self._max_queue} requests is full; retry, or raise --max-queue")
        self._admitted += count
        try:
            yield
        finally:
            self._admitted -= count


def _require_ready(backend: Backend) -> None:
    health = backend.health()
    if health.state != "ready":
        summary = "the model is still loading" if health.state == "loading" else "the engine has stopped"
        raise Unavailable(f"{summary}: {health.detail}" if health.detail else summary)
