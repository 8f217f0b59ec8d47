"""DSML, V4's markup for tool calls: its tags, how to write it, and the grammar that holds a model to it.

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="read_file">
    <｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>
    <｜DSML｜parameter name="limit" string="false">20</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls>

Only `｜DSML｜` is a token of its own. A string goes in raw, and any other value as JSON.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ktlite.family.chat.chat_format import Schemas, Segment
from ktlite.family.chat.json_text import from_json, to_json
from ktlite.family.chat.lark import Lark, control, literal, one_of
from ktlite.family.chat.schema import properties, required_names
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.server.backend import ToolCall

SPELLING = "｜DSML｜"
TAGS = TagFormat(
    block="tool_calls",
    other_blocks=("toolcalls", "tool", "function_calls"),
    stray_closers=("think",),
    mark=SPELLING,
    lead="\n\n",
    has_string_attribute=True,
)
CALLS_LEAD = f"{TAGS.lead}<"

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_DOCUMENT_KEYWORDS = {"$defs", "definitions", "$schema", "$id"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


def write_calls(calls: Sequence[ToolCall], dsml: int) -> Iterator[Segment]:
    yield from (CALLS_LEAD, dsml, "tool_calls>\n")
    for call in calls:
        arguments = from_json(call.arguments.strip() or "{}")
        if not isinstance(arguments, dict):
            arguments = {"arguments": call.arguments}
        yield from ("<", dsml, _invoke_tag(call.name))
        for name, value in arguments.items():
            raw = isinstance(value, str)
            yield from ("<", dsml, _parameter_tag(name, raw), value if raw else to_json(value))
            yield from ("</", dsml, "parameter>\n")
        yield from ("</" if arguments else "\n</", dsml, "invoke>\n")
    yield from ("</", dsml, "tool_calls>")


class CallGrammar:
    def __init__(self, lark: Lark, dsml: int) -> None:
        self._lark = lark
        self._dsml = control(dsml)

    def block(self, schemas: Schemas, parallel: bool, after_text: bool) -> str:
        invokes = one_of(self._invoke(name, schema) for name, schema in schemas.items())
        call = self._lark.rule(literal("<"), self._dsml, invokes)
        calls = f"{call}+" if parallel else call
        lead = self._lark.any_text(CALLS_LEAD) if after_text else literal(CALLS_LEAD)
        closing = self._lark.rule(literal("</"), self._dsml, literal("tool_calls>"))
        return self._lark.rule(lead, self._dsml, literal("tool_calls>\n"), calls, closing)

    def _invoke(self, name: str, schema: Mapping[str, Any] | None) -> str:
        parameters = self._any_parameters() if schema is None else self._parameters(schema)
        # A call without arguments may leave a blank line.
        closing = one_of([literal("</"), literal("\n</")])
        return self._lark.rule(literal(_invoke_tag(name)), parameters, closing, self._dsml, literal("invoke>\n"))

    def _parameters(self, root: Mapping[str, Any]) -> str:
        """In the schema's order."""
        schema = _definition(root)
        if unknown := _limits(schema).keys() - _OBJECT_KEYWORDS - _DOCUMENT_KEYWORDS:
            raise ValueError(f"`{min(unknown)}` is supported inside a parameter, but not at the top of the schema")
        required = required_names(schema)
        known = dict.fromkeys([*properties(schema), *required], True) | properties(schema)
        if not known and "properties" not in schema and schema.get("additionalProperties", True) is True:
            return self._any_parameters()
        return " ".join(
            self._parameter(self._value(name, inner, root)) + ("" if name in required else "?")
            for name, inner in known.items()
            if inner is not False
        )

    def _any_parameters(self) -> str:
        raw = self._lark.rule(literal('string="true">'), self._lark.any_text("</"))
        other = self._lark.rule(literal('string="false">'), self._lark.json({}), literal("</"))
        return self._parameter(rf'/parameter name="[^"<>\n]+" / {one_of([raw, other])}') + "*"

    def _parameter(self, content: str) -> str:
        return self._lark.rule(literal("<"), self._dsml, content, self._dsml, literal("parameter>\n"))

    def _value(self, name: str, schema: Any, root: Mapping[str, Any]) -> str:
        """From the tag's name to the `</` that follows the value."""
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise ValueError(f"the schema of `{name}` is not an object")
        if '"' in name or "\n" in name:
            raise ValueError(f"a parameter's tag cannot hold the name {name!r}")
        limits = _limits(schema)
        if limits == {"type": "string"}:
            return f"{literal(_parameter_tag(name, True))} {self._lark.any_text('</')}"
        choices = limits.get("enum")
        if limits == {"type": "string", "enum": choices} and _are_strings(choices):
            return f"{literal(_parameter_tag(name, True))} {one_of(literal(f'{text}</') for text in limits['enum'])}"
        # Strings with other limits are written as JSON too, which is where llguidance can enforce them.
        return f"{literal(_parameter_tag(name, False))} {self._lark.json(_detached(limits, root))} {literal('</')}"


def _limits(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS and not key.startswith("x-")}


def _definition(root: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the schema refers to, if it is only a reference, as Pydantic writes for a recursive model."""
    if _limits(root).keys() - _DOCUMENT_KEYWORDS != {"$ref"}:
        return root
    match str(root["$ref"]).split("/"):
        case ["#", section, name] if isinstance(root.get(section), dict) and isinstance(root[section].get(name), dict):
            return root[section][name]
    return root


def _are_strings(choices: Any) -> bool:
    return isinstance(choices, list) and bool(choices) and all(isinstance(choice, str) for choice in choices)


def _detached(schema: dict[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of a schema that can stand alone: its references now lead into a copy of the whole."""
    reference = '"$ref": "#'
    if reference not in to_json(schema):
        return schema
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return json.loads(to_json({**schema, "$defs": {"root": whole}}).replace(reference, f"{reference}/$defs/root"))


def _invoke_tag(name: str) -> str:
    return f'invoke name="{name}">\n'


def _parameter_tag(name: str, raw: bool) -> str:
    return f'parameter name="{name}" string="{to_json(raw)}">'
