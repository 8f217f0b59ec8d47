"""Bodies of OpenAI's Responses API."""

from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ktlite.server.backend import Conversation, InvalidRequest, Message, Tool, ToolCall
from ktlite.server.dialects import fields
from ktlite.server.dialects.fields import Part, ToolMode, join_texts, text_of
from ktlite.server.dialects.responses_tools import CUSTOM_INPUT, Callee, ResponsesTool, flat_name
from ktlite.server.generation import Job

CALLS = ("function_call", "custom_tool_call", "tool_search_call")
RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
TOOL_CARRIERS = ("additional_tools", "tool_search_output")
STATELESS = "nothing is stored, so send the whole history as `input`"


class Item(Struct):
    """Any input item. The types are loose where kinds that we do not read use the same names."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: str | list[Part] | dict[str, Any] | None = None
    tools: Annotated[list[ResponsesTool], fields.FEW_TOOLS] | None = None

    def speaker(self) -> Literal["system", "user", "assistant", "tool"]:
        if self.type == "item_reference":
            raise InvalidRequest(f"`item_reference` is not supported: {STATELESS}", "input")
        if self.type in RESULTS:
            return "tool"
        if self.type in CALLS or self.type == "reasoning" or self.role == "assistant":
            return "assistant"
        if self.type in (None, "message"):
            fields.required(self.role, "input.role")
        return "system" if self.role in ("system", "developer") else "user"

    def to_text(self) -> str:
        if self.type in RESULTS:
            return fields.arguments_text(self.output) if isinstance(self.output, dict) else text_of(self.output)
        if self.type in CALLS or self.type in ("reasoning", "additional_tools"):
            return ""
        return text_of(self.content) if self.content or self.role else fields.omission(self.type)

    def to_call(self) -> ToolCall:
        name = "tool_search" if self.type == "tool_search_call" else fields.required(self.name, "input.name")
        arguments = {CUSTOM_INPUT: self.input or ""} if self.type == "custom_tool_call" else self.arguments
        return ToolCall(
            id=self.call_id or "", name=flat_name(self.namespace, name), arguments=fields.arguments_text(arguments)
        )

    def carried_tools(self) -> Iterator[tuple[Callee, Tool]]:
        if self.type in TOOL_CARRIERS:
            for tool in self.tools or ():
                yield from tool.flatten()


class NamedToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Reasoning(Struct):
    effort: fields.EffortName | None = None


class TextOptions(Struct):
    format: fields.Format | None = None


class ResponsesBody(fields.Options, kw_only=True):
    input: str | Annotated[list[Item], fields.SOME_MESSAGES]
    instructions: str | None = None
    tools: Annotated[list[ResponsesTool], fields.FEW_TOOLS] | None = None
    tool_choice: ToolMode | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: fields.Limit | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    top_logprobs: fields.TopCount | None = None
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    prompt: dict[str, Any] | None = None
    background: bool | None = None

    def job(self) -> Job:
        fields.refuse(self, previous_response_id=STATELESS, conversation=STATELESS, prompt=STATELESS)
        fields.refuse(self, background="nothing is stored, so wait for the reply or stream it")
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if wants_logprobs else None
        return self.to_job("responses", [self._conversation()], self.max_output_tokens, logprobs=logprobs)

    def offered_tools(self) -> Iterator[tuple[Callee, Tool]]:
        """Tools that come before the first turn lead the prompt. Later ones are shown where they arrive."""
        head, turns = self._split_input()
        listed = [entry for tool in self.tools or () for entry in tool.flatten()]
        listed += [entry for item in head for entry in item.carried_tools()]
        searchable = any(callee.kind == "tool_search" for callee, _ in listed)
        yield from ((callee, replace(tool, deferred=tool.deferred and searchable)) for callee, tool in listed)
        for item in turns:
            yield from ((callee, replace(tool, deferred=True)) for callee, tool in item.carried_tools())

    def _conversation(self) -> Conversation:
        mode, forced = self._tool_choice()
        tools = fields.checked_tools((tool for _, tool in self.offered_tools()), mode, forced)
        effort = self.reasoning.effort if self.reasoning else None
        output_format = self.text.format if self.text else None
        return Conversation(
            messages=tuple(self._messages({tool.name: tool for tool in tools if tool.deferred})),
            tools=tools,
            tool_choice=mode,
            forced_tool=forced,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            response_format=output_format.to_response_format("text.format") if output_format else None,
            thinking=fields.thinks_at(effort),
            effort=fields.EFFORTS.get(effort),
        )

    def _tool_choice(self) -> tuple[ToolMode, str | None]:
        if isinstance(self.tool_choice, NamedToolChoice):
            return "required", flat_name(self.tool_choice.namespace, self.tool_choice.name)
        return self.tool_choice or "auto", None

    def _split_input(self) -> tuple[list[Item], list[Item]]:
        """The leading system and developer items, and the rest."""
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        head = list(takewhile(lambda item: item.speaker() == "system", items))
        return head, items[len(head) :]

    def _messages(self, deferred: dict[str, Tool]) -> Iterator[Message]:
        head, turns = self._split_input()
        if (system := join_texts([self.instructions or "", *map(Item.to_text, head)])) or not turns:
            yield Message(role="system", content=system)
        for role, items in groupby(turns, key=Item.speaker):
            if role == "assistant":
                yield _assistant_message(list(items))
                continue
            for item in items:
                loaded = _load((tool for _, tool in item.carried_tools()), deferred)
                yield Message(role=role, content=item.to_text(), tool_call_id=item.call_id or "", loaded_tools=loaded)


def _assistant_message(items: list[Item]) -> Message:
    thoughts = [text_of(item.content or item.summary) for item in items if item.type == "reasoning"]
    return Message(
        role="assistant",
        content=join_texts(map(Item.to_text, items)),
        reasoning=join_texts(thoughts) if thoughts else None,
        tool_calls=tuple(item.to_call() for item in items if item.type in CALLS),
    )


def _load(tools: Iterable[Tool], deferred: dict[str, Tool]) -> tuple[Tool, ...]:
    """Takes the tools out of `deferred`, so that each schema is shown once however often it is found."""
    return tuple(deferred.pop(tool.name) for tool in tools if tool.name in deferred)
