"""Granite's chat format: the checkpoint's own template, which leaves it to us to write calls into a message."""

import re
from collections.abc import Mapping

from ktlite.checkpoint import Checkpoint
from ktlite.family.chat.chat_format import (
    ChatFormat,
    Recommended,
    Rendered,
    Sampled,
    Schemas,
    describe_tool,
    shown_text,
)
from ktlite.family.chat.lark import Lark
from ktlite.family.chat.plain_tags import PlainTags
from ktlite.family.chat.reply import ReplySyntax
from ktlite.family.chat.results import in_call_order
from ktlite.family.chat.template import ChatTemplate, Slots
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.models.granite import call_reader, calls
from ktlite.models.granite.call_follower import CallFollower
from ktlite.server.backend import Conversation, Message

RECOMMENDED = Recommended()


def chat_format(checkpoint: Checkpoint, tokenizer: Tokenizer) -> ChatFormat:
    return GraniteChat(checkpoint, tokenizer)


class GraniteChat:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.end_of_turn = tokenizer.control("<|end_of_text|>")
        self._call_token = tokenizer.control(calls.SPELLING)
        self.syntax = ReplySyntax(
            call_token=self._call_token,
            call_spelling=calls.SPELLING,
            openers=call_reader.OPENERS,
            read_calls=call_reader.read_calls,
            follow_calls=CallFollower,
        )
        self._template = ChatTemplate(checkpoint.chat_template(), tokenizer.controls)
        # Granite 3.0's template drops every role that it does not list.
        self._roles = {"tool": "tool_response"} if "'tool_response'" in self._template.source else {}
        closed_in_template = re.findall(r"</(\w+)>", self._template.source)
        self._plain_tags = PlainTags(tokenizer, {calls.TAG_NAME, *closed_in_template})

    def render(self, conversation: Conversation, sampled: Mapping[int, Sampled]) -> Rendered:
        slots = Slots(self._template)
        shown, sampled = in_call_order(conversation.messages, sampled)
        messages = [
            {
                "role": self._roles.get(message.role, message.role),
                "content": self._content(message, sampled.get(index), slots),
            }
            for index, message in enumerate(shown)
        ]
        head_end = slots.hold("")
        if first_turn := next((message for message in messages if message["role"] != "system"), None):
            words = first_turn["content"].lstrip()  # a template may trim what precedes them
            first_turn["content"] = first_turn["content"].removesuffix(words) + head_end + words
        tools = [
            {"type": "function", "function": describe_tool(tool)} for tool in conversation.tools if not tool.deferred
        ]
        prompt = self._template.render(messages=messages, tools=slots.shield(tools) or None, add_generation_prompt=True)
        # The cut is made at a control token, where it cannot change how the text is tokenized.
        cut = max(0, prompt.rfind("<|start_of_role|>", 0, max(0, prompt.find(head_end))))
        return Rendered(slots.segments(prompt[:cut]), slots.segments(prompt[cut:]))

    def call_grammar(self, lark: Lark, schemas: Schemas, *, parallel: bool, after_text: bool) -> str:
        return calls.call_grammar(lark, self._call_token, schemas, parallel, after_text)

    def _content(self, message: Message, sampled: Sampled | None, slots: Slots) -> str:
        if sampled:
            return slots.hold(sampled.tokens)
        if message.role == "tool":
            return slots.shield(shown_text(message), self._plain_tags)
        text = slots.shield(shown_text(message))
        if message.tool_calls:
            text += calls.SPELLING + slots.shield(calls.write_calls(message.tool_calls))
        return text
