"""DeepSeek-V4's chat format. The checkpoint has no template, so the turns are written here."""

from collections.abc import Iterator, Mapping
from itertools import takewhile

from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.checkpoint import RELEASE_KEY
from ktlite.family.chat.chat_format import ChatFormat, Rendered, Sampled, Schemas, Segment, shown_text
from ktlite.family.chat.lark import Lark
from ktlite.family.chat.plain_tags import PlainTags
from ktlite.family.chat.results import in_call_order
from ktlite.family.chat.tagged.reader import reply_syntax
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.models.deepseek_v4 import dsml
from ktlite.models.deepseek_v4.chat_head import write_head
from ktlite.server.backend import Conversation, Effort, Message

_BOS = "<｜begin▁of▁sentence｜>"
_EOS = "<｜end▁of▁sentence｜>"
_USER = "<｜User｜>"
_ASSISTANT = "<｜Assistant｜>"
_THINK = "<think>"
_END_THINK = "</think>"

# These are ordinary tokens.
_RESULT = "tool_result"
_RESULT_OPEN = f"<{_RESULT}>"
_RESULT_CLOSE = f"</{_RESULT}>"

# The first release has a text for its highest effort only, which later releases use for "high".
_FIRST_RELEASE_EFFORTS: dict[Effort, Effort] = {"low": "low", "high": "low", "max": "high"}


def chat_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatFormat:
    has_dspark = any(key.startswith("dspark_") for key in checkpoint.config)
    release = checkpoint.config.get(RELEASE_KEY, "0731" if has_dspark else "first")
    return V4Chat(tokenizer, first_release=release == "first")


class V4Chat:
    """Thinks by default, at low effort."""

    def __init__(self, tokenizer: Tokenizer, first_release: bool) -> None:
        spellings = (_BOS, _EOS, _USER, _ASSISTANT, _THINK, _END_THINK, dsml.SPELLING)
        self._ids = {spelling: tokenizer.control(spelling) for spelling in spellings}
        self._efforts = _FIRST_RELEASE_EFFORTS if first_release else {}
        self.end_of_turn = self._ids[_EOS]
        self.syntax = reply_syntax(dsml.TAGS, self._ids[dsml.SPELLING], self._ids[_END_THINK])
        self._plain_tags = PlainTags(tokenizer, [_RESULT])

    def render(self, conversation: Conversation, sampled: Mapping[int, Sampled]) -> Rendered:
        thinking = conversation.thinking is not False
        effort = (conversation.effort or "low") if thinking else "low"
        system = list(takewhile(lambda message: message.role == "system", conversation.messages))
        head = write_head(
            "\n\n".join(map(shown_text, system)),
            [tool for tool in conversation.tools if not tool.deferred],
            conversation.response_format,
            self._efforts.get(effort, effort),
            self._ids,
        )
        turns = self._turns(conversation, len(system), thinking, sampled)
        return Rendered(head, [*turns, *self._open_reply(thinking)], ends_in_reasoning=thinking)

    def call_grammar(self, lark: Lark, schemas: Schemas, *, parallel: bool, after_text: bool) -> str:
        return dsml.CallGrammar(lark, self._ids[dsml.SPELLING]).block(schemas, parallel, after_text)

    def _turns(
        self, conversation: Conversation, first: int, thinking: bool, sampled: Mapping[int, Sampled]
    ) -> Iterator[Segment]:
        messages, sampled = in_call_order(conversation.messages, sampled)
        last_user = max((index for index, message in enumerate(messages) if _is_users(message)), default=-1)
        for index in range(first, len(messages)):
            message = messages[index]
            if message.role == "assistant":
                keeps_reasoning = thinking and (bool(conversation.tools) or index > last_user)
                yield from self._assistant_turn(message, keeps_reasoning, sampled.get(index))
            else:
                yield from self._input(message, messages[index - 1] if index > first else None)

    def _input(self, message: Message, previous: Message | None) -> Iterator[Segment]:
        """A run of user and tool messages is one turn.

        A system message is bare and stays where it stands, since moving it to the front would lose the cache.
        """
        if _is_users(message) and not (previous and _is_users(previous)):
            yield self._ids[_USER]
        elif previous and previous.role != "assistant":
            yield "\n\n"
        text = self._plain_tags.shield(shown_text(message))
        if message.role == "tool":
            yield from (_RESULT_OPEN, *text, _RESULT_CLOSE)
        else:
            yield from text

    def _assistant_turn(self, message: Message, keeps_reasoning: bool, sampled: Sampled | None) -> Iterator[Segment]:
        yield from self._open_reply(keeps_reasoning)
        if sampled and sampled.began_in_reasoning == keeps_reasoning:
            yield sampled.tokens
        else:
            if keeps_reasoning:
                yield from (message.reasoning or "", self._ids[_END_THINK])
            yield message.content
            if message.tool_calls:
                yield from dsml.write_calls(message.tool_calls, self._ids[dsml.SPELLING])
        yield self.end_of_turn

    def _open_reply(self, with_reasoning: bool) -> tuple[int, int]:
        return self._ids[_ASSISTANT], self._ids[_THINK if with_reasoning else _END_THINK]


def _is_users(message: Message) -> bool:
    return message.role in ("user", "tool")
