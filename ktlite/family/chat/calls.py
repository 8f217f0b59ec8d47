"""Tool calls as a model wrote them, and the rules for when a malformed one may be repaired."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ktlite.family.chat.json_text import from_json
from ktlite.server.backend import Tool

_WRAPPER_NAMES = ("arguments", "input")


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
    in_reasoning: bool  # which the model never ended

    def admit(self, call: Call) -> bool:
        """Whether a client may run the call, which is unwrapped first if need be.

        A well-formed call passes whatever it names, since the client's complaint lets the model try again. Nothing is
        repaired for a strict tool: its grammar allows no flaw, so such a call has gone around the grammar.
        """
        tool = self.tools.get(call.name)
        if tool is None:
            return not call.repairs
        if not (self.cut_off or tool.strict):
            _unwrap(call, tool)
        complete = all(name in call.arguments for name in required_names(tool.parameters))
        return not call.repairs or (complete and not self.cut_off and not tool.strict)


@dataclass(frozen=True)
class Reading:
    text: str  # whatever is not a call
    calls: list[Call]
    ends_with_calls: bool = False


def properties(schema: Mapping[str, Any] | None) -> dict[str, Any]:
    found = (schema or {}).get("properties")
    return found if isinstance(found, dict) else {}


def required_names(schema: Mapping[str, Any] | None) -> list[str]:
    found = (schema or {}).get("required")
    return [name for name in found if isinstance(name, str)] if isinstance(found, list) else []


def _unwrap(call: Call, tool: Tool) -> None:
    known = properties(tool.parameters)
    if len(call.arguments) != 1 or not known:
        return
    ((name, inner),) = call.arguments.items()
    if name not in _WRAPPER_NAMES or name in known:
        return
    inner = from_json(inner) if isinstance(inner, str) else inner
    if isinstance(inner, dict) and inner.keys() <= known.keys() and inner.keys() >= {*required_names(tool.parameters)}:
        call.arguments = inner
        call.repairs.add("wrapped_arguments")
