"""The turns of DeepSeek's chat formats. The checkpoints have no template, so they are written here."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from ktlite.family.chat.chat_format import Rendered, Sampled, Schemas, Segment, shown_text
from ktlite.family.chat.lark import Lark
from ktlite.family.chat.plain_tags import PlainTags
from ktlite.family.chat.reasoning import ReasoningMarks
from ktlite.family.chat.results import in_call_order
from ktlite.family.chat.tagged.reader import reply_syntax
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.models.deepseek import dsml
from ktlite.server.backend import Conversation, Message, ToolCall

_BOS = "<｜begin▁of▁sentence｜>"
_EOS = "<｜end▁of▁sentence｜>"
_USER = "<｜User｜>"
_ASSISTANT = "<｜Assistant｜>"
_THINK = ReasoningMarks()

# These are ordinary tokens.
_RESULT = "tool_result"
_RESULT_OPEN = f"<{_RESULT}>"
_RESULT_CLOSE = f"</{_RESULT}>"


class DeepSeekChat(ABC):
    """Thinks by default. Each version writes its own head, and says what becomes of a later system message."""

    # Without tools, reasoning is kept only after the last message that has one of these roles.
    roles_that_strip_reasoning: tuple[str, ...]

    def __init__(self, tokenizer: Tokenizer, tags: TagFormat) -> None:
        spellings = (_BOS, _EOS, _USER, _ASSISTANT, _THINK.start, _THINK.end, dsml.SPELLING)
        self._ids = {spelling: tokenizer.control(spelling) for spelling in spellings}
        self._tags = tags
        self._plain_tags = PlainTags(tokenizer, [_RESULT])
        self.end_of_turn = self._ids[_EOS]
        self.syntax = reply_syntax(tags, tokenizer.controls, _THINK)

    @abstractmethod
    def _head(self, conversation: Conversation, system: list[str]) -> list[Segment]:
        """`system` has the text of each leading system message."""

    @abstractmethod
    def _open_system(self, previous: Message) -> Segment:
        """What precedes a later system message. It stays where it stands, since moving it would lose the cache."""

    @abstractmethod
    def _shown_call(self, call: ToolCall) -> tuple[str, Mapping[str, Any]]:
        """Its name and its arguments."""

    def render(self, conversation: Conversation, sampled: Mapping[int, Sampled]) -> Rendered:
        thinking = conversation.thinking is not False
        system = list(takewhile(lambda message: message.role == "system", conversation.messages))
        head = self._head(conversation, list(map(shown_text, system)))
        opening = self._open_reply(thinking)
        turns = [*self._turns(conversation, len(system), thinking, sampled), *opening]
        return Rendered(head, turns, opening, ends_in_reasoning=thinking)

    def call_grammar(self, lark: Lark, schemas: Schemas, *, parallel: bool, after_text: bool) -> str:
        return dsml.CallGrammar(lark, self._tags, self._ids[dsml.SPELLING]).block(schemas, parallel, after_text)

    def _turns(
        self, conversation: Conversation, first: int, thinking: bool, sampled: Mapping[int, Sampled]
    ) -> Iterator[Segment]:
        messages, sampled = in_call_order(conversation.messages, sampled)
        stripping = (index for index, message in enumerate(messages) if message.role in self.roles_that_strip_reasoning)
        stripped_until = max(stripping, default=-1)
        for index in range(first, len(messages)):
            message = messages[index]
            if message.role == "assistant":
                keeps_reasoning = thinking and (bool(conversation.tools) or index > stripped_until)
                yield from self._assistant_turn(message, keeps_reasoning, sampled.get(index))
            else:
                yield from self._input(message, messages[index - 1] if index > first else None)

    def _input(self, message: Message, previous: Message | None) -> Iterator[Segment]:
        """A run of user and tool messages is one turn."""
        if previous and message.role == "system":
            yield self._open_system(previous)
        elif previous and previous.role in ("user", "tool"):
            yield "\n\n"
        else:
            yield self._ids[_USER]
        text = self._plain_tags.shield(shown_text(message))
        if message.role == "tool":
            yield from (_RESULT_OPEN, *text, _RESULT_CLOSE)
        else:
            yield from text

    def _assistant_turn(self, message: Message, keeps_reasoning: bool, sampled: Sampled | None) -> Iterator[Segment]:
        opening = self._open_reply(keeps_reasoning)
        yield from opening
        if sampled and sampled.opening == opening:
            yield sampled.tokens
        else:
            if keeps_reasoning:
                yield from (message.reasoning or "", self._ids[_THINK.end])
            yield message.content
            if message.tool_calls:
                calls = map(self._shown_call, message.tool_calls)
                yield from dsml.write_calls(self._tags, self._ids[dsml.SPELLING], calls)
        yield self.end_of_turn

    def _open_reply(self, with_reasoning: bool) -> tuple[int, int]:
        return self._ids[_ASSISTANT], self._ids[_THINK.start if with_reasoning else _THINK.end]
