"""What a model family supplies for chat.

Its `chat` module has `chat_format(checkpoint, tokenizer) -> ChatFormat`, which raises `CheckpointError` with the
reason if this checkpoint cannot chat, and `RECOMMENDED`, a `Recommended`. If the family can see, the module also has
`image_format(checkpoint, tokenizer) -> ImageFormat` (see `images.py`), which may raise the same.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ktlite.family.chat.json_text import from_json, to_json
from ktlite.family.chat.lark import Lark
from ktlite.family.chat.reply import ReplySyntax
from ktlite.server.backend import Conversation, Effort, EffortLevel, Message, Tool, ToolCall

# Text, in which nothing becomes a control token; one control token; or tokens as they were sampled.
Segment = str | int | Sequence[int]

# For each callable tool, what its arguments must fit. None allows any.
Schemas = dict[str, Mapping[str, Any] | None]


@dataclass(frozen=True, kw_only=True)
class Recommended:
    """What the publisher says about sampling, which a checkpoint's files may lack or get wrong."""

    sampling: Mapping[str, float] = field(default_factory=dict)  # under the keys of `generation_config.json`
    without_thinking: Mapping[str, float] = field(default_factory=dict)  # where that differs
    stop_tokens: tuple[str, ...] = ()  # their spellings


@dataclass(frozen=True)
class Sampled:
    """An earlier reply's tokens, without the stop token."""

    tokens: Sequence[int]
    opening: Sequence[Segment]  # of the prompt that they followed


@dataclass(frozen=True)
class Rendered:
    """Adjacent texts are tokenized as one, but the head and the turns are tokenized apart."""

    head: list[Segment]  # the system text and tools, which other conversations are likely to share
    turns: list[Segment]
    opening: Sequence[Segment] = ()  # the end of `turns` that opens the reply, where a switch can change that
    ends_in_reasoning: bool = False
    may_reason: bool = False  # the prompt leaves it to the model whether to begin with reasoning
    kept_turns: int | None = None  # how much of `turns` the next user message leaves, if that strips reasoning


class ChatFormat(Protocol):
    end_of_turn: int
    syntax: ReplySyntax

    def render(self, conversation: Conversation, sampled: Mapping[int, Sampled]) -> Rendered:
        """`sampled` maps the index of an assistant message to tokens that may stand in for it."""

    def call_grammar(self, lark: Lark, schemas: Schemas, *, parallel: bool, after_text: bool) -> str:
        """A rule for an answer that ends in calls.

        Raises ValueError for a schema that the family's calls cannot express.
        """


def effort_level(effort: Effort) -> EffortLevel:
    """For a model that knows no numbers. On DeepSeek's scale low is 50, high 75 and max 100."""
    if isinstance(effort, str):
        return effort
    if effort <= 50:
        return "low"
    if effort < 75:
        return "medium"
    return "high" if effort < 100 else "max"


def shown_arguments(call: ToolCall, decode_twice: bool) -> dict[str, Any]:
    """What is no JSON object is shown as one string. `decode_twice` is for an object inside a JSON string."""
    arguments = from_json(call.arguments.strip() or "{}")
    if decode_twice and isinstance(arguments, str):
        arguments = from_json(arguments)
    return arguments if isinstance(arguments, dict) else {"arguments": call.arguments}


def describe_tool(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {key: value for key, value in fields.items() if value is not None}


def list_tools(tools: Sequence[Tool]) -> str:
    return "\n".join(to_json(describe_tool(tool)) for tool in tools)


def shown_text(message: Message) -> str:
    """A deferred tool's schema appears where it was loaded, so that loading it does not change the prompt's head."""
    return "\n\n".join(filter(None, [message.content, list_tools(message.loaded_tools)]))
