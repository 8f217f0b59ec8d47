"""Remembers replies as they were sampled, so that the next prompt extends the tokens in the prefix cache.

Rendering a reply afresh rarely gives the same tokens: clients respace and reorder arguments, add defaults, trim text
and drop reasoning, a repaired call reads differently, and a model need not sample a text's usual tokens.
"""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ktlite.family.chat.chat_format import Sampled, Segment
from ktlite.family.chat.json_text import from_json
from ktlite.family.chat.schema import Schema, type_of
from ktlite.frontend.bounded_cache import BoundedCache
from ktlite.server.backend import Message, Tool, ToolCall

REPLAY_BYTES = 128 << 20  # about ten million tokens with their text


@dataclass(frozen=True)
class _Reply:
    message: Message  # as the client was given it
    sampled: Sampled
    schemas: dict[str, str]  # of the tools that it calls, as JSON, whose size is known
    calls_at: int  # in the text, if the calls were streamed


class Replays:
    def __init__(self, max_bytes: int = REPLAY_BYTES) -> None:
        self._replies: BoundedCache[str | bytes, _Reply] = BoundedCache(max_bytes)

    def remember(
        self,
        previous: Message,
        reply: Message,
        tokens: Sequence[int],
        opening: Sequence[Segment],
        tools: Sequence[Tool] = (),
        calls_at: int = 0,
    ) -> None:
        called = {call.name for call in reply.tool_calls}
        schemas = {tool.name: json.dumps(tool.parameters) for tool in tools if tool.name in called}
        texts = [reply.content, reply.reasoning or "", *(call.arguments for call in reply.tool_calls)]
        size = 4 * len(tokens) + 2 * sum(map(len, texts)) + sum(map(len, schemas.values()))
        entry = _Reply(reply, Sampled(array("i", tokens), opening), schemas, calls_at)
        self._replies.add(_key(previous, reply), entry, size)

    def find(self, messages: Sequence[Message]) -> dict[int, Sampled]:
        """By index, for each assistant message that still says what was sampled. An edited one is rendered afresh."""
        found = {}
        for index, message in enumerate(messages):
            if message.role == "assistant" and index > 0:
                reply = self._replies.get(_key(messages[index - 1], message))
                if reply and _says_the_same(message, reply):
                    found[index] = reply.sampled
        return found


def _key(previous: Message, reply: Message) -> str | bytes:
    """A reply without calls has no id, and goes by its words and by those that it answers."""
    if reply.tool_calls:
        return reply.tool_calls[0].id
    words = [previous.content[-1000:], (reply.reasoning or "").strip(), reply.content.strip()]
    return hashlib.blake2b(json.dumps(words).encode(), digest_size=16).digest()


def _says_the_same(returned: Message, reply: _Reply) -> bool:
    sent = reply.message
    # The text on each side of streamed calls may come back as a part of its own.
    in_parts = f"{sent.content[: reply.calls_at]}\n\n{sent.content[reply.calls_at :]}"
    if not _same_prose(returned.content, sent.content) and not _same_prose(returned.content, in_parts):
        return False
    if len(returned.tool_calls) != len(sent.tool_calls):
        return False
    if returned.reasoning and not _same_prose(returned.reasoning, sent.reasoning or ""):
        return False
    pairs = zip(returned.tool_calls, sent.tool_calls, strict=True)
    return all(_same_call(call, original, reply.schemas.get(call.name, "null")) for call, original in pairs)


def _same_prose(returned: str, sent: str) -> bool:
    """Equal but for white space around the text and at the ends of its lines."""
    return returned == sent or _trimmed(returned) == _trimmed(sent)


def _trimmed(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]


def _same_call(returned: ToolCall, sent: ToolCall, schema: str) -> bool:
    if (returned.id, returned.name) != (sent.id, sent.name):
        return False
    if returned.arguments == sent.arguments:
        return True
    arguments = from_json(returned.arguments.strip() or "{}")
    return _same_value(arguments, from_json(sent.arguments), Schema(json.loads(schema)))


def _same_value(returned: Any, sent: Any, schema: Schema) -> bool:
    """Equal but for the order of keys, and for members that hold the schema's default on one side only.

    The tool ran with what was returned, so the model must see any other change, even to a string's white space.
    """
    if isinstance(returned, dict) and isinstance(sent, dict):
        return all(_same_member(name, returned, sent, schema.member(name)) for name in returned.keys() | sent.keys())
    if isinstance(returned, list) and isinstance(sent, list):
        same = (_same_value(item, sent[index], schema.item(index)) for index, item in enumerate(returned))
        return len(returned) == len(sent) and all(same)
    return returned == sent and type_of(returned) == type_of(sent)  # in Python, True == 1


def _same_member(name: str, returned: dict[str, Any], sent: dict[str, Any], schema: Schema) -> bool:
    if name in returned and name in sent:
        return _same_value(returned[name], sent[name], schema)
    value = returned[name] if name in returned else sent[name]
    return any(_same_value(value, default, Schema(None)) for default in schema.defaults)
