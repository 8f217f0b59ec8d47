"""Bodies of Anthropic's Messages API."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ktlite.server.backend import Conversation, InvalidRequest, Message, Tool, ToolCall
from ktlite.server.defaults import RequestDefaults
from ktlite.server.dialects import fields
from ktlite.server.dialects.content import Part, Shown, input_message, join_texts, parts_of, text_of
from ktlite.server.dialects.fields import ToolChoice, ToolMode
from ktlite.server.dialects.formats import Asked, Format
from ktlite.server.dialects.options import Options
from ktlite.server.dialects.thinking import NO_EFFORT, AskedEffort
from ktlite.server.generation import GenerationJob

Block = TypeVar("Block")
Placed = tuple[str, Part]  # a block, after its path in the body

BILLING_HEADER = "x-anthropic-billing-header:"
CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
TOOL_CHANGES = ("tool_addition", "tool_removal")
MESSAGES_DEFAULTS = RequestDefaults(thinking=False)
WITHOUT_TEXT = ("redacted_thinking", "tool_reference", *TOOL_CHANGES)
TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class AnthropicTool(Struct):
    """One without an `input_schema` is known only to Anthropic's side, and is skipped."""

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


class ChangedTool(Struct):
    name: str | None = None
    definition: AnthropicTool | None = None


class ToolBlock(Struct):
    """A block that adds, removes or refers to a tool."""

    tool_name: str | None = None
    tool: ChangedTool | None = None

    @property
    def name(self) -> str | None:
        if self.tool is None:
            return self.tool_name
        return self.tool.definition.name if self.tool.definition else self.tool.name


class CallBlock(Struct):
    name: str
    id: str | None = None
    input: Any = None

    def to_call(self) -> ToolCall:
        return ToolCall(id=self.id or "", name=self.name, arguments=fields.arguments_text(self.input))


class ResultBlock(Struct):
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class OutputConfig(Struct):
    effort: AskedEffort | None = None
    format: Format | None = None


class Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Part] | None = None
    output_config: OutputConfig | None = None  # system only: the effort from here on
    clear_at: Literal["next_user_message", "never"] | None = None  # system only


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thread(Struct):
    """Declared so that a request to continue one is seen, and refused."""


class MessagesPrompt(Options, kw_only=True):
    messages: Annotated[list[Turn], fields.SOME_MESSAGES]
    system: str | list[Part] | None = None
    tools: Annotated[list[AnthropicTool], fields.FEW_TOOLS] | None = None
    tool_choice: AnthropicToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None
    thread: Thread | None = None
    continue_final_message: bool | None = None  # it is, unless this says no

    def conversation(self) -> Conversation:
        asked = self.tool_choice or AnthropicToolChoice()
        forced = fields.required(asked.name, "tool_choice.name") if asked.type == "tool" else None
        choice = ToolChoice(TOOL_MODES[asked.type], forced)
        tools = fields.checked_tools(self._tools(), choice)
        deferred = {tool.name: tool for tool in tools if tool.deferred}
        messages = tuple(self._messages(deferred)) or (Message(role="user"),)
        fields.asks_to_continue(messages[-1], continue_final_message=self.continue_final_message)
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
        thinking = self.thinking_choice(effort)
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=choice.mode,
            forced_tool=forced,
            parallel_tool_calls=not asked.disable_parallel_tool_use,
            response_format=self.json_format(),
            # `output_config.effort` alone does not switch it on.
            thinking=False if effort in NO_EFFORT else self.thinking_choice().enabled,
            effort=thinking.effort,
            adaptive_thinking=thinking.adaptive,
            preserve_thinking=thinking.preserve,
            reasoning_budget=0 if effort in NO_EFFORT else thinking.budget,
            continue_final_message=fields.can_continue(messages[-1]) and self.continue_final_message is not False,
        )

    def own_format(self) -> Iterator[Asked]:
        if own := (self.output_config and self.output_config.format) or self.output_format:
            yield from own.asked("output_config.format")

    def _tools(self) -> list[Tool]:
        listed = self.tools or []
        # With a search that only Anthropic can run, nothing would ever load a deferred tool.
        hosted_search = any((tool.type or "").startswith("tool_search_tool") for tool in listed)
        tools = [
            tool.to_tool(deferred=bool(tool.defer_loading) and not hosted_search)
            for tool in listed
            if tool.input_schema is not None
        ]
        removed = set()
        for block in (block for turn in self.messages for block in _blocks(turn.content)):
            if block.get("type") == "tool_removal":
                removed.add(_read(block, ToolBlock).name)
            elif block.get("type") == "tool_addition":
                change = _read(block, ToolBlock)
                removed.discard(change.name)
                if change.tool and (added := change.tool.definition) and added.input_schema is not None:
                    tools.append(added.to_tool(deferred=True))
        return [tool for tool in tools if tool.name not in removed]

    def _messages(self, deferred: dict[str, Tool]) -> Iterator[Message]:
        if system := join_texts(_without_billing(text_of(block)) for block in _blocks(self.system)):
            yield Message(role="system", content=system)
        for role, turns in groupby(self._shown_turns(), key=lambda shown: shown[1].role):
            placed = [each for index, turn in turns for each in _placed(turn.content, f"messages[{index}].content")]
            follows_results = False
            # Results of the tools that Anthropic ran stand inside the assistant's turn.
            for are_results, group in groupby(placed or [("", {"text": ""})], key=lambda each: _is_result(each[1])):
                run = list(group)
                blocks = [block for _, block in run]
                if are_results:
                    follows_results = True
                    yield from (_result_message(_read(block, ResultBlock), place, deferred) for place, block in run)
                elif role == "assistant":
                    yield _assistant_message(blocks)
                else:
                    message = input_message(role, _parts_of(run), loaded_tools=_load(blocks, deferred))
                    yield replace(message, is_aside=role == "user" and follows_results)

    def _shown_turns(self) -> Iterator[tuple[int, Turn]]:
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for index, turn in enumerate(self.messages):
            cleared = turn.clear_at == "next_user_message" and index < last_user
            if turn.role != "system" or (turn.content and not cleared):
                yield index, turn


class MessagesBody(MessagesPrompt, kw_only=True):
    max_tokens: fields.Count | None = None  # 0 only fills the cache

    def job(self) -> GenerationJob:
        conversation = self.conversation()
        if conversation.tool_choice != "none":
            hosted = [tool.type or tool.name or "" for tool in self.tools or () if tool.input_schema is None]
            fields.refuse_hosted_only(hosted, conversation.tools)
        return self.to_job("messages", [conversation], self.max_tokens, defaults=MESSAGES_DEFAULTS)


def _read(block: Part, kind: type[Block]) -> Block:
    try:
        return msgspec.convert(block, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"a block of type {block['type'][:40]!r} is not valid: {error}", "messages") from None


def _blocks(content: Any) -> list[Part]:
    return [block for _, block in _placed(content, "")]


def _placed(content: Any, place: str) -> Iterator[Placed]:
    is_list = isinstance(content, list)
    for index, part in enumerate(content if is_list else [content]):
        if part not in (None, ""):
            yield f"{place}[{index}]" if is_list else place, part if isinstance(part, dict) else {"text": text_of(part)}


def _is_result(block: Part) -> bool:
    kind = block.get("type")
    return isinstance(kind, str) and kind.endswith("tool_result")


def _parts_of(placed: Iterable[Placed]) -> list[Shown]:
    shown = ((place, block) for place, block in placed if block.get("type") not in WITHOUT_TEXT)
    return [part for place, block in shown for part in parts_of(block, place) if part]


def _without_billing(text: str) -> str:
    """Claude Code's billing line varies between requests, and would cost the whole prefix cache."""
    return text.partition("\n")[2].lstrip("\n") if text.startswith(BILLING_HEADER) else text


def _assistant_message(blocks: list[Part]) -> Message:
    thoughts = [text_of(block.get("thinking")) for block in blocks if block.get("type") == "thinking"]
    return Message(
        role="assistant",
        content=text_of([block for block in blocks if block.get("type") not in ("thinking", *CALLS, *WITHOUT_TEXT)]),
        reasoning=join_texts(thoughts) if thoughts else None,
        tool_calls=tuple(_read(block, CallBlock).to_call() for block in blocks if block.get("type") in CALLS),
    )


def _result_message(result: ResultBlock, place: str, deferred: dict[str, Tool]) -> Message:
    blocks = _blocks(result.content)
    parts = _parts_of(_placed(result.content, f"{place}.content"))
    loaded = _load(blocks, deferred)
    if not parts and not loaded and not result.is_error:
        parts = [", ".join(_named_tools(blocks))]  # a search that found only known tools
    return input_message("tool", parts, result.tool_use_id or "", loaded, lead="Error: " if result.is_error else "")


def _named_tools(blocks: list[Part]) -> list[str]:
    naming = [_read(block, ToolBlock) for block in blocks if block.get("type") in ("tool_reference", "tool_addition")]
    return [block.name for block in naming if block.name]


def _load(blocks: list[Part], deferred: dict[str, Tool]) -> tuple[Tool, ...]:
    """Takes the tools out of `deferred`, so that each schema is shown once however often it is named."""
    return tuple(deferred.pop(name) for name in _named_tools(blocks) if name in deferred)
