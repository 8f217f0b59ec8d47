"""DeepSeek-V4.1's chat format: V4's, with a system token, efforts as numbers, namespaces and other tags."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from deepseek_recipe import DeepseekV41Encoding
from msgspec.structs import replace

from ktlite.checkpoint import Checkpoint
from ktlite.family.chat.chat_format import ChatFormat, Recommended, Rendered, Sampled, Segment, shown_arguments
from ktlite.family.chat.images import ImageFormat
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.models.deepseek import dsml
from ktlite.models.deepseek.chat import DeepSeekChat
from ktlite.models.deepseek.chat_head import write_head
from ktlite.models.deepseek_v41.images import CanvasImages
from ktlite.server.backend import Conversation, Message, Tool, ToolCall

RECOMMENDED = Recommended(sampling={"temperature": 1.0, "top_p": 1.0})
TAGS = dsml.tag_format("calls", gap=" ")

_SYSTEM = "<｜System｜>"


def chat_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatFormat:
    return V41Chat(tokenizer)


def image_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ImageFormat:
    return CanvasImages(checkpoint)


class V41Chat(DeepSeekChat):
    """Its default effort is high."""

    roles_that_strip_reasoning = ("user", "system")

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, TAGS)
        self._ids[_SYSTEM] = tokenizer.control(_SYSTEM)
        self.syntax = dataclasses.replace(self.syntax, shown_name=_shown_name)

    def render(self, conversation: Conversation, sampled: Mapping[int, Sampled]) -> Rendered:
        messages = tuple(replace(each, loaded_tools=_shown_tools(each.loaded_tools)) for each in conversation.messages)
        return super().render(replace(conversation, messages=messages, tools=_shown_tools(conversation.tools)), sampled)

    def _head(self, conversation: Conversation, system: list[str]) -> list[Segment]:
        effort = conversation.effort or "high"
        if effort == "medium":
            effort = "high"
        head = write_head(DeepseekV41Encoding(), conversation, system[0] if system else None, effort, self._ids)
        for text in system[1:]:
            head += [self._ids[_SYSTEM], text]
        return head

    def _open_system(self, previous: Message) -> Segment:
        return self._ids[_SYSTEM]

    def _shown_call(self, call: ToolCall) -> tuple[str, Mapping[str, Any]]:
        return _shown_name(call), shown_arguments(call, decode_twice=True)


def _shown_name(named: Tool | ToolCall) -> str:
    return f"{named.namespace.name}::{named.namespace.member}" if named.namespace else named.name


def _shown_tools(tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    return tuple(replace(tool, name=_shown_name(tool), description=_shown_description(tool)) for tool in tools)


def _shown_description(tool: Tool) -> str | None:
    if tool.namespace and tool.namespace.description:
        return f"{tool.namespace.description}\n{tool.description or ''}"
    return tool.description
