"""The grammar of a whole reply, for a response format, strict tools or a forced call."""

import logging
from collections.abc import Mapping
from typing import Any

from ktlite.family.chat.chat_format import ChatFormat, Schemas
from ktlite.family.chat.constraint import grammar_error
from ktlite.family.chat.lark import Lark, control, one_of
from ktlite.server.backend import Conversation, InvalidRequest, Tool

logger = logging.getLogger(__name__)

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_grammar(chat: ChatFormat, conversation: Conversation, in_reasoning: bool) -> str | None:
    """None if the reply is free. Raises `InvalidRequest` for a schema that was promised and cannot be enforced."""
    forced = conversation.tool_choice == "required"
    tools = [tool for tool in conversation.tools if conversation.forced_tool in (None, tool.name)]
    if not (forced or conversation.response_format or any(tool.strict for tool in tools)):
        return None
    # A forced call follows its schema even if the tool is not strict, as far as that can be enforced.
    schemas: Schemas = {tool.name: _schema(tool) if tool.strict or forced else None for tool in tools}
    grammar, error = _try(chat, conversation, schemas, in_reasoning)
    if error:
        schemas |= {tool.name: None for tool in tools if schemas[tool.name] and not _is_enforceable(chat, tool)}
        grammar, error = _try(chat, conversation, schemas, in_reasoning)
    if error:
        param = "response_format" if conversation.response_format else "tools"
        raise InvalidRequest(f"The schema in {param} cannot be enforced: {error}", param)
    return grammar


def _schema(tool: Tool) -> Mapping[str, Any]:
    return tool.parameters or _NO_ARGUMENTS


def _try(chat: ChatFormat, conversation: Conversation, schemas: Schemas, in_reasoning: bool) -> tuple[str, str]:
    """The grammar, and what is wrong with it."""
    lark = Lark()
    try:
        answer = _answer(lark, chat, conversation, schemas)
    except ValueError as error:
        return "", str(error)
    end = chat.syntax.end_of_reasoning
    reasoning = [lark.any_text(), control(end)] if in_reasoning and end is not None else []
    grammar = lark.finish(*reasoning, answer)
    return grammar, grammar_error(grammar)


def _answer(lark: Lark, chat: ChatFormat, conversation: Conversation, schemas: Schemas) -> str:
    forced = conversation.tool_choice == "required"
    response_format = conversation.response_format
    choices = []
    if schemas:
        after_text = not forced and response_format is None
        choices.append(
            chat.call_grammar(lark, schemas, parallel=conversation.parallel_tool_calls, after_text=after_text)
        )
    if forced:
        return one_of(choices)
    if response_format is None:
        return one_of([*choices, lark.any_text()])
    schema = {"type": "object"} if response_format.schema is None else response_format.schema
    return one_of([*choices, lark.json(schema)])


def _is_enforceable(chat: ChatFormat, tool: Tool) -> bool:
    """Raises instead of saying no for a strict tool."""
    alone = Conversation(messages=(), tool_choice="required")
    _, error = _try(chat, alone, {tool.name: _schema(tool)}, in_reasoning=False)
    if error and tool.strict:
        raise InvalidRequest(f"The schema of the strict tool {tool.name!r} cannot be enforced: {error}", "tools")
    if error:
        logger.warning("A forced call may miss its schema: the tool is not strict, and its schema cannot be enforced")
    return not error
