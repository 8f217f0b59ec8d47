"""Prefill, one layer at a time, so that decode, short prompts and aborts never wait for a whole chunk."""

import logging
import math
import time
from collections.abc import Generator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpu_attention.tokens import PAGE_TOKENS
from ktlite.engine.cache import SnapshotKind
from ktlite.engine.outbox import Outbox
from ktlite.engine.runner.prefill import Chunk
from ktlite.engine.runner.runner import Runner
from ktlite.engine.scheduler.chunking import Piece, long_pieces, short_pieces, snapshot_points
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.family.batch import SnapshotOrder

log = logging.getLogger(__name__)

_LOG_INTERVAL_S = 5
_SHORT_SHARE = 3  # while both run, short prompts get this many times a long one's time

Snapshots = dict[SnapshotOrder, SnapshotKind]


@dataclass
class _Job:
    pieces: list[Piece]
    snapshots: list[Snapshots]  # reserved for each piece
    layers: Generator[None, None, list[Tensor]]
    layers_done: int = 0
    aborted: set[Sequence] = field(default_factory=set)  # they keep their pages while the job writes to them


class Prefilling:
    """At most two jobs are under way: a chunk of one long prompt, and a batch of short ones."""

    def __init__(self, runner: Runner, scheduler: Scheduler, outbox: Outbox, chunk: int) -> None:
        self._runner, self._scheduler, self._outbox, self.chunk = runner, scheduler, outbox, chunk
        self._planned_chunk = chunk
        self._jobs: dict[str, _Job] = {}
        self._owed_to_short = 0.0  # seconds
        self._logged = time.monotonic()

    @property
    def has_work(self) -> bool:
        return not all(sequence.decoding for sequence in self._scheduler.running)

    def step(self) -> None:
        """Run one layer of one job. No decode step may be in flight: they share the mailbox and the staging slots."""
        self._start_jobs()
        contested = len(self._jobs) == 2
        kind = "long" if contested and self._owed_to_short < 0 else max(self._jobs)
        job, started = self._jobs[kind], time.monotonic()
        try:
            self._advance(kind, job)
        except torch.OutOfMemoryError:
            self._jobs.pop(kind, None)
            self._retreat(job)
        took = time.monotonic() - started
        self._owed_to_short = contested * (self._owed_to_short + (_SHORT_SHARE * took if kind == "long" else -took))

    def rest(self) -> None:
        """Whatever took the memory may be gone by the next request."""
        self.chunk = self._planned_chunk

    def abort(self, sequence: Sequence) -> bool:
        """Returns whether a job holds the sequence, and will see to its removal."""
        for kind, job in self._jobs.items():
            if any(piece.sequence is sequence for piece in job.pieces):
                job.aborted.add(sequence)
                if len(job.aborted) == len(job.pieces):
                    del self._jobs[kind]
                    for piece, snapshots in zip(job.pieces, job.snapshots, strict=True):
                        self._discard(snapshots)
                        self._outbox.drop(piece.sequence)
                return True
        return False

    def _advance(self, kind: str, job: _Job) -> None:
        try:
            next(job.layers)
        except StopIteration as end:
            del self._jobs[kind]
            self._complete(job, end.value)
        else:
            job.layers_done += 1
            self._log_progress(job)

    def _retreat(self, job: _Job) -> None:
        """Out of memory. Some layers' rings have moved on, so the prompts start again from what is cached."""
        self._runner.experts.host.pools.wait()
        tokens = sum(end - start for _, start, end in job.pieces)
        can_shrink = tokens > PAGE_TOKENS
        if can_shrink:
            self.chunk = max(tokens // 2 // PAGE_TOKENS, 1) * PAGE_TOKENS
            log.warning("Out of GPU memory. Until it is idle, prefill takes slower chunks of %d tokens", self.chunk)
        for (sequence, _, _), snapshots in zip(reversed(job.pieces), reversed(job.snapshots), strict=True):
            self._discard(snapshots)
            if sequence not in self._outbox.replies:
                continue
            if sequence in job.aborted:
                self._outbox.drop(sequence)
            elif can_shrink:
                self._outbox.replies[sequence].prompt_logprobs = []
                self._scheduler.remove(sequence)
                self._scheduler.waiting.appendleft(sequence)
            else:
                self._outbox.fail(sequence, "The GPU is out of memory. Is another program using it?")

    def _start_jobs(self) -> None:
        busy = {piece.sequence for job in self._jobs.values() for piece in job.pieces}
        candidates = [each for each in self._scheduler.running if not each.decoding and each not in busy]
        most = self._runner.decoder.sizes[-1]
        for kind, pieces in (
            ("short", short_pieces(candidates, self.chunk, most)),
            ("long", long_pieces(candidates, self.chunk)),
        ):
            if pieces and kind not in self._jobs:
                snapshots = [self._reserve_snapshots(piece) for piece in pieces]
                chunks = [
                    Chunk(sequence.lane, start, sequence.tokens[start:end], len(sequence.tokens) - end, list(orders))
                    for (sequence, start, end), orders in zip(pieces, snapshots, strict=True)
                ]
                self._jobs[kind] = _Job(pieces, snapshots, self._runner.prefiller.forward(chunks))

    def _reserve_snapshots(self, piece: Piece) -> Snapshots:
        sequence, cache, reserved = piece.sequence, self._scheduler.cache, Snapshots()
        if self._scheduler.needs_snapshots and sequence.request.use_cache:
            for position, kind in snapshot_points(piece).items():
                if not cache.has_snapshot(sequence.keys, position // PAGE_TOKENS):
                    if (slot := cache.reserve_snapshot()) is None:
                        break
                    reserved[SnapshotOrder(sequence.lane, position, slot)] = kind
        return reserved

    def _complete(self, job: _Job, outputs: list[Tensor]) -> None:
        last_rows = {}
        finite = torch.stack([hidden.sum(dtype=torch.float32) for hidden in outputs]).isfinite().tolist()
        for piece, snapshots, hidden, is_finite in zip(job.pieces, job.snapshots, outputs, finite, strict=True):
            sequence = piece.sequence
            is_finite = is_finite and self._score(piece, hidden)
            if is_finite:
                self._keep(piece, snapshots)
            else:
                self._discard(snapshots)
            if sequence in job.aborted:
                self._outbox.drop(sequence)
            elif not is_finite:
                self._outbox.fail_not_finite(sequence)
            elif not sequence.remaining and not sequence.request.max_tokens:
                self._outbox.end_without_tokens(sequence)
            elif not sequence.remaining:
                sequence.decoding, last_rows[sequence] = True, hidden[-1]
        if last_rows:
            self._draw_first_tokens(last_rows)

    def _score(self, piece: Piece, hidden: Tensor) -> bool:
        """Add the prompt's log-probabilities to the reply, if they are wanted. Returns whether they are finite."""
        sequence, start, end = piece
        request = sequence.request
        if not request.prompt_logprobs or sequence.generated:
            return True
        scores = self._runner.prefiller.score(hidden, request.prompt[start + 1 : end + 1], request.logprobs or 0)
        self._outbox.replies[sequence].prompt_logprobs += scores
        return all(math.isfinite(score.chosen) for score in scores)

    def _keep(self, piece: Piece, snapshots: Snapshots) -> None:
        sequence, start, end = piece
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

    def _log_progress(self, job: _Job) -> None:
        now = time.monotonic()
        sequence, start, end = job.pieces[0]
        if job.layers_done == 1 and start == sequence.cached_tokens:
            self._logged = now
        elif now - self._logged > _LOG_INTERVAL_S:
            self._logged = now
            done = start + (end - start) * job.layers_done // self._runner.experts.host.shape.layers
            log.info("%s: prefilled %d of %d tokens", sequence.request.id, done, len(sequence.tokens))
