"""Prefill, one layer at a time, so that decode, short prompts and aborts never wait for a whole chunk."""

import logging
import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor

from gpu_attention.tokens import PAGE_TOKENS
from ktlite.engine.cache import SnapshotKind
from ktlite.engine.outbox import Outbox
from ktlite.engine.runner.prefill import Chunk
from ktlite.engine.runner.prompt_rows import UnreadRowsError, Waiting
from ktlite.engine.runner.runner import Runner
from ktlite.engine.scheduler.chunking import PlannedChunk, long_chunks, plan_next_needed, short_chunks, snapshot_points
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.errors import ExpertReadError
from ktlite.family.batch import SnapshotOrder
from ktlite.waiting import LOG_INTERVAL_S

log = logging.getLogger(__name__)

_SHORT_SHARE = 3  # while both run, short prompts get this many times a long one's time

Snapshots = dict[SnapshotOrder, SnapshotKind]


class JobKind(Enum):
    SHORT = auto()  # a batch of short prompts
    LONG = auto()  # a chunk of one long prompt


@dataclass
class PrefillJob:
    """One forward pass, which pauses after each layer."""

    chunks: list[PlannedChunk]
    snapshots: list[Snapshots]  # reserved for each chunk
    layers: Generator[Waiting | None, None, list[Tensor]]
    layers_done: int = 0
    aborted: set[Sequence] = field(default_factory=set)  # they keep their pages while the job writes to them


class Prefilling:
    """At most one job of each kind is under way."""

    def __init__(self, runner: Runner, scheduler: Scheduler, outbox: Outbox, chunk_tokens: int) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._outbox = outbox
        self.chunk_tokens = chunk_tokens
        self._fewer_tokens: int | None = None  # after the GPU has run out of memory
        self._jobs: dict[JobKind, PrefillJob] = {}
        self._owed_to_short_s = 0.0
        self._logged_at = time.monotonic()

    @property
    def has_work(self) -> bool:
        return not all(sequence.decoding for sequence in self._scheduler.running)

    def step(self) -> None:
        """Run one layer of one job. No decode step may be in flight: they share the mailbox and the staging slots."""
        self._start_jobs()
        both_run = len(self._jobs) == len(JobKind)
        if both_run:
            kind = JobKind.SHORT if self._owed_to_short_s >= 0 else JobKind.LONG
        else:
            (kind,) = self._jobs
        job = self._jobs[kind]
        started = time.monotonic()
        try:
            self._advance(kind, job)
        except torch.OutOfMemoryError:
            self._jobs.pop(kind, None)
            self._restart_in_smaller_chunks(job)
        except UnreadRowsError as error:
            del self._jobs[kind]
            self._restart(job, error.by_lane)
        except ExpertReadError as error:
            del self._jobs[kind]
            self._restart(job, {chunk.sequence.lane: str(error) for chunk in job.chunks})
        took = time.monotonic() - started

        if not both_run:
            self._owed_to_short_s = 0
        elif kind is JobKind.LONG:
            self._owed_to_short_s += _SHORT_SHARE * took
        else:
            self._owed_to_short_s -= took

    def rest(self) -> None:
        """Whatever took the memory may be gone by the next request."""
        self._fewer_tokens = None

    def abort(self, sequence: Sequence) -> bool:
        """Returns whether a job holds the sequence, and will see to its removal."""
        for kind, job in self._jobs.items():
            if any(chunk.sequence is sequence for chunk in job.chunks):
                job.aborted.add(sequence)
                if len(job.aborted) == len(job.chunks):
                    del self._jobs[kind]
                    for chunk, snapshots in zip(job.chunks, job.snapshots, strict=True):
                        self._discard(snapshots)
                        self._outbox.drop(chunk.sequence)
                return True
        return False

    def _advance(self, kind: JobKind, job: PrefillJob) -> None:
        try:
            pause = next(job.layers)
        except StopIteration as end:
            del self._jobs[kind]
            self._complete(job, end.value)
        else:
            if not isinstance(pause, Waiting):
                job.layers_done += 1
            self._log_progress(job)

    def _restart_in_smaller_chunks(self, job: PrefillJob) -> None:
        self._runner.experts.host.pools.wait()
        tokens = sum(end - start for _, start, end in job.chunks)
        if tokens > PAGE_TOKENS:
            self._fewer_tokens = max(tokens // 2 // PAGE_TOKENS, 1) * PAGE_TOKENS
            message = "Out of GPU memory. Until it is idle, prefill takes slower chunks of %d tokens"
            log.warning(message, self._fewer_tokens)
            self._restart(job, {})
        else:
            message = "The GPU is out of memory. Is another program using it?"
            self._restart(job, {chunk.sequence.lane: message for chunk in job.chunks})

    def _restart(self, job: PrefillJob, failures: dict[int, str]) -> None:
        """Some layers' state has moved on, so prompts start again from what is cached, unless their lane has failed."""
        for (sequence, _, _), snapshots in zip(reversed(job.chunks), reversed(job.snapshots), strict=True):
            self._discard(snapshots)
            if sequence not in self._outbox.replies:
                continue
            if sequence in job.aborted:
                self._outbox.drop(sequence)
            elif sequence.lane not in failures:
                self._outbox.replies[sequence].prompt_logprobs = []
                self._scheduler.remove(sequence)
                self._scheduler.waiting.appendleft(sequence)
            else:
                self._outbox.fail(sequence, failures[sequence.lane])

    def _start_jobs(self) -> None:
        busy = {chunk.sequence for job in self._jobs.values() for chunk in job.chunks}
        candidates = [each for each in self._scheduler.running if not each.decoding and each not in busy]
        tokens = self._fewer_tokens or self.chunk_tokens
        planned = {
            JobKind.SHORT: short_chunks(candidates, tokens, most=self._runner.decoder.sizes[-1]),
            JobKind.LONG: long_chunks(candidates, tokens),
        }
        for kind, chunks in planned.items():
            if chunks and kind not in self._jobs:
                # The scratch memory is the long job's, and a short one uses it only between that job's layers.
                spare_tokens = tokens - (chunks[0].end - chunks[0].start) if kind is JobKind.LONG else 0
                self._jobs[kind] = self._start_job(chunks, spare_tokens)

    def _start_job(self, chunks: list[PlannedChunk], spare_tokens: int) -> PrefillJob:
        snapshots = self._reserve_snapshots(chunks)
        inputs = []
        for chunk, orders in zip(chunks, snapshots, strict=True):
            sequence, start, end = chunk
            needed = plan_next_needed(chunk, self._scheduler.cache.snapshot_cost, self._runner.state.replay_tokens)
            following = len(sequence.tokens) - end
            ids = sequence.tokens[start:end]
            upcoming = sequence.tokens[end : end + len(ids)]
            spans = sequence.request.spans
            inputs.append(
                Chunk(sequence.lane, start, ids, following, list(orders), needed, upcoming, spans, spare_tokens)
            )
        return PrefillJob(chunks, snapshots, self._runner.prefiller.forward(inputs))

    def _reserve_snapshots(self, chunks: list[PlannedChunk]) -> list[Snapshots]:
        """The slots may be few, so each chunk gets its most useful snapshot before any gets a second."""
        cache = self._scheduler.cache
        costs = cache.snapshot_cost, self._runner.state.replay_tokens
        wanted = [
            (usefulness, index, position, kind)
            for index, chunk in enumerate(chunks)
            if self._scheduler.needs_snapshots and chunk.sequence.request.use_cache
            for usefulness, (position, kind) in enumerate(snapshot_points(chunk, *costs).items())
        ]
        reserved = [Snapshots() for _ in chunks]
        for _, index, position, kind in sorted(wanted):
            sequence = chunks[index].sequence
            if not cache.has_snapshot(sequence.keys, position // PAGE_TOKENS):
                if (slot := cache.reserve_snapshot()) is None:
                    break
                reserved[index][SnapshotOrder(sequence.lane, position, slot)] = kind
        return reserved

    def _complete(self, job: PrefillJob, outputs: list[Tensor]) -> None:
        last_rows = {}
        finite = torch.stack([hidden.sum(dtype=torch.float32) for hidden in outputs]).isfinite().tolist()
        for chunk, snapshots, hidden, is_finite in zip(job.chunks, job.snapshots, outputs, finite, strict=True):
            sequence = chunk.sequence
            is_finite = is_finite and self._score(chunk, hidden)
            if is_finite:
                self._keep(chunk, snapshots)
            else:
                self._discard(snapshots)
            if sequence in job.aborted:
                self._outbox.drop(sequence)
            elif not is_finite:
                self._outbox.fail_not_finite(sequence)
            elif not sequence.remaining and not sequence.request.max_tokens:
                self._outbox.end_without_tokens(sequence)
            elif not sequence.remaining:
                sequence.decoding = True
                last_rows[sequence] = hidden[-1]
        if last_rows:
            self._draw_first_tokens(last_rows)

    def _score(self, chunk: PlannedChunk, hidden: Tensor) -> bool:
        """Add the prompt's log-probabilities to the reply, if they are wanted. Returns whether they are finite."""
        sequence, start, end = chunk
        request = sequence.request
        if not sequence.needs_every_logit:
            return True
        scores = self._runner.prefiller.score(hidden, request.prompt[start + 1 : end + 1], request.logprobs or 0)
        self._outbox.replies[sequence].prompt_logprobs += scores
        return all(math.isfinite(score.chosen) for score in scores)

    def _keep(self, chunk: PlannedChunk, snapshots: Snapshots) -> None:
        sequence, start, end = chunk
        self._scheduler.advance(sequence, end - start)
        for order, kind in sorted(snapshots.items()):
            self._scheduler.cache.publish_snapshot(sequence.keys, order.position // PAGE_TOKENS, order.slot, kind)
        snapshots.clear()

    def _discard(self, snapshots: Snapshots) -> None:
        for order in snapshots:
            self._scheduler.cache.discard_snapshot(order.slot)
        snapshots.clear()

    def _draw_first_tokens(self, last_rows: dict[Sequence, Tensor]) -> None:
        sampler = self._runner.sampler
        sampler.logits[: len(last_rows)] = self._runner.prefiller.logits(torch.stack(list(last_rows.values())))
        samples = sampler.start([self._outbox.draws(sequence)[0] for sequence in last_rows])()
        for sequence, sample in zip(last_rows, samples, strict=True):
            if sequence.decoding:  # unless its grammar has failed it
                self._outbox.deliver(sequence, sample)

    def _log_progress(self, job: PrefillJob) -> None:
        now = time.monotonic()
        sequence, start, end = job.chunks[0]
        if job.layers_done == 1 and start == sequence.cached_tokens:
            self._logged_at = now
        elif now - self._logged_at > LOG_INTERVAL_S:
            self._logged_at = now
            done = start + (end - start) * job.layers_done // self._runner.experts.host.shape.layers
            log.info("%s: prefilled %d of %d tokens", sequence.request.id, done, len(sequence.tokens))
