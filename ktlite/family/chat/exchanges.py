"""Arranges any conversation so that a strict chat template takes it, and shows all of it.

Such a template drops or refuses a system message that is not the first. Moving that text to the front would change
the prefix on every turn, and as a user turn of its own it would make the template strip the reasoning before it.
So would what an agent adds to its tools' results in the user's name.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from ktlite.family.chat.chat_format import Sampled, shown_text
from ktlite.family.chat.results import in_call_order
from ktlite.server.backend import Message

_STRAY_RESULT = "[the result of a tool]\n"


class Input(NamedTuple):
    role: str  # "user" or "tool"
    texts: list[str]
    is_aside: bool = False


@dataclass
class Exchange:
    """What the model is told, and its reply. The last exchange has none yet."""

    inputs: list[Input] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # system texts that no user message is there to carry
    asides: list[str] = field(default_factory=list)  # user turns after the results, which the template must not see
    reply: Message | None = None
    sampled: Sampled | None = None

    @property
    def has_user_message(self) -> bool:
        return any(each.role == "user" for each in self.inputs)

    def add(self, message: Message, follows_calls: bool) -> None:
        text = shown_text(message)
        if message.role == "system":
            follows_user = self.inputs and self.inputs[-1].role == "user"
            if text:
                (self.inputs[-1].texts if follows_user else self.notes).append(text)
        elif message.role == "tool" and follows_calls:
            self.inputs.append(Input("tool", [text]))
        else:
            lead = _STRAY_RESULT if message.role == "tool" else ""  # templates have no place for it
            self.inputs.append(Input("user", [*self.notes, lead + text], message.is_aside and follows_calls))
            self.notes = []

    def set_asides_apart(self) -> None:
        """Unless the user also has a turn in earnest, which ends the tool loop anyway."""
        said = [each for each in self.inputs if each.role == "user"]
        if all(each.is_aside for each in said):
            self.asides = ["\n\n".join(filter(None, each.texts)) for each in said]
            self.inputs = [each for each in self.inputs if each.role != "user"]


def as_exchanges(messages: Sequence[Message], sampled: Mapping[int, Sampled]) -> tuple[list[str], list[Exchange]]:
    """The texts of the leading system messages, and the rest."""
    messages, sampled = in_call_order(messages, sampled)
    system = [shown_text(message) for message in takewhile(lambda message: message.role == "system", messages)]
    exchanges = [Exchange()]
    follows_calls = False
    for index in range(len(system), len(messages)):
        message = messages[index]
        if message.role == "assistant":
            exchanges[-1].reply = message
            exchanges[-1].sampled = sampled.get(index)
            exchanges.append(Exchange())
            follows_calls = bool(message.tool_calls)
        else:
            exchanges[-1].add(message, follows_calls)
    return system, exchanges
