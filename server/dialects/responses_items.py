"""The Responses API's input items, and the messages that they make."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Struct

from ktlite.server.backend import InvalidRequest, Message, Namespace, Tool, ToolCall
from ktlite.server.dialects import fields
from ktlite.server.dialects.content import (
    Content,
    Shown,
    input_message,
    is_image,
    join_texts,
    omission,
    parts_of,
    text_of,
    unless_encrypted,
    with_notes,
)
from ktlite.server.dialects.fields import first_given, flat_name
from ktlite.server.dialects.formats import Format
from ktlite.server.dialects.responses_tools import CUSTOM_INPUT, Callee, ResponsesTool, ToolUpdate
from ktlite.server.dialects.thinking import Reasoning

STATELESS = "nothing is stored, so send the whole history as `input`"

_CLIENT_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_TOOL_CARRIERS = ("additional_tools", "tool_search_output")
_UPDATE = "configuration_update"


class TextOptions(Struct):
    format: Format | None = None


class Item(Struct):
    """Any input item. The types are loose where several kinds use the same name."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    encrypted_content: str | None = None
    current_time: str | None = None
    prefix: bool | None = None  # continue this message, if it is the last
    # A call.
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    operation: Any = None
    queries: Any = None
    code: Any = None
    # A result.
    output: Any = None
    outputs: Any = None
    result: Any = None
    results: Any = None
    error: Any = None
    # New tools and settings.
    tools: Annotated[list[ResponsesTool], fields.FEW_TOOLS] | ToolUpdate | None = None
    reasoning: Reasoning | None = None
    text: str | TextOptions | None = None

    @property
    def is_call(self) -> bool:
        return (self.type or "").endswith("_call") or self.type == "program"

    @property
    def is_result(self) -> bool:
        return (self.type or "").endswith("_output")

    @property
    def is_update(self) -> bool:
        return self.type == _UPDATE

    def speaker(self) -> Literal["system", "user", "assistant", "tool"]:
        if self.type == "item_reference":
            raise InvalidRequest(f"`item_reference` is not supported: {STATELESS}", "input")
        if self.is_result:
            return "tool"
        if self.is_call or self.type == "reasoning" or self.role == "assistant":
            return "assistant"
        if self.type in (None, "message"):
            fields.required(self.role, "input.role")
        return "system" if self.role in ("system", "developer") or self.is_update else "user"

    def to_text(self) -> str:
        return with_notes(self.to_parts(""))

    def to_parts(self, place: str) -> list[Shown]:
        if self.is_result:
            is_data = isinstance(self.output, dict) and not is_image(self.output)
            output = fields.arguments_text(self.output) if is_data else self.output
            others = self._parts_in(place, "outputs", "result", "results", "error", "content")
            return [*parts_of(output, f"{place}.output"), *others]
        if self.is_call or self.type in ("reasoning", "additional_tools", _UPDATE):
            return []
        texts = [self.text if isinstance(self.text, str) else None, self.summary, self.current_time]
        if self.encrypted_content:
            texts.append(unless_encrypted(self.encrypted_content, self.type))
        parts = [*self._parts_in(place, "content"), text_of(texts)]
        return parts if any(parts) or self.role else [omission(self.type)]

    def _parts_in(self, place: str, *names: str) -> list[Shown]:
        return [part for name in names for part in parts_of(getattr(self, name), f"{place}.{name}")]

    def to_call(self) -> ToolCall:
        if self.type in ("function_call", "custom_tool_call"):
            fields.required(self.name, "input.name")
        name = self.name or (self.type or "").removesuffix("_call")
        arguments = first_given(self.arguments, self.action, self.operation)
        if self.type == "custom_tool_call":
            arguments = {CUSTOM_INPUT: self.input or ""}
        elif arguments is None:
            arguments = {key: value for key, value in {"queries": self.queries, "code": self.code}.items() if value}
        return ToolCall(
            id=self.call_id or "",
            name=flat_name(self.namespace, name),
            arguments=fields.arguments_text(arguments),
            namespace=Namespace(self.namespace, name) if self.namespace else None,
        )

    def carried_tools(self) -> Iterator[tuple[Callee, Tool]]:
        if self.is_update and isinstance(self.tools, ToolUpdate):
            yield from self.tools.defined()
        elif (self.is_update or self.type in _TOOL_CARRIERS) and isinstance(self.tools, list):
            for tool in self.tools:
                yield from tool.flatten()


def to_messages(items: Iterable[tuple[int, Item]], deferred: dict[str, Tool]) -> Iterator[Message]:
    """Each item follows its index in `input`. Takes tools out of `deferred`, so that each schema is shown once."""
    for role, run in groupby(_with_results_apart(items), key=lambda each: each[1].speaker()):
        if role == "assistant":
            yield _assistant_message([item for _, item in run])
            continue
        for index, item in run:
            loaded = tuple(deferred.pop(tool.name) for _, tool in item.carried_tools() if tool.name in deferred)
            if loaded or not item.is_update:
                call_id = item.call_id or (item.id if item.is_result else None) or ""
                yield input_message(role, item.to_parts(f"input[{index}]"), call_id, loaded)


def _with_results_apart(items: Iterable[tuple[int, Item]]) -> Iterator[tuple[int, Item]]:
    """The item of a tool that OpenAI ran holds both the call and its result."""
    for index, item in items:
        yield index, item
        if item.is_call and item.type not in _CLIENT_CALLS and item.call_id is None:
            # Only an image generator has a `result`. Such a tool's images stay notes, as most are links.
            found = text_of(
                [item.output, item.outputs, item.results, item.error, omission("image") if item.result else None]
            )
            yield index, Item(type="function_call_output", output=found)


def _assistant_message(items: list[Item]) -> Message:
    thoughts = [text_of(item.content or item.summary) for item in items if item.type == "reasoning"]
    return Message(
        role="assistant",
        content=join_texts(map(Item.to_text, items)),
        reasoning=join_texts(thoughts) if thoughts else None,
        tool_calls=tuple(item.to_call() for item in items if item.is_call),
    )
