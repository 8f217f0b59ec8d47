"""What every dialect's reply is built on."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from ktlite.server.backend import (
    CallAbandoned,
    CallArguments,
    CallStart,
    Candidate,
    Delta,
    Echo,
    Event,
    Finish,
    Logprobs,
    Prepared,
    Usage,
)
from ktlite.server.generation import GenerationJob

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ReplyWriter(ABC):
    """Takes a job's events, and gives frames as they come and the whole body at the end.

    Streamed and whole replies go through the same methods, so they cannot disagree.
    """

    def __init__(self, job: GenerationJob, id_prefix: str, model: str) -> None:
        self.job = job
        self.id = new_id(id_prefix)
        self.model = model
        self.created = int(time.time())
        self.finishes: dict[int, Finish] = {}
        self._frames: list[bytes] = []

    @property
    def finished(self) -> bool:
        return len(self.finishes) == self.job.choices

    def feed(self, choice: int, event: Event) -> None:
        match event:
            case Delta():
                self.on_delta(choice, event)
            case CallStart():
                self.on_call(choice, event)
            case CallArguments():
                self.on_arguments(choice, event)
            case CallAbandoned():
                self.on_abandoned(choice)
            case Echo():
                self.on_echo(choice, event)
            case Finish():
                self.finishes[choice] = event
                self.on_finish(choice, event)

    def take_frames(self) -> bytes:
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames

    def send(self, data: Json, event: str | None = None) -> None:
        if self.job.stream:
            head = b"" if event is None else b"event: %s\n" % event.encode()
            self._frames.append(b"%sdata: %s\n\n" % (head, msgspec.json.encode(data)))

    def send_line(self, line: bytes) -> None:
        self._frames.append(line + b"\n\n")

    def usage(self) -> Usage:
        """Of all choices, with each prompt counted once."""
        every = [finish.usage for finish in self.finishes.values()]
        firsts = [finish.usage for choice, finish in self.finishes.items() if choice % self.job.n == 0]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in firsts),
            cached_tokens=sum(usage.cached_tokens for usage in firsts),
            completion_tokens=sum(usage.completion_tokens for usage in every),
            reasoning_tokens=sum(usage.reasoning_tokens for usage in every),
        )

    def start(self, prepared: Sequence[Prepared]) -> None:  # noqa: B027
        """Frames that go out with the headers."""

    def end(self) -> None:  # noqa: B027
        """Frames that follow the last choice's finish."""

    def on_echo(self, choice: int, echo: Echo) -> None:
        raise TypeError(f"{self.job.api} asked for no echo")

    def on_call(self, choice: int, call: CallStart) -> None:
        raise TypeError(f"{self.job.api} offered no tools")

    def on_arguments(self, choice: int, piece: CallArguments) -> None:
        raise TypeError(f"{self.job.api} offered no tools")

    def on_abandoned(self, choice: int) -> None:
        raise TypeError(f"{self.job.api} offered no tools")

    @abstractmethod
    def on_delta(self, choice: int, delta: Delta) -> None: ...

    @abstractmethod
    def on_finish(self, choice: int, finish: Finish) -> None: ...

    @abstractmethod
    def keep_alive(self) -> None:
        """A frame that this dialect's clients count as progress."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """End a stream whose status line is already sent."""

    @abstractmethod
    def whole(self) -> Json: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def timings(finish: Finish) -> Json:
    """llama.cpp's, which its clients show."""
    fields: Json = {"cache_n": finish.usage.cached_tokens}
    for name, tokens, seconds, speed in (
        ("prompt", finish.usage.prefilled_tokens, finish.timing.prefill_s, finish.prefill_speed),
        ("predicted", finish.usage.completion_tokens, finish.timing.decode_s, finish.decode_speed),
    ):
        fields[f"{name}_n"] = tokens
        fields[f"{name}_ms"] = 1000 * seconds
        fields[f"{name}_per_token_ms"] = 1000 / speed if speed else 0.0
        fields[f"{name}_per_second"] = speed
    return fields


def spelling(candidate: Candidate) -> str:
    """Escaped where it is not whole characters, so that different tokens stay different."""
    return candidate.piece.decode(errors="backslashreplace")


def finite_logprob(candidate: Candidate) -> float | None:
    return None if candidate.logprob is None else max(candidate.logprob, LOWEST_LOGPROB)


def logprobs_entry(logprobs: Logprobs) -> Json:
    """One token, in the form that Chat Completions and Responses share."""

    def entry(candidate: Candidate) -> Json:
        return {"token": spelling(candidate), "logprob": finite_logprob(candidate), "bytes": list(candidate.piece)}

    return entry(logprobs.chosen) | {"top_logprobs": [entry(candidate) for candidate in logprobs.top]}
