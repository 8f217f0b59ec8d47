"""`ktlite.LLM`."""

import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, Unpack, overload

from msgspec.structs import replace

from ktlite.config import SERVE_ONLY, load_config
from ktlite.errors import ConfigError
from ktlite.launch.preflight import obtain_model
from ktlite.llm.background import Background
from ktlite.llm.options import ChatOptions, Messages, Options, Prompt, chat_job, completion_job
from ktlite.llm.replies import CallPiece, Piece, Reply
from ktlite.server.backend import CallAbandoned, CallArguments, CallStart, Delta, Event, Finish, Prepared
from ktlite.server.generation import GenerationJob
from ktlite.waiting import waiting

Stream = Generator[Piece, None, None]

_QUIET_S = 5  # a shorter wait leaves the program's terminal alone


class LLM:
    """A model, loaded and ready once this returns. Threads may share it, and every failure is a `KtliteError`.

    `settings` are the flags of `ktlite serve`, and win over those in the TOML file `config`.
    """

    def __init__(
        self, model: str | PathLike[str] | None = None, *, config: str | PathLike[str] | None = None, **settings: Any
    ) -> None:
        for name in settings:
            if name in SERVE_ONLY:
                raise ConfigError(f"{name} is a setting that only `ktlite serve` has.")
        if model is not None:
            settings["model"] = model
        plain = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in settings.items()}
        resolved = load_config(None if config is None else Path(config), **plain)
        self._engine = Background(resolved, obtain_model(resolved))
        self._close = weakref.finalize(self, self._engine.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the GPU and the RAM. It also happens when the object is dropped, and when the program ends."""
        self._close()

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[Options]) -> list[Reply]: ...
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Reply | list[Reply]:
        """Continue a text or a list of token ids, with no chat format. A list of prompts runs as a batch."""
        if _is_batch(prompt):
            return self._run([completion_job(each, options) for each in prompt])
        return self._run([completion_job(prompt, options)])[0]

    @overload
    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def chat(self, messages: Sequence[Messages], **options: Unpack[ChatOptions]) -> list[Reply]: ...
    def chat(self, messages: Any, **options: Unpack[ChatOptions]) -> Reply | list[Reply]:
        """Answer a user's text, or messages in OpenAI's form. A list of either runs as a batch."""
        if _is_batch(messages):
            return self._run([chat_job(each, options, self._engine.can_see) for each in messages])
        return self._run([chat_job(messages, options, self._engine.can_see)])[0]

    def stream_generate(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Closing or dropping the stream stops the reply."""
        job = completion_job(prompt, options)
        return self._stream(self._engine.prepare(job), job.seed_of(0))

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        """Closing or dropping the stream stops the reply."""
        job = chat_job(messages, options, self._engine.can_see)
        job = replace(job, requests=(replace(job.requests[0], stream_calls=True),))
        return self._stream(self._engine.prepare(job), job.seed_of(0))

    def _stream(self, prepared: Prepared, seed: int | None) -> Stream:
        with self._engine.generating(prepared, seed) as events:
            with waiting("Waiting for the first token", quiet_s=_QUIET_S):
                first = list(islice(events, 1))
            yield from _pieces(chain(first, events))

    def _run(self, jobs: list[GenerationJob]) -> list[Reply]:
        replies: list[Reply] = []

        def progress() -> str:
            return f"{len(replies)} of {len(jobs)} replies" if len(jobs) > 1 else ""

        with waiting("Generating", progress, _QUIET_S), ExitStack() as running:
            # A bad one stops all before any runs.
            requests = [(self._engine.prepare(job), job.seed_of(0)) for job in jobs]
            streams = [running.enter_context(self._engine.generating(*request)) for request in requests]
            for events in streams:
                replies += [piece.reply for piece in _pieces(events) if piece.reply]
        return replies


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and all(isinstance(each, str | list | tuple) for each in prompt)


def _pieces(events: Iterable[Event]) -> Iterator[Piece]:
    deltas: list[Delta] = []
    calls: list[tuple[CallStart, list[str]]] = []
    for event in events:
        match event:
            case Delta():
                deltas.append(event)
                yield Piece(event.text, event.reasoning)
            case CallStart():
                calls.append((event, []))
                yield Piece(tool_call=CallPiece(event.id, event.name, ""))
            case CallArguments():
                start, arguments = calls[-1]
                arguments.append(event.text)
                yield Piece(tool_call=CallPiece(start.id, start.name, event.text))
            case CallAbandoned():
                calls.pop()
            case Finish():
                yield Piece(reply=_reply(deltas, calls, event), finish_reason=event.reason)


def _reply(deltas: list[Delta], calls: list[tuple[CallStart, list[str]]], finish: Finish) -> Reply:
    scores = [delta.logprobs.chosen.logprob for delta in deltas if delta.logprobs]
    return Reply(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=[
            {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": "".join(arguments)}}
            for start, arguments in calls
        ],
        finish_reason=finish.reason,
        prompt_tokens=finish.usage.prompt_tokens,
        cached_tokens=finish.usage.cached_tokens,
        tokens=[delta.token for delta in deltas if delta.token is not None],
        logprobs=[score for score in scores if score is not None],
    )
