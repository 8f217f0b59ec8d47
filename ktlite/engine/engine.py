"""Requests in, tokens out. One thread owns the engine and calls `step` for as long as there is work."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

import msgspec

from ktlite.engine.outbox import Outbox
from ktlite.engine.prefilling import Prefilling
from ktlite.engine.reply import ReplyState
from ktlite.engine.runner.runner import Runner
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.engine.speculating import Speculation
from ktlite.family.chat.constraint import Constraint
from ktlite.messages import FirstProfile, Generate, Output, Ready, Status, Steps
from ktlite.profile.recorder import Recorder

_PREFILL_TURN_S = 0.1  # how long prefill may keep running streams waiting, give or take a layer
_DECODE_SHARE = 0.2  # of the time that prefill took, what decode then gets


class Grammars(Protocol):
    def start(self, grammar: str, stop_tokens: list[int]) -> Constraint: ...


class Engine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        grammars: Grammars,
        limits: Ready,
        chunk: int,
        prefix_cache: bool,
        first_profile: Callable[[], FirstProfile],
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.limits = limits
        self.first_profile = first_profile
        self._recorder = Recorder()
        runner.experts.on_step = self._recorder.note_routing
        runner.experts.on_drafting = self._recorder.note_drafting
        self._grammars = grammars
        self._prefix_cache = prefix_cache
        self._outbox = Outbox(scheduler)
        self._prefilling = Prefilling(runner, scheduler, self._outbox, chunk)
        self.speculation = Speculation(runner, scheduler, self._outbox)
        self._prefill_seconds = 0.0  # since decode last ran
        self._decode_until = 0.0
        self._rested = True

    @property
    def has_work(self) -> bool:
        return bool(self._outbox.replies) or self._outbox.has_outputs or self.speculation.has_work

    def compile(self, request: Generate) -> Constraint | None:
        """The only method that another thread may call."""
        return self._grammars.start(request.grammar, request.stop_tokens) if request.grammar else None

    def add(self, request: Generate, compiled: Future[Constraint | None] | None = None) -> None:
        """`compiled` is a finished call of `compile`. Without it, that call is made here."""
        request = msgspec.structs.replace(request, use_cache=request.use_cache and self._prefix_cache)
        try:
            self._check(request)
            request = self._with_accepted_spans(request)
            constraint = compiled.result() if compiled else self.compile(request)
        except ValueError as error:
            self._outbox.report_error(request.id, str(error), refused=True)
            return
        sequence = Sequence.of(request)
        self._outbox.replies[sequence] = ReplyState(request, self.limits.vocab_size, constraint)
        self.scheduler.add(sequence)

    def abort(self, request_id: str) -> None:
        sequence = next((each for each in self._outbox.replies if each.request.id == request_id), None)
        if sequence is not None and not self._prefilling.abort(sequence):
            self._outbox.drop(sequence)

    def step(self) -> list[Output]:
        """One decode step, or one layer of prefill."""
        if self._rested:
            self._recorder.lap(None, 0)
        self._rested = False
        self.scheduler.admit()
        started = time.monotonic()
        replying = self.speculation.has_work
        prefilled = False
        if self._prefill_seconds > _PREFILL_TURN_S:
            self._decode_until = started + _DECODE_SHARE * self._prefill_seconds
            self._prefill_seconds = 0
        if replying and (started < self._decode_until or not self._prefilling.has_work):
            self.speculation.step()
            self._prefill_seconds = 0
        elif self.speculation.in_flight:
            self.speculation.drain()
        elif self._prefilling.has_work:
            self._prefilling.step()
            prefilled = True
            self._prefill_seconds += time.monotonic() - started
        if (ram := self.runner.experts.slots.ram) and not self._prefilling.has_work:
            ram.stop_reading_ahead()
        if not self.speculation.has_work:
            self.runner.experts.decode.end_burst()
        outputs = self._outbox.take()
        tokens = sum(len(output.tokens) for output in outputs)
        self._recorder.lap(("waiting" if prefilled else "decode") if replying else None, tokens)
        return outputs

    def rest(self) -> bool:
        """With no work: audit the cache once, and write it to its folder. Returns whether more is left to write."""
        if not self._rested:
            self._rested = True
            self.scheduler.cache.audit()
            self._prefilling.rest()
        return self.scheduler.cache.idle()

    def status(self) -> Status:
        experts = self.runner.experts
        scheduler = self.scheduler
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_usage=scheduler.cache.held_pages / (len(self.runner.state.pages) - 1),
            expert_uses=experts.uses,
            expert_hits=experts.hits,
            expert_ram_hits=experts.uses - experts.hits - experts.disk_hits,
            expert_disk_hits=experts.disk_hits,
            disk_reads=experts.slots.ram.reads if experts.slots.ram else 0,
            disk_seconds=experts.disk_seconds,
            promotions=experts.slots.promotions,
            drafted_tokens=self.speculation.drafted,
            accepted_tokens=self.speculation.accepted,
            saved_seconds=self.speculation.policy.saved_seconds,
        )

    def take_steps(self) -> Steps | None:
        """For the profile: the decode steps since the last call, if there were any."""
        return self._recorder.take(self.runner.experts.slots.placement.slot_of >= 0, self.status())

    def _with_accepted_spans(self, request: Generate) -> Generate:
        if not request.spans:
            return request
        if self.runner.images is None:
            raise ValueError("This model cannot see images.")
        return msgspec.structs.replace(request, spans=self.runner.images.accept(request))

    def _check(self, request: Generate) -> None:
        """The front end has checked all this, but an id out of range would take the GPU down."""
        limits = self.limits
        if not request.prompt or len(request.prompt) + request.max_tokens > limits.max_model_len:
            raise ValueError(
                f"The prompt must not be empty, and must fit {limits.max_model_len} tokens with its reply."
            )
        end_of_reasoning = [request.reasoning_budget.end_token] if request.reasoning_budget else []
        for ids in (request.prompt, request.stop_tokens, request.sampling.logit_bias, end_of_reasoning):
            if ids and not 0 <= min(ids) <= max(ids) < limits.vocab_size:
                raise ValueError(f"Token ids must lie between 0 and {limits.vocab_size - 1}.")
