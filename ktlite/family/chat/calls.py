"""Tool calls as a model wrote them, and the rules for when a malformed one may be repaired."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ktlite.family.chat.json_text import from_json
from ktlite.family.chat.schema import Schema
from ktlite.server.backend import Tool

SPARE_CLOSER = "spare_closer"  # after a whole call, so that it casts no doubt on the call

_WRAPPER_NAMES = ("arguments", "input")
_FENCE = re.compile(r"`{3,}|^ *~{3,}", re.MULTILINE)


@dataclass
class Call:
    name: str
    arguments: dict[str, Any]
    repairs: set[str] = field(default_factory=set)  # by the names that /metrics shows


@dataclass(frozen=True)
class Markup:
    """The end of a reply, from the first place where calls may begin."""

    text: str
    preceding: str  # the reply's text before it
    tools: Mapping[str, Tool]
    cut_off: bool  # by the token limit
    in_reasoning: bool  # with no answer after it
    constrained: bool = False  # the reply followed a grammar
    _schemas: dict[str, Schema] = field(default_factory=dict, init=False)

    def schema(self, name: str) -> Schema:
        """Of a tool's arguments. It says nothing if there is no such tool."""
        if name not in self._schemas:
            self._schemas[name] = Schema(self.tools[name].parameters if name in self.tools else None)
        return self._schemas[name]

    def admit(self, call: Call) -> bool:
        """Whether a client may run the call, which is unwrapped first if need be.

        A well-formed call passes whatever it names, since the client's complaint lets the model try again. Nothing is
        repaired for a strict tool: its grammar allows no flaw, so such a call has gone around the grammar.
        """
        schema = self.schema(call.name)
        if self.may_repair(call):
            _unwrap(call, schema)
        if call.repairs <= {SPARE_CLOSER}:
            return True
        return self.may_repair(call) and schema.required <= call.arguments.keys()

    def may_repair(self, call: Call) -> bool:
        return call.name in self.tools and not self.tools[call.name].strict and not self.cut_off


@dataclass(frozen=True)
class Reading:
    text: str  # whatever is not a call
    calls: list[Call]
    ends_with_calls: bool = False
    before_calls: int = 0  # how much of `text` precedes the first call


class Fences:
    """Follows Markdown's code fences through a reply's prose. Markup inside one is an example."""

    def __init__(self) -> None:
        self._opening = ""

    @property
    def inside(self) -> bool:
        return bool(self._opening)

    def read(self, prose: str) -> None:
        for fence in map(str.lstrip, _FENCE.findall(prose)):
            if not self._opening:
                self._opening = fence
            elif fence.startswith(self._opening):
                self._opening = ""


def may_be_wrapper(name: str, schema: Schema) -> bool:
    """Whether a parameter of this name may hold all of the call's arguments."""
    return name in _WRAPPER_NAMES and bool(schema.names) and name not in schema.names


def _unwrap(call: Call, schema: Schema) -> None:
    if len(call.arguments) != 1:
        return
    ((name, inner),) = call.arguments.items()
    if not may_be_wrapper(name, schema):
        return
    inner = from_json(inner) if isinstance(inner, str) else inner
    if isinstance(inner, dict) and schema.required <= inner.keys() <= schema.names:
        call.arguments = inner
        call.repairs.add("wrapped_arguments")
