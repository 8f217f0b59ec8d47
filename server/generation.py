"""What every dialect shares: fan-out over choices, and each reply's metrics and line in the log."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from msgspec import Struct, field

from ktlite.server.backend import BackendError, Delta, Event, Finish, GenerationRequest, Prepared
from ktlite.server.defaults import RequestDefaults
from ktlite.server.loops import LoopWatch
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
    api_defaults: RequestDefaults = field(default_factory=RequestDefaults)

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
        first_token_s = None
        loops = LoopWatch()
        try:
            stream = self.prepared[choice // self._job.n].generate(name, self._job.seed_of(choice))
            async with aclosing(stream) as events:
                async for event in events:
                    if isinstance(event, Delta) and event.token is not None:
                        tokens += 1
                        if tokens == 1:
                            first_token_s = time.monotonic() - self._arrival
                            self._metrics.count_first_token(first_token_s)
                        if period := loops.push(event.token):
                            logger.warning("%s is in a loop: it keeps repeating the same %d tokens", name, period)
                            self._metrics.count_loop()
                    elif isinstance(event, Finish):
                        ending = event.reason
                        self._record(name, event, first_token_s)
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

    def _record(self, name: str, finish: Finish, first_token_s: float | None) -> None:
        duration_s = time.monotonic() - self._arrival
        if first_token_s is None:  # the prompt was only scored
            first_token_s = duration_s
        self._metrics.count_finish(finish, first_token_s, duration_s)
        usage = finish.usage
        parts = (
            f"queued {finish.timing.queue_s:.2f} s",
            f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached) at {finish.prefill_speed:.0f} tok/s",
            f"first token after {first_token_s:.2f} s",
            f"{usage.completion_tokens} new at {finish.decode_speed:.1f} tok/s",
            f"{finish.reason} after {duration_s:.2f} s",
        )
        logger.info("%s: %s", name, ", ".join(parts))
