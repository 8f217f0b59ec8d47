"""The chat format of a family that has a template of its own, reasoning between marks, and calls in tags.

The template writes the whole prompt. That is then cut into turns at the control token which starts each, so that a
reply can be put back as it was sampled, and a later system message added where the template has no place for it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.chat.chat_format import Rendered, Sampled, Schemas, Segment, describe_tool, shown_arguments
from ktlite.family.chat.exchanges import Exchange, Input, as_exchanges
from ktlite.family.chat.lark import Lark
from ktlite.family.chat.plain_tags import PlainTags
from ktlite.family.chat.reasoning import ReasoningMarks
from ktlite.family.chat.tagged.grammar import CallGrammar
from ktlite.family.chat.tagged.nested_grammar import NestedCallGrammar
from ktlite.family.chat.tagged.reader import reply_syntax
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.family.chat.template import ChatTemplate, Slots
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.server.backend import Conversation, InvalidRequest, Message

Turn = list[Segment]  # the token that starts it, a text that begins with its role's line, and the rest

_PROBE = "@reasoning@"


def _no_switches(conversation: Conversation) -> dict[str, Any]:
    return {}


@dataclass(frozen=True, kw_only=True)
class TemplateStyle:
    """What a family's templates have in common."""

    start_of_turn: str
    end_of_turn: str
    assistant: str  # the role's name in a prompt
    reasoning: ReasoningMarks
    calls: TagFormat
    other_tags: tuple[str, ...]  # around results and tools, by name
    needs_user_message: bool = False
    switches: Callable[[Conversation], dict[str, Any]] = _no_switches  # the template's own variables; None is unset


class TemplateChat:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, style: TemplateStyle) -> None:
        self._style = style
        self._controls = tokenizer.controls
        self._start_of_turn = tokenizer.control(style.start_of_turn)
        self.end_of_turn = tokenizer.control(style.end_of_turn)
        self._start_of_reasoning = tokenizer.control(style.reasoning.start)
        self._end_of_reasoning = tokenizer.control(style.reasoning.end)
        if style.calls.mark:
            tokenizer.control(style.calls.mark)  # refuses a tokenizer that lacks it
        self.syntax = reply_syntax(style.calls, tokenizer.controls, style.reasoning)
        self._template = ChatTemplate(checkpoint.chat_template(), tokenizer.controls)
        self._strips_reasoning = cache(self._probe_stripping)  # the switches have few values
        names = [*style.other_tags]
        if not style.calls.mark:
            names += [style.calls.block, style.calls.invoke, style.calls.parameter]
        self._plain_tags = PlainTags(tokenizer, [name for name in names if f"<{name}>" not in tokenizer.controls])
        try:
            self.render(Conversation(messages=(Message(role="user", content="Hi"),)), {})
        except InvalidRequest as error:
            raise CheckpointError(f"its chat template fails on a greeting ({error})") from None

    def render(self, conversation: Conversation, sampled: Mapping[int, Sampled]) -> Rendered:
        system, exchanges = as_exchanges(conversation.messages, sampled)
        switches = {name: value for name, value in self._style.switches(conversation).items() if value is not None}
        strips_reasoning = self._strips_reasoning(**switches)
        if strips_reasoning:
            for exchange in exchanges:
                exchange.set_asides_apart()
        if self._style.needs_user_message and not any(exchange.has_user_message for exchange in exchanges):
            exchanges[0].inputs.insert(0, Input("user", [""]))
        head, turns = self._cut(self._write(conversation, system, exchanges, switches))
        replies = [index for index, turn in enumerate(turns) if _role(turn) == self._style.assistant]
        if len(replies) != len(exchanges):
            raise InvalidRequest("The model's chat template does not give each reply a turn of its own.", "messages")
        for index, exchange in zip(replies, exchanges, strict=True):
            if exchange.sampled:
                turns[index] = self._replayed(turns[index], exchange.sampled)
        for index, exchange in zip(replies, exchanges, strict=True):
            if exchange.notes:
                turns[index - 1] = self._with_notes(turns[index - 1], exchange)
            for aside in exchange.asides:
                turns[index - 1] += self._user_turn(aside)
        # Only the last turn counts, since the system text may quote the marks.
        opening = turns[-1]
        is_closed = self._end_of_reasoning in opening
        is_open = self._start_of_reasoning in opening and not is_closed
        return Rendered(
            head,
            list(chain.from_iterable(turns)),
            opening,
            ends_in_reasoning=is_open,
            may_reason=not is_open and not is_closed,
            kept_turns=self._kept_length(turns, replies, exchanges) if strips_reasoning else None,
        )

    def call_grammar(self, lark: Lark, schemas: Schemas, *, parallel: bool, after_text: bool) -> str:
        kind = NestedCallGrammar if self._style.calls.nested else CallGrammar
        return kind(lark, self._style.calls, self._controls).block(schemas, parallel, after_text)

    def _write(
        self, conversation: Conversation, system: list[str], exchanges: list[Exchange], switches: Mapping[str, Any]
    ) -> list[Segment]:
        slots = Slots(self._template, self._plain_tags)
        messages = [_text_message("system", system, slots)] if system else []
        for exchange in exchanges:
            messages += _messages(exchange, slots)
        shown = (tool for tool in conversation.tools if not tool.deferred)
        tools = [{"type": "function", "function": slots.shield(describe_tool(tool))} for tool in shown]
        prompt = self._template.render(messages=messages, tools=tools or None, add_generation_prompt=True, **switches)
        return slots.segments(prompt)

    def _cut(self, segments: list[Segment]) -> tuple[list[Segment], list[Turn]]:
        """The head, and the turns from the first that is the user's or the assistant's."""
        head: list[Segment] = []
        turns: list[Turn] = []
        for index, segment in enumerate(segments):
            starts_turn = segment == self._start_of_turn
            if starts_turn and (turns or _role(segments[index : index + 2]) in ("user", self._style.assistant)):
                turns.append([])
            (turns[-1] if turns else head).append(segment)
        return head, turns

    def _replayed(self, turn: Turn, sampled: Sampled) -> Turn:
        """The sampled tokens went in as reasoning, so they are in the turn unless the template strips that."""
        if not any(segment is sampled.tokens for segment in turn):
            return turn
        return [*sampled.opening, sampled.tokens, *turn[self._end(turn) :]]

    def _with_notes(self, previous: Turn, exchange: Exchange) -> Turn:
        """They follow the last result's closing tag, where no tool can write. Without results they are a turn."""
        notes = "\n\n".join(exchange.notes)
        if not exchange.inputs:
            return [*previous, *self._user_turn(notes)]
        end = self._end(previous)
        return [*previous[:end], "\n\n", *self._plain_tags.shield(notes), *previous[end:]]

    def _user_turn(self, text: str) -> Turn:
        return [self._start_of_turn, "user\n", *self._plain_tags.shield(text), self.end_of_turn, "\n"]

    def _end(self, turn: Turn) -> int:
        return turn.index(self.end_of_turn) if self.end_of_turn in turn else len(turn)

    def _probe_stripping(self, **switches: Any) -> bool:
        """Whether a user message strips the reasoning of the replies before it."""
        question = {"role": "user", "content": "?"}
        reply = {"role": "assistant", "content": "!", "reasoning_content": _PROBE}
        return _PROBE not in self._template.render(messages=[question, reply, question], **switches)

    def _kept_length(self, turns: list[Turn], replies: list[int], exchanges: list[Exchange]) -> int:
        """In segments: up to the reasoning of the first reply since the last user message."""
        asked = (index for index, exchange in zip(replies, exchanges, strict=True) if exchange.has_user_message)
        first = max(asked, default=replies[0])
        before = sum(map(len, turns[:first]))
        # Only a cut before a control token cannot change how the text is tokenized.
        return before + 2 if turns[first][2:3] == [self._start_of_reasoning] else before


def _messages(exchange: Exchange, slots: Slots) -> Iterator[dict[str, Any]]:
    for each in exchange.inputs:
        yield _text_message(each.role, each.texts, slots)
    if (reply := exchange.reply) is None:
        return
    message = _text_message("assistant", [reply.content], slots)
    # Always a string, or the template would look for reasoning in the text.
    reasoning = slots.hold(exchange.sampled.tokens) if exchange.sampled else slots.isolate(reply.reasoning or "")
    message["reasoning_content"] = reasoning
    for call in reply.tool_calls:
        arguments = shown_arguments(call, decode_twice=True)
        function = {"name": slots.isolate(call.name), "arguments": slots.isolate(arguments)}
        message.setdefault("tool_calls", []).append({"type": "function", "function": function})
    yield message


def _text_message(role: str, texts: list[str], slots: Slots) -> dict[str, Any]:
    return {"role": role, "content": slots.isolate("\n\n".join(filter(None, texts)))}


def _role(turn: Sequence[Segment]) -> str:
    return str(turn[1]).partition("\n")[0]
