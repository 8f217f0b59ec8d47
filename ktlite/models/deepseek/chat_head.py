"""The head of a prompt: effort, system text, tools and response format.

DeepSeek's wording comes from its own package. That is given placeholders, which are filled in here, so that nothing a
client sends has to pass the package's stricter rules for numbers and Unicode.
"""

import re
from collections.abc import Mapping
from typing import Literal

import deepseek_recipe as recipe

from ktlite.family.chat.chat_format import Segment, list_tools
from ktlite.family.chat.json_text import to_json
from ktlite.server.backend import Conversation

HeadEffort = Literal["low", "high", "max"] | int  # a number only where the wording has one

_SYSTEM = "@system@"
_TOOL = "@tool@"
_SCHEMA = "@schema@"
_USER = "@user@"
_SLOT = re.compile(rf'({_SYSTEM})|^.*({_TOOL}).*$|\{{"({_SCHEMA})".*\}}', re.MULTILINE)
_NUMBER = re.compile(r"[0-9]+")


def write_head(
    encoding: recipe.DeepseekV4Encoding | recipe.DeepseekV41Encoding,
    conversation: Conversation,
    system: str | None,
    effort: HeadEffort,
    controls: Mapping[str, int],
) -> list[Segment]:
    tools = [tool for tool in conversation.tools if not tool.deferred]
    response_format = conversation.response_format
    schema = response_format.schema if response_format else None
    thinking = conversation.thinking is not False
    leading = [] if system is None else [recipe.SystemMessage(_SYSTEM)]
    outline = recipe.Conversation(
        [*leading, recipe.UserMessage(_USER)],
        thinking_mode=thinking,
        tools=[recipe.ToolDefinition(_TOOL)] if tools else None,
        reasoning_effort="high" if isinstance(effort, int) else effort,
        response_format="json_object" if response_format and schema is None else "text",
        response_schema=None if schema is None else {_SCHEMA: 0},
    )
    rendered = encoding.render_conversation(outline)
    user_text = rendered.prompt.index(_USER)
    texts: list[str] = []
    tokens: list[int] = []  # each follows a text
    position = 0
    for start, end in rendered.special_ranges:
        texts.append(rendered.prompt[position:start])
        if end == user_text:
            break
        tokens.append(controls[rendered.prompt[start:end]])
        position = end
    if thinking and isinstance(effort, int):
        # The package takes only names, and the first number that it writes is theirs.
        index = next(index for index, text in enumerate(texts) if _NUMBER.search(text))
        texts[index] = _NUMBER.sub(str(effort), texts[index], count=1)
    fillings = {_SYSTEM: system or "", _TOOL: list_tools(tools), _SCHEMA: to_json(schema)}
    filled = [_SLOT.sub(lambda slot: fillings[slot[slot.lastindex or 0]], text) for text in texts]
    return [*(segment for pair in zip(filled, tokens, strict=False) for segment in pair), filled[-1]]
