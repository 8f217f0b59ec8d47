"""Bodies of OpenAI's Responses API."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ktlite.server.backend import Conversation, Message, Tool
from ktlite.server.dialects import fields
from ktlite.server.dialects.content import join_texts
from ktlite.server.dialects.fields import ToolChoice, ToolMode, flat_name
from ktlite.server.dialects.formats import Asked
from ktlite.server.dialects.options import Options
from ktlite.server.dialects.responses_items import STATELESS, Item, TextOptions, to_messages
from ktlite.server.dialects.responses_tools import Callee, ResponsesTool, ToolReference, ToolSet, ToolUpdate
from ktlite.server.generation import GenerationJob


class ResponsesToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[ToolReference], fields.FEW_TOOLS] | None = None

    def to_choice(self, offered: ToolSet) -> ToolChoice:
        if self.type != "allowed_tools":
            return ToolChoice("required", flat_name(self.namespace, fields.required(self.name, "tool_choice.name")))
        references = dict.fromkeys(fields.required(self.tools, "tool_choice.tools"))
        return ToolChoice.among((name for each in references for name in offered.names(each)), self.mode or "auto")


class ResponsesBody(Options, kw_only=True):
    input: str | Annotated[list[Item], fields.SOME_MESSAGES]
    instructions: str | None = None
    tools: Annotated[list[ResponsesTool], fields.FEW_TOOLS] | None = None
    tool_choice: ToolMode | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: fields.Limit | None = None
    max_tokens: fields.Limit | None = None
    text: TextOptions | None = None
    top_logprobs: fields.TopCount | None = None
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    prompt: dict[str, Any] | None = None
    background: bool | None = None
    continue_final_message: bool | None = None

    def job(self) -> GenerationJob:
        fields.refuse(self, previous_response_id=STATELESS, conversation=STATELESS, prompt=STATELESS)
        fields.refuse(self, background="nothing is stored, so wait for the reply or stream it")
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if wants_logprobs else None
        max_tokens = self.max_output_tokens or self.max_tokens
        return self.to_job("responses", [self._conversation()], max_tokens, logprobs=logprobs)

    def own_format(self) -> Iterator[Asked]:
        texts = [self.text, *(update.text for update in self._updates())]
        formats = [text.format for text in texts if isinstance(text, TextOptions) and text.format]
        if formats:
            yield from formats[-1].asked("text.format")

    def offered_tools(self) -> ToolSet:
        """Tools that come before the first turn lead the prompt. Later ones are shown where they arrive."""
        head, turns = self._split_input()
        listed = [entry for tool in self.tools or () for entry in tool.flatten()]
        everything = listed + [entry for item in head for entry in item.carried_tools()]
        searchable = any(callee.kind == "tool_search" for callee, _ in everything)

        def leading(callee: Callee, tool: Tool) -> tuple[Callee, Tool]:
            return callee, replace(tool, deferred=tool.deferred and searchable)

        def later(callee: Callee, tool: Tool) -> tuple[Callee, Tool]:
            return callee, replace(tool, deferred=True)

        offered = ToolSet()
        offered.add(leading(*entry) for entry in listed)
        for items, placed in ((head, leading), (turns, later)):
            for item in items:
                entries = [placed(*entry) for entry in item.carried_tools()]
                if item.is_update and isinstance(item.tools, ToolUpdate):
                    offered.update(item.tools, entries)
                else:
                    offered.add(entries)
        return offered

    def _conversation(self) -> Conversation:
        offered = self.offered_tools()
        choice = self._tool_choice(offered)
        tools = fields.checked_tools((tool for _, tool in offered.active()), choice)
        if choice.mode != "none":
            fields.refuse_hosted_only([tool.type or "" for tool in self.tools or () if tool.is_hosted], tools)
        efforts = [item.reasoning.effort for item in self._updates() if item.reasoning and item.reasoning.effort]
        thinking = self.thinking_choice(efforts[-1] if efforts else None)
        messages = self._messages({tool.name: tool for tool in tools if tool.deferred})
        prefix = None if isinstance(self.input, str) else self.input[-1].prefix
        continues = fields.asks_to_continue(
            messages[-1], continue_final_message=self.continue_final_message, prefix=prefix
        )
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=choice.mode,
            forced_tool=choice.forced,
            allowed_tools=choice.allowed,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            response_format=self.json_format(),
            thinking=thinking.enabled,
            effort=thinking.effort,
            adaptive_thinking=thinking.adaptive,
            preserve_thinking=thinking.preserve,
            reasoning_budget=thinking.budget,
            continue_final_message=continues,
        )

    def _tool_choice(self, offered: ToolSet) -> ToolChoice:
        if isinstance(self.tool_choice, ResponsesToolChoice):
            return self.tool_choice.to_choice(offered)
        return ToolChoice(self.tool_choice or "auto")

    def _updates(self) -> list[Item]:
        return [] if isinstance(self.input, str) else [item for item in self.input if item.is_update]

    def _split_input(self) -> tuple[list[Item], list[Item]]:
        """The leading system and developer items, and the rest."""
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        head = list(takewhile(lambda item: item.speaker() == "system", items))
        return head, items[len(head) :]

    def _messages(self, deferred: dict[str, Tool]) -> tuple[Message, ...]:
        head, turns = self._split_input()
        messages = tuple(to_messages(enumerate(turns, start=len(head)), deferred))
        if (system := join_texts([self.instructions or "", *map(Item.to_text, head)])) or not messages:
            return (Message(role="system", content=system), *messages)
        return messages
