"""What Chat Completions and Completions share: options for several choices, and chunks that carry them."""

from abc import abstractmethod
from typing import Annotated

from msgspec import Meta, Struct

from ktlite.server.backend import Delta, Finish
from ktlite.server.dialects.options import Options
from ktlite.server.dialects.reply import Json, ReplyWriter, timings
from ktlite.server.errors import openai_error
from ktlite.server.generation import GenerationJob
from ktlite.server.limits import MAX_CHOICES


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoiceOptions(Options, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None


class ChoicesReply(ReplyWriter):
    """No chunk has a choice before the first token, because benchmark clients stop their prefill clock at it."""

    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(self, job: GenerationJob, options: ChoiceOptions, model: str) -> None:
        super().__init__(job, self.id_prefix, model)
        self._streams_usage = bool(options.stream_options and options.stream_options.include_usage)
        self._token_ids: dict[int, list[int]] | None = {} if options.return_token_ids else None

    def send_choice(self, index: int, fields: Json, event: Delta | Finish | None = None) -> None:
        choice = {"index": index, "logprobs": None, "finish_reason": None, **fields}
        if self._token_ids is not None and isinstance(event, Delta) and event.token is not None:
            self._token_ids.setdefault(index, []).append(event.token)
            choice["token_ids"] = [event.token]
        chunk = self._envelope(self.chunk_object, [choice])
        if isinstance(event, Finish):
            chunk["timings"] = timings(event)
        self.send(chunk)

    def keep_alive(self) -> None:
        self.send_line(b": keep-alive")

    def end(self) -> None:
        if self._streams_usage:
            self.send(self._envelope(self.chunk_object, []) | self._totals())
        self.send_line(b"data: [DONE]")

    def fail(self, error: Exception) -> None:
        self.send(openai_error(error))
        self.send_line(b"data: [DONE]")

    def whole(self) -> Json:
        choices = []
        for index, finish in sorted(self.finishes.items()):
            choices.append({"index": index, **self.whole_choice(index), "finish_reason": finish.reason})
            if self._token_ids is not None:
                choices[-1]["token_ids"] = self._token_ids.get(index, [])
        return self._envelope(self.whole_object, choices) | self._totals()

    @abstractmethod
    def whole_choice(self, index: int) -> Json: ...

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _totals(self) -> Json:
        return {"usage": self._usage_fields(), "timings": timings(self.finishes[0])}

    def _usage_fields(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
