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

from ktlite.family.chat.chat_format import Sampled
from ktlite.family.chat.json_text import from_json
from ktlite.frontend.bounded_cache import BoundedCache
from ktlite.server.backend import Message, ToolCall

REPLAY_BYTES = 128 << 20  # about ten million tokens with their text


@dataclass(frozen=True)
class _Reply:
    message: Message  # as the client was given it
    sampled: Sampled


class Replays:
    def __init__(self, max_bytes: int = REPLAY_BYTES) -> None:
        self._replies: BoundedCache[str | bytes, _Reply] = BoundedCache(max_bytes)

    def remember(self, previous: Message, reply: Message, tokens: Sequence[int], began_in_reasoning: bool) -> None:
        characters = len(reply.content) + len(reply.reasoning or "") + sum(len(c.arguments) for c in reply.tool_calls)
        entry = _Reply(reply, Sampled(array("i", tokens), began_in_reasoning))
        self._replies.add(_key(previous, reply), entry, 4 * len(tokens) + 2 * characters)

    def find(self, messages: Sequence[Message]) -> dict[int, Sampled]:
        """By index, for each assistant message that still says what was sampled. An edited one is rendered afresh."""
        found = {}
        for index, message in enumerate(messages):
            if message.role == "assistant" and index > 0:
                reply = self._replies.get(_key(messages[index - 1], message))
                if reply and _says_the_same(message, reply.message):
                    found[index] = reply.sampled
        return found


def _key(previous: Message, reply: Message) -> str | bytes:
    """A reply without calls has no id, and goes by its words and by those that it answers."""
    if reply.tool_calls:
        return reply.tool_calls[0].id
    words = [previous.content[-1000:], (reply.reasoning or "").strip(), reply.content.strip()]
    return hashlib.blake2b(json.dumps(words).encode(), digest_size=16).digest()


def _says_the_same(returned: Message, sent: Message) -> bool:
    return (
        _same_value(returned.content.strip(), sent.content.strip())
        and (not returned.reasoning or _same_value(returned.reasoning.strip(), (sent.reasoning or "").strip()))
        and len(returned.tool_calls) == len(sent.tool_calls)
        and all(map(_same_call, returned.tool_calls, sent.tool_calls))
    )


def _same_call(returned: ToolCall, sent: ToolCall) -> bool:
    if (returned.id, returned.name) != (sent.id, sent.name):
        return False
    return returned.arguments == sent.arguments or _same_value(from_json(returned.arguments), from_json(sent.arguments))


def _same_value(returned: Any, sent: Any) -> bool:
    """Equal but for added keys, and for spaces at the ends of lines."""
    if returned == sent:
        return True
    if isinstance(returned, dict) and isinstance(sent, dict):
        return all(key in returned and _same_value(returned[key], value) for key, value in sent.items())
    if isinstance(returned, list) and isinstance(sent, list):
        return len(returned) == len(sent) and all(map(_same_value, returned, sent))
    return isinstance(returned, str) and isinstance(sent, str) and _trimmed(returned) == _trimmed(sent)


def _trimmed(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
