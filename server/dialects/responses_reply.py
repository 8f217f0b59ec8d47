"""Replies of OpenAI's Responses API."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

import msgspec

from ktlite.server.backend import CallArguments, CallStart, Delta, Finish, Prepared
from ktlite.server.dialects.fields import arguments_text
from ktlite.server.dialects.reply import Json, ReplyWriter, logprobs_entry, new_id, timings
from ktlite.server.dialects.responses_request import ResponsesBody
from ktlite.server.dialects.responses_tools import CUSTOM_INPUT, Callee
from ktlite.server.errors import message_of


@dataclass
class TextItem:
    """Reasoning or a message, with one content part."""

    id: str
    part_type: str  # "reasoning_text" or "output_text", which also names its events
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part = {"type": self.part_type, "text": "".join(self.pieces)}
        return part | {"annotations": [], "logprobs": self.logprobs} if self.part_type == "output_text" else part

    def fields(self, status: str) -> Json:
        shared = {"id": self.id, "status": status, "content": [self.part()] if self.pieces else []}
        if self.part_type == "output_text":
            return {"type": "message", "role": "assistant", **shared}
        return {"type": "reasoning", "summary": [], **shared}


@dataclass
class CallItem:
    id: str
    call_id: str
    callee: Callee
    pieces: list[str] = field(default_factory=list)
    input_sent: int = 0  # characters of a custom tool's input

    def fields(self, status: str) -> Json:
        shared = {"id": self.id, "call_id": self.call_id, "status": status}
        arguments = "".join(self.pieces)
        if status == "incomplete" and self.callee.kind != "function":
            arguments = ""  # as free text or as an object, half of them could pass for all
        if self.callee.kind == "tool_search":
            found = {"execution": "client", "arguments": msgspec.Raw(arguments or "{}")}
            return {"type": "tool_search_call", **shared, **found}
        shared["name"] = self.callee.name
        if self.callee.namespace is not None:
            shared["namespace"] = self.callee.namespace
        if self.callee.kind == "custom":
            return {"type": "custom_tool_call", **shared, "input": _freeform_input(arguments)}
        return {"type": "function_call", **shared, "arguments": arguments}


class ResponsesReply(ReplyWriter):
    def __init__(self, body: ResponsesBody, model: str) -> None:
        super().__init__(body.job(), "resp_", model)
        self._body = body
        self._callees = {tool.name: callee for callee, tool in body.offered_tools().active()}
        self._sequence = count()
        self._output: list[Json] = []
        self._item: TextItem | CallItem | None = None
        self._held_logprobs: list[Json] = []  # of tokens that have released no text yet

    def start(self, prepared: Sequence[Prepared]) -> None:
        self._event("response.created", response=self._response("in_progress"))
        self.keep_alive()

    def on_delta(self, choice: int, delta: Delta) -> None:
        if delta.reasoning:
            self._text_item("rs_", "reasoning_text").pieces.append(delta.reasoning)
            self._part_event("response.reasoning_text.delta", delta=delta.reasoning)
        if delta.logprobs is not None and delta.kind == "text":
            self._held_logprobs.append(logprobs_entry(delta.logprobs))
        if delta.text:
            item = self._text_item("msg_", "output_text")
            logprobs = self._held_logprobs
            self._held_logprobs = []
            item.pieces.append(delta.text)
            item.logprobs += logprobs
            self._part_event("response.output_text.delta", delta=delta.text, logprobs=logprobs)

    def on_call(self, choice: int, call: CallStart) -> None:
        self._open(CallItem(new_id("fc_"), call.id, self._callees.get(call.name, Callee("function", call.name))))

    def on_arguments(self, choice: int, piece: CallArguments) -> None:
        call = self._call_item()
        call.pieces.append(piece.text)
        if call.callee.kind == "function":
            self._item_event("response.function_call_arguments.delta", delta=piece.text)
        elif call.callee.kind == "custom" and piece.key == CUSTOM_INPUT:
            call.input_sent += len(piece.characters)
            self._item_event("response.custom_tool_call_input.delta", delta=piece.characters)

    def on_abandoned(self, choice: int) -> None:
        # Codex runs any item that is done, whatever its status. The SDK wants each item in the final response.
        self._output.append(self._call_item().fields("incomplete"))
        self._item = None

    def on_finish(self, choice: int, finish: Finish) -> None:
        cut_short = finish.reason == "length" and isinstance(self._item, TextItem)
        self._close("incomplete" if cut_short else "completed")
        # Also for a reply that was cut short: `response.incomplete` makes Codex fail the turn and discard it.
        self._event("response.completed", response=self.whole())

    def keep_alive(self) -> None:
        # Codex ignores comment lines.
        if not self.finished:
            self._event("response.in_progress", response=self._response("in_progress"))

    def fail(self, error: Exception) -> None:
        reason = {"code": "server_error", "message": message_of(error)}
        # Codex reads the response's error. The SDKs raise only for one at the top of the frame.
        self._event("response.failed", response=self._response("failed") | {"error": reason}, error=reason)

    def whole(self) -> Json:
        usage = self.usage()
        cut_short = self.finishes[0].reason == "length"
        return self._response("incomplete" if cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": self._output,
            "timings": timings(self.finishes[0]),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _call_item(self) -> CallItem:
        if not isinstance(self._item, CallItem):
            raise TypeError("no call is open")
        return self._item

    def _text_item(self, id_prefix: str, part_type: str) -> TextItem:
        if isinstance(self._item, TextItem) and self._item.part_type == part_type:
            return self._item
        item = TextItem(new_id(id_prefix), part_type)
        self._open(item)
        self._part_event("response.content_part.added", part=item.part())
        return item

    def _open(self, item: TextItem | CallItem) -> None:
        self._close("completed")
        self._item = item
        self._event("response.output_item.added", output_index=len(self._output), item=item.fields("in_progress"))

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        done = item.fields(status)
        if isinstance(item, TextItem):
            part = item.part()
            self._part_event(f"response.{item.part_type}.done", text=part["text"], logprobs=item.logprobs)
            self._part_event("response.content_part.done", part=part)
        elif item.callee.kind == "function":
            self._item_event("response.function_call_arguments.done", name=done["name"], arguments=done["arguments"])
        elif item.callee.kind == "custom":
            self._item_event("response.custom_tool_call_input.delta", delta=done["input"][item.input_sent :])
            self._item_event("response.custom_tool_call_input.done", input=done["input"])
        self._event("response.output_item.done", output_index=len(self._output), item=done)
        self._output.append(done)
        self._item = None

    def _part_event(self, event: str, **fields: object) -> None:
        self._item_event(event, content_index=0, **fields)

    def _item_event(self, event: str, **fields: object) -> None:
        self._event(event, item_id=self._item and self._item.id, output_index=len(self._output), **fields)

    def _event(self, event: str, **fields: object) -> None:
        self.send({"type": event, "sequence_number": next(self._sequence), **fields}, event)

    def _response(self, status: str) -> Json:
        body = self._body
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tool_choice": body.tool_choice or "auto",
            "tools": [tool for tool in body.tools or () if any(tool.flatten())],
        }


def _freeform_input(arguments: str) -> str:
    """Arguments of any other shape are passed on whole, for the tool to complain about."""
    value = msgspec.json.decode(arguments).get(CUSTOM_INPUT, arguments) if arguments else ""
    return value if isinstance(value, str) else arguments_text(value)
