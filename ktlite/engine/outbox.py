"""The open requests' replies. Every token and every ending passes through here, so each request ends once."""

import logging
import time

from ktlite.engine.reply import ReplyState
from ktlite.engine.runner.sampler import UNREAD, Draw, Sample
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.engine.scheduler.sequence import Sequence
from ktlite.messages import Output

log = logging.getLogger(__name__)


class Outbox:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.replies: dict[Sequence, ReplyState] = {}
        self._outputs: list[Output] = []

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    def take(self) -> list[Output]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    def draws(self, sequence: Sequence, most: int = 1) -> list[Draw]:
        """A sequence that has left its lane, or fails here, gets a draw that nobody reads."""
        try:
            if sequence.decoding:
                return self.replies[sequence].draws(sequence.lane, most)
        except ValueError as error:
            self.fail(sequence, str(error), refused=True)
        return [UNREAD]

    def commit(self, sequence: Sequence, sample: Sample) -> None:
        """A decoded position and the token drawn after it."""
        if sample.finite:
            self._scheduler.advance(sequence, 1)
        self.deliver(sequence, sample)

    def deliver(self, sequence: Sequence, sample: Sample) -> None:
        if not sample.finite:
            self.fail_not_finite(sequence)
            return
        try:
            finish = self.replies[sequence].accept(sample.token)
        except ValueError as error:
            self.fail(sequence, str(error), refused=True)
            return
        output = self._output(sequence)
        output.tokens = [sample.token]
        output.logprobs = [sample.logprob] if sample.logprob else []
        output.finish = finish
        sequence.tokens.append(sample.token)
        if output.finish:
            self.drop(sequence)

    def end_without_tokens(self, sequence: Sequence) -> None:
        self._output(sequence).finish = "length"
        self.drop(sequence)

    def fail(self, sequence: Sequence, message: str, refused: bool = False) -> None:
        self.report_error(sequence.request.id, message, refused)
        self.drop(sequence)

    def fail_not_finite(self, sequence: Sequence) -> None:
        self._scheduler.distrust(sequence)
        self.fail(sequence, f"The model produced NaN or infinity after token {sequence.computed} of this request.")

    def report_error(self, request_id: str, message: str, refused: bool) -> None:
        log.error("%s: %s", request_id, message)
        self._outputs.append(Output(id=request_id, finish="error", error=message, refused=refused))

    def drop(self, sequence: Sequence) -> None:
        del self.replies[sequence]
        self._scheduler.remove(sequence)

    def _output(self, sequence: Sequence) -> Output:
        reply = self.replies[sequence]
        scores = reply.prompt_logprobs
        reply.prompt_logprobs = []
        output = Output(
            id=sequence.request.id,
            cached_tokens=sequence.cached_tokens or 0,
            prompt_logprobs=scores,
            queue_s=sequence.admitted_at - sequence.arrived_at,
            running_s=time.monotonic() - sequence.admitted_at,
        )
        self._outputs.append(output)
        return output
