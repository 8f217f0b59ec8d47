"""What a model family supplies for chat.

Its `chat` module has `chat_format(checkpoint, tokenizer) -> ChatFormat`, which raises `CheckpointError` with the
reason if this checkpoint cannot chat.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ktlite.family.chat.json_text import to_json
from ktlite.family.chat.lark import Lark
from ktlite.family.chat.reply import ReplySyntax
from ktlite.server.backend import Conversation, Message, Tool

# Text, in which nothing becomes a control token; one control token; or tokens as they were sampled.
Segment = str | int | Sequence[int]

# For each callable tool, what its arguments must fit. None allows any.
Schemas = dict[str, Mapping[str, Any] | None]


@dataclass(frozen=True)
class Sampled:
    """An earlier reply's tokens, without the stop token."""

    tokens: Sequence[int]
    began_in_reasoning: bool


@dataclass(frozen=True)
class Rendered:
    """Adjacent texts are tokenized as one, but the head and the turns are tokenized apart."""

    head: list[Segment]  # the system text and tools, which other conversations are likely to share
    turns: list[Segment]
    ends_in_reasoning: bool = False


class ChatFormat(Protocol):
    end_of_turn: int
    syntax: ReplySyntax

    def render(self, conversation: Conversation, sampled: Mapping[int, Sampled]) -> Rendered:
        """`sampled` maps the index of an assistant message to tokens that may stand in for it."""

    def call_grammar(self, lark: Lark, schemas: Schemas, *, parallel: bool, after_text: bool) -> str:
        """A rule for an answer that ends in calls.

        Raises ValueError for a schema that the family's calls cannot express.
        """


def describe_tool(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {key: value for key, value in fields.items() if value is not None}


def list_tools(tools: Sequence[Tool]) -> str:
    return "\n".join(to_json(describe_tool(tool)) for tool in tools)


def shown_text(message: Message) -> str:
    """A deferred tool's schema appears where it was loaded, so that loading it does not change the prompt's head."""
    return "\n\n".join(filter(None, [message.content, list_tools(message.loaded_tools)]))
