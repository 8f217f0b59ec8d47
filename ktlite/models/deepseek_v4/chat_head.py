"""The head of a V4 prompt: effort, system text, tools and response format.

DeepSeek's wording comes from its own package. That is given placeholders, which are filled in here, so that nothing a
client sends has to pass the package's stricter rules for numbers and Unicode.
"""

import re
from collections.abc import Mapping, Sequence

import deepseek_recipe as recipe

from ktlite.family.chat.chat_format import Segment, list_tools
from ktlite.family.chat.json_text import to_json
from ktlite.server.backend import Effort, ResponseFormat, Tool

_SYSTEM = "@system@"
_TOOL = "@tool@"
_SCHEMA = "@schema@"
_USER = "@user@"
_SLOT = re.compile(rf'({_SYSTEM})|^.*({_TOOL}).*$|\{{"({_SCHEMA})".*\}}', re.MULTILINE)


def write_head(
    system: str,
    tools: Sequence[Tool],
    response_format: ResponseFormat | None,
    effort: Effort,
    controls: Mapping[str, int],
) -> list[Segment]:
    schema = response_format.schema if response_format else None
    outline = recipe.Conversation(
        [recipe.SystemMessage(_SYSTEM), recipe.UserMessage(_USER)],
        tools=[recipe.ToolDefinition(_TOOL)] if tools else None,
        reasoning_effort=effort,
        response_format="json_object" if response_format and schema is None else "text",
        response_schema=None if schema is None else {_SCHEMA: 0},
    )
    rendered = recipe.DeepseekV4Encoding().render_conversation(outline)
    fillings = {_SYSTEM: system, _TOOL: list_tools(tools), _SCHEMA: to_json(schema)}
    user_text = rendered.prompt.index(_USER)
    segments: list[Segment] = []
    position = 0
    for start, end in rendered.special_ranges:
        segments.append(_SLOT.sub(lambda slot: fillings[slot[slot.lastindex or 0]], rendered.prompt[position:start]))
        if end == user_text:
            break
        segments.append(controls[rendered.prompt[start:end]])
        position = end
    return segments
