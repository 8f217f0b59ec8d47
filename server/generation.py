"""What every dialect shares: fan-out over choices, and each reply's metrics and line in the log."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from msgspec import Struct, field
from msgspec.structs import replace

from ktlite.server.backend import BackendError, Delta, Event, Finish, GenerationRequest, Prefilled, Prepared, Progress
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
        prepared = self.prepared[choice // self._job.n]
        record = _ReplyRecord(prepared.prompt_tokens, self._arrival)
        loops = LoopWatch()
        try:
            async with aclosing(prepared.generate(name, self._job.seed_of(choice))) as events:
                async for event in events:
                    record.note(event)
                    if isinstance(event, Delta) and event.token is not None:
                        if record.tokens == 1:
                            self._metrics.count_first_token(record.first_token_s)
                        if period := loops.push(event.token):
                            logger.warning("%s is in a loop: it keeps repeating the same %d tokens", name, period)
                            self._metrics.count_loop()
                    elif isinstance(event, Finish):
                        ending = event.reason
                        self._metrics.count_finish(event, record.first_token_s, record.elapsed_s)
                        logger.info("%s: %s", name, record.summary(ending))
                    await sink(choice, event)
            if ending == "aborted":
                raise BackendError("the engine dropped the request without an ending")
        except Exception as error:
            ending = "error"
            is_ours = not isinstance(error, BackendError)
            logger.error("%s: %s: %s", name, record.summary("failed"), error, exc_info=is_ours)
            raise
        finally:
            self._metrics.generated_tokens.inc(record.tokens)
            self._metrics.replies.labels(self._job.api, ending).inc()
            if ending == "aborted":
                logger.info("%s: %s", name, record.summary(ending))


class _ReplyRecord:
    """What the log says of a reply, however it ends."""

    def __init__(self, prompt_tokens: int, arrival: float) -> None:
        self.tokens = 0
        self.first_token_s = 0.0  # from the request's arrival
        self._last_token_s = 0.0
        self._prompt_tokens = prompt_tokens
        self._arrival = arrival
        self._reported: Progress | None = None  # by the backend

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._arrival

    def note(self, event: Event) -> None:
        if isinstance(event, Prefilled):
            self._reported = event
            self.first_token_s = self._last_token_s = self.elapsed_s
        elif isinstance(event, Finish):
            self._reported = event
        elif isinstance(event, Delta) and event.token is not None:
            self.tokens += 1
            self._last_token_s = self.elapsed_s

    def summary(self, ending: str) -> str:
        end = f"{ending} after {self.elapsed_s:.2f} s"
        if (progress := self._progress()) is None:
            return f"{self._prompt_tokens} prompt tokens, no first token, {end}"
        usage = progress.usage
        parts = (
            f"queued {progress.timing.queue_s:.2f} s",
            f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached) at {progress.prefill_speed:.0f} tok/s",
            f"first token after {self.first_token_s:.2f} s",
            f"{usage.completion_tokens} new at {progress.decode_speed:.1f} tok/s",
            end,
        )
        return ", ".join(parts)

    def _progress(self) -> Progress | None:
        """Only a `Finish` brings the engine's own measure of decode."""
        if not isinstance(self._reported, Prefilled):
            return self._reported
        return Progress(
            usage=replace(self._reported.usage, completion_tokens=self.tokens),
            timing=replace(self._reported.timing, decode_s=self._last_token_s - self.first_token_s),
        )
