"""The Responses API's kinds of tool, each shown to the model as a plain function."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import replace

from ktlite.server.backend import InvalidRequest, Namespace, Tool
from ktlite.server.dialects import fields
from ktlite.server.dialects.fields import flat_name
from ktlite.server.limits import MAX_TOOLS

ToolKind = Literal["function", "custom", "tool_search"]

CUSTOM_INPUT = "input"  # the one parameter of a freeform tool


class CustomFormat(Struct, omit_defaults=True):
    type: str | None = None
    syntax: str | None = None
    definition: str | None = None


class Callee(Struct, frozen=True):
    """How the client knows a tool."""

    kind: ToolKind
    name: str
    namespace: str | None = None


class ResponsesTool(Struct, omit_defaults=True):
    """Kinds that run on OpenAI's side, such as `web_search`, are skipped."""

    type: str | None = None
    name: fields.Name | None = None
    description: str | None = None
    parameters: fields.Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: CustomFormat | None = None
    execution: str | None = None
    tools: "Annotated[list[ResponsesTool], fields.FEW_TOOLS] | None" = None

    @property
    def is_hosted(self) -> bool:
        return self.type != "namespace" and not any(self.flatten())

    def flatten(self, group: "ResponsesTool | None" = None) -> Iterator[tuple[Callee, Tool]]:
        if self.type == "namespace":
            for member in self.tools or ():
                yield from member.flatten(self)
        elif self.type == "tool_search" and self.execution == "client":
            yield self._entry("tool_search", "tool_search", self.parameters, None)
        elif self.type == "custom":
            yield self._entry("custom", fields.required(self.name, "tools.name"), self._freeform(), group)
        elif self.type in ("function", None):
            yield self._entry("function", fields.required(self.name, "tools.name"), self.parameters, group)

    def _entry(
        self, kind: ToolKind, name: str, parameters: fields.Schema | None, group: "ResponsesTool | None"
    ) -> tuple[Callee, Tool]:
        namespace = Namespace(fields.required(group.name, "tools.name"), name, group.description) if group else None
        callee = Callee(kind, name, namespace.name if namespace else None)
        return callee, Tool(
            name=flat_name(callee.namespace, name),
            description=self.description,
            parameters=parameters,
            strict=bool(self.strict),
            deferred=bool(self.defer_loading),
            namespace=namespace,
        )

    def _freeform(self) -> fields.Schema:
        description = "The tool's whole input, as plain text."
        if self.format and self.format.definition:
            description += f" It must follow this {self.format.syntax or 'formal'} grammar:\n{self.format.definition}"
        parameter = {"type": "string", "description": description}
        return {"type": "object", "properties": {CUSTOM_INPUT: parameter}, "required": [CUSTOM_INPUT]}


class ToolReference(Struct, frozen=True, omit_defaults=True):
    type: str | None = None
    name: str | None = None
    namespace: str | None = None


class UpdateEntry(Struct):
    definition: ResponsesTool | None = None
    reference: ToolReference | None = None


class ToolUpdate(Struct):
    """The `tools` of a `configuration_update` item."""

    add: Annotated[list[UpdateEntry], fields.FEW_TOOLS] | None = None
    remove: Annotated[list[ToolReference], fields.FEW_TOOLS] | None = None
    replace: Annotated[list[UpdateEntry], fields.FEW_TOOLS] | None = None

    def entries(self) -> list[UpdateEntry]:
        return [*(self.replace or ()), *(self.add or ())]

    def defined(self) -> Iterator[tuple[Callee, Tool]]:
        for entry in self.entries():
            if entry.definition:
                yield from entry.definition.flatten()


class ToolSet:
    """A conversation's tools, as its items add, redefine, remove and restore them."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Callee, Tool]] = {}
        self._members: dict[str | None, set[str]] = {}  # by namespace
        self._active: set[str] = set()

    def active(self) -> list[tuple[Callee, Tool]]:
        return [entry for name, entry in self._known.items() if name in self._active]

    def names(self, reference: ToolReference) -> Iterable[str]:
        """There are none for a hosted tool."""
        if reference.type == "namespace":
            return self._members.get(reference.name or "", ())
        if reference.type == "tool_search":
            return self._known.keys() & {"tool_search"}
        if reference.type in ("function", "custom", None):
            return [flat_name(reference.namespace, reference.name or "")]
        return ()

    def add(self, entries: Iterable[tuple[Callee, Tool]]) -> None:
        """The first definition of a name stands."""
        for callee, tool in entries:
            self._known.setdefault(tool.name, (callee, tool))
            self._members.setdefault(callee.namespace, set()).add(tool.name)
            self._active.add(tool.name)
            if len(self._known) > MAX_TOOLS:
                raise InvalidRequest(f"the request defines more than {MAX_TOOLS} tools", "tools")

    def update(self, update: ToolUpdate, defined: list[tuple[Callee, Tool]]) -> None:
        if update.replace is not None:
            self._active.clear()
        for reference in update.remove or ():
            self._active.difference_update(self.names(reference))
        for entry in update.entries():
            if entry.reference:
                self._active.update(self.names(entry.reference))
        for callee, tool in defined:
            if tool.name in self._known:  # it stays where it is shown
                self._known[tool.name] = callee, replace(tool, deferred=self._known[tool.name][1].deferred)
        self.add(defined)
