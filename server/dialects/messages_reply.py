"""Replies of Anthropic's Messages API."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from ktlite.server.backend import CallArguments, CallStart, Delta, Finish, Prepared, Usage
from ktlite.server.dialects.messages_request import MessagesBody
from ktlite.server.dialects.reply import Json, ReplyWriter, timings
from ktlite.server.errors import anthropic_error

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTA_FIELDS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # clients expect one, and we check none


@dataclass
class OutputBlock:
    kind: str
    call: CallStart | None = None
    pieces: list[str] = field(default_factory=list)
    abandoned: bool = False

    def fields(self) -> Json:
        text = "".join(self.pieces)
        if self.call is not None:
            arguments = msgspec.Raw(text or "{}")
            return {"type": "tool_use", "id": self.call.id, "name": self.call.name, "input": arguments}
        if self.kind == "thinking":
            return {"type": "thinking", "thinking": text, "signature": SIGNATURE if self.pieces else ""}
        return {"type": "text", "text": text}


class MessagesReply(ReplyWriter):
    """The latest block stays open until the next begins, so that there is one to carry keep-alives."""

    def __init__(self, body: MessagesBody, model: str) -> None:
        # On resuming a session, Claude Code drops the thinking of replies that name another model than its own.
        super().__init__(body.job(), "msg_", body.model or model)
        self._blocks: list[OutputBlock] = []
        self._first_kind = "text"

    def start(self, prepared: Sequence[Prepared]) -> None:
        self._first_kind = "thinking" if prepared[0].starts_in_reasoning else "text"
        usage = Usage(prompt_tokens=prepared[0].prompt_tokens, completion_tokens=0)
        self._event("message_start", message=self._message({"stop_reason": None, "stop_sequence": None}, usage))

    def on_delta(self, choice: int, delta: Delta) -> None:
        if delta.reasoning:
            self._write("thinking", delta.reasoning)
        if delta.text:
            self._write("text", delta.text)

    def on_call(self, choice: int, call: CallStart) -> None:
        self._open(OutputBlock("tool_use", call))

    def on_arguments(self, choice: int, piece: CallArguments) -> None:
        self._write("tool_use", piece.text)

    def on_abandoned(self, choice: int) -> None:
        self._blocks[-1].abandoned = True

    def on_finish(self, choice: int, finish: Finish) -> None:
        self._close()
        if finish.reason == "tool_calls" and any(block.abandoned for block in self._blocks):
            finish = replace(finish, reason="stop")  # on `tool_use` the SDKs run every block, stopped or not
        self._event(
            "message_delta", delta=_stop_fields(finish), usage=_usage_fields(finish.usage), timings=timings(finish)
        )
        self._event("message_stop")

    def keep_alive(self) -> None:
        # Claude Code gives up on a stream of pings after ten minutes, but counts an empty delta as progress.
        if not self.finished:
            self._write(self._blocks[-1].kind if self._blocks else self._first_kind, "")

    def fail(self, error: Exception) -> None:
        self.send(anthropic_error(error), "error")

    def whole(self) -> Json:
        return self._message(_stop_fields(self.finishes[0]), self.usage()) | {"timings": timings(self.finishes[0])}

    def _write(self, kind: str, text: str) -> None:
        if not self._blocks or self._blocks[-1].kind != kind:
            self._open(OutputBlock(kind))
        self._blocks[-1].pieces.append(text)
        delta_type, name = DELTA_FIELDS[kind]
        self._block_event("content_block_delta", delta={"type": delta_type, name: text})

    def _open(self, block: OutputBlock) -> None:
        self._close()
        self._blocks.append(block)
        self._block_event("content_block_start", content_block=block.fields())

    def _close(self) -> None:
        # Agents run a call when its block stops, so an abandoned one never does.
        if not self._blocks or self._blocks[-1].abandoned:
            return
        if self._blocks[-1].kind == "thinking":
            self._block_event("content_block_delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        self._block_event("content_block_stop")

    def _block_event(self, name: str, **fields: object) -> None:
        self._event(name, index=len(self._blocks) - 1, **fields)

    def _event(self, name: str, **fields: object) -> None:
        self.send({"type": name, **fields}, name)

    def _message(self, stop: Json, usage: Usage) -> Json:
        content = [block.fields() for block in self._blocks]
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content}
        return head | stop | {"usage": _usage_fields(usage)}


def _stop_fields(finish: Finish) -> Json:
    matched = finish.stop_string if finish.reason == "stop" else None
    return {"stop_reason": "stop_sequence" if matched else STOP_REASONS[finish.reason], "stop_sequence": matched}


def _usage_fields(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
