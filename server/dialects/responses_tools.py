"""The Responses API's kinds of tool, each shown to the model as a plain function."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Struct

from ktlite.server.backend import Tool
from ktlite.server.dialects import fields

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

    def flatten(self, namespace: str | None = None) -> Iterator[tuple[Callee, Tool]]:
        if self.type == "namespace":
            for member in self.tools or ():
                yield from member.flatten(fields.required(self.name, "tools.name"))
        elif self.type == "tool_search" and self.execution == "client":
            yield self._entry(Callee("tool_search", "tool_search"), self.parameters)
        elif self.type == "custom":
            yield self._entry(Callee("custom", fields.required(self.name, "tools.name"), namespace), self._freeform())
        elif self.type in ("function", None):
            yield self._entry(Callee("function", fields.required(self.name, "tools.name"), namespace), self.parameters)

    def _entry(self, callee: Callee, parameters: fields.Schema | None) -> tuple[Callee, Tool]:
        return callee, Tool(
            name=flat_name(callee.namespace, callee.name),
            description=self.description,
            parameters=parameters,
            strict=bool(self.strict),
            deferred=bool(self.defer_loading),
        )

    def _freeform(self) -> fields.Schema:
        description = "The tool's whole input, as plain text."
        if self.format and self.format.definition:
            description += f" It must follow this {self.format.syntax or 'formal'} grammar:\n{self.format.definition}"
        parameter = {"type": "string", "description": description}
        return {"type": "object", "properties": {CUSTOM_INPUT: parameter}, "required": [CUSTOM_INPUT]}


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
