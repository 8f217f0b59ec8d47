"""Bodies of Anthropic's Messages API."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Struct

from ktlite.server.backend import Conversation, Message, Tool, ToolCall
from ktlite.server.dialects import fields
from ktlite.server.dialects.fields import ToolMode, join_texts
from ktlite.server.generation import Job

BILLING_HEADER = "x-anthropic-billing-header:"
WITHOUT_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_reference", "tool_addition")
TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class AnthropicTool(Struct):
    """One without an `input_schema` runs on Anthropic's side, and is skipped."""

    name: fields.Name | None = None
    type: str | None = None
    description: str | None = None
    input_schema: fields.Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def to_tool(self, deferred: bool) -> Tool:
        return Tool(
            name=fields.required(self.name, "tools.name"),
            description=self.description,
            parameters=self.input_schema,
            strict=bool(self.strict),
            deferred=deferred,
        )


class AddedTool(Struct):
    name: str | None = None
    definition: AnthropicTool | None = None


class Block(Struct):
    """Any content block. The types are loose where kinds that we do not read use the same names."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    source: str | dict[str, Any] | None = None
    tool_name: str | None = None
    tool: AddedTool | None = None

    def to_text(self) -> str:
        if self.type in WITHOUT_TEXT:
            return ""
        if self.type == "search_result":
            return _text_of(_blocks(self.content))
        if isinstance(self.source, dict) and self.source.get("type") == "text":
            return str(self.source.get("data") or "")
        return fields.first_given(self.text, fields.omission(self.type))

    def referenced_name(self) -> str | None:
        if self.tool is None:
            return self.tool_name if self.type == "tool_reference" else None
        name = self.tool.definition.name if self.tool.definition else self.tool.name
        return name if self.type == "tool_addition" else None

    def to_call(self) -> ToolCall:
        name = fields.required(self.name, "messages.content.name")
        return ToolCall(id=self.id or "", name=name, arguments=fields.arguments_text(self.input))


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block] | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Struct):
    effort: fields.EffortName | None = None
    format: fields.Format | None = None


class MessagesPrompt(fields.Options, kw_only=True):
    messages: Annotated[list[Turn], fields.SOME_MESSAGES]
    system: str | list[Block] | None = None
    tools: Annotated[list[AnthropicTool], fields.FEW_TOOLS] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: fields.Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: fields.Format | None = None

    def conversation(self) -> Conversation:
        choice = self.tool_choice or AnthropicToolChoice()
        config = self.output_config or OutputConfig()
        mode = TOOL_MODES[choice.type]
        forced = fields.required(choice.name, "tool_choice.name") if choice.type == "tool" else None
        tools = fields.checked_tools(self._tools(), mode, forced)
        messages = tuple(self._messages({tool.name: tool for tool in tools if tool.deferred}))
        output_format = config.format or self.output_format
        last = messages[-1]
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=mode,
            forced_tool=forced,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=output_format.to_response_format("output_config.format") if output_format else None,
            thinking=bool(self.thinking and self.thinking.enabled),  # in this API, off unless asked for
            effort=fields.EFFORTS.get(config.effort),
            continue_final_message=last.role == "assistant" and not last.tool_calls,
        )

    def _tools(self) -> Iterator[Tool]:
        listed = self.tools or []
        # With a search that only Anthropic can run, nothing would ever load a deferred tool.
        hosted_search = any((tool.type or "").startswith("tool_search_tool") for tool in listed)
        for tool in listed:
            if tool.input_schema is not None:
                yield tool.to_tool(deferred=bool(tool.defer_loading) and not hosted_search)
        for turn in self.messages:
            for block in turn.content if isinstance(turn.content, list) else ():
                if block.tool and (added := block.tool.definition) and added.input_schema is not None:
                    yield added.to_tool(deferred=True)

    def _messages(self, deferred: dict[str, Tool]) -> Iterator[Message]:
        if system := join_texts(_without_billing(block.to_text()) for block in _blocks(self.system)):
            yield Message(role="system", content=system)
        for role, turns in groupby(self.messages, key=lambda turn: turn.role):
            blocks = [block for turn in turns for block in _blocks(turn.content)]
            if role == "assistant":
                yield _assistant_message(blocks)
            else:
                yield from _input_messages(role, blocks or [Block(text="")], deferred)


class MessagesBody(MessagesPrompt, kw_only=True):
    max_tokens: fields.Count | None = None  # 0 only fills the cache
    stop_sequences: fields.StopStrings | None = None

    def job(self) -> Job:
        return self.to_job("messages", [self.conversation()], self.max_tokens, stop=self.stop_sequences)


def _blocks(content: str | list[Block] | dict[str, Any] | None) -> list[Block]:
    if isinstance(content, list):
        return content
    return [Block(text=content if isinstance(content, str) else None)] if content else []


def _text_of(blocks: Iterable[Block]) -> str:
    return join_texts(block.to_text() for block in blocks)


def _without_billing(text: str) -> str:
    """Claude Code's billing line varies between requests, and would cost the whole prefix cache."""
    return text.partition("\n")[2].lstrip("\n") if text.startswith(BILLING_HEADER) else text


def _assistant_message(blocks: list[Block]) -> Message:
    thoughts = [block.thinking or "" for block in blocks if block.type == "thinking"]
    calls = tuple(block.to_call() for block in blocks if block.type == "tool_use")
    reasoning = join_texts(thoughts) if thoughts else None
    return Message(role="assistant", content=_text_of(blocks), reasoning=reasoning, tool_calls=calls)


def _input_messages(
    role: Literal["system", "user"], blocks: list[Block], deferred: dict[str, Tool]
) -> Iterator[Message]:
    for are_results, group in groupby(blocks, key=lambda block: block.type == "tool_result"):
        run = list(group)
        if are_results:
            yield from (_result_message(block, deferred) for block in run)
        else:
            yield Message(role=role, content=_text_of(run), loaded_tools=_load(run, deferred))


def _result_message(result: Block, deferred: dict[str, Tool]) -> Message:
    blocks = _blocks(result.content)
    text = ("Error: " if result.is_error else "") + _text_of(blocks)
    loaded = _load(blocks, deferred)
    if not text and not loaded:
        text = ", ".join(filter(None, map(Block.referenced_name, blocks)))  # a search that found only known tools
    return Message(role="tool", content=text, tool_call_id=result.tool_use_id or "", loaded_tools=loaded)


def _load(blocks: list[Block], deferred: dict[str, Tool]) -> tuple[Tool, ...]:
    """Takes the tools out of `deferred`, so that each schema is shown once however often it is named."""
    return tuple(deferred.pop(name) for block in blocks if (name := block.referenced_name()) in deferred)
