"""DSML, DeepSeek's markup for tool calls: its tags, how to write it, and the grammar that holds a model to it.

    <｜DSML｜tool_calls>
    <｜DSML｜invoke name="read_file">
    <｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>
    <｜DSML｜parameter name="limit" string="false">20</｜DSML｜parameter>
    </｜DSML｜invoke>
    </｜DSML｜tool_calls>

Only `｜DSML｜` is a token of its own. A string goes in raw, and any other value as JSON. Versions differ in the block's
name, and in a space before each name.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ktlite.family.chat.chat_format import Schemas, Segment
from ktlite.family.chat.json_text import to_json
from ktlite.family.chat.lark import Lark, control, literal, one_of
from ktlite.family.chat.schema import Node
from ktlite.family.chat.tagged.parameters import Parameter, check_name, detached, limits_of, parameters_of
from ktlite.family.chat.tagged.tags import TagFormat

SPELLING = "｜DSML｜"

_BLOCK_NAMES = ("tool_calls", "calls", "toolcalls", "tool", "function_calls")


def tag_format(block: str, gap: str = "") -> TagFormat:
    return TagFormat(
        block=block,
        other_blocks=tuple(name for name in _BLOCK_NAMES if name != block),
        stray_closers=("think",),
        mark=SPELLING,
        gap=gap,
        lead="\n\n",
        has_string_attribute=True,
    )


def write_calls(tags: TagFormat, dsml: int, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> Iterator[Segment]:
    """Each call is a name and its arguments."""

    def tag(bracket: str, rest: str) -> tuple[Segment, ...]:
        return bracket, dsml, tags.gap + rest

    yield from tag(f"{tags.lead}<", f"{tags.block}>\n")
    for tool, arguments in calls:
        yield from tag("<", _invoke_tag(tool))
        for name, value in arguments.items():
            raw = isinstance(value, str)
            yield from tag("<", _parameter_tag(name, raw))
            yield value if raw else to_json(value)
            yield from tag("</", "parameter>\n")
        yield from tag("</" if arguments else "\n</", "invoke>\n")
    yield from tag("</", f"{tags.block}>")


class CallGrammar:
    def __init__(self, lark: Lark, tags: TagFormat, dsml: int) -> None:
        self._lark = lark
        self._tags = tags
        self._dsml = control(dsml)

    def block(self, schemas: Schemas, parallel: bool, after_text: bool) -> str:
        invokes = one_of(self._invoke(name, schema) for name, schema in schemas.items())
        call = self._lark.rule(literal("<"), invokes)
        calls = f"{call}+" if parallel else call
        before_mark = f"{self._tags.lead}<"
        lead = self._lark.any_text(before_mark) if after_text else literal(before_mark)
        closing = self._lark.rule(literal("</"), self._marked(f"{self._tags.block}>"))
        return self._lark.rule(lead, self._marked(f"{self._tags.block}>\n"), calls, closing)

    def _marked(self, rest: str) -> str:
        """A tag from its mark on."""
        return f"{self._dsml} {literal(self._tags.gap + rest)}"

    def _invoke(self, name: str, schema: Node | None) -> str:
        parameters = self._any_parameters() if schema is None else self._parameters(schema)
        # A call without arguments may leave a blank line.
        closing = one_of([literal("</"), literal("\n</")])
        return self._lark.rule(self._marked(_invoke_tag(name)), parameters, closing, self._marked("invoke>\n"))

    def _parameters(self, root: Node) -> str:
        parameters = parameters_of(root)
        if parameters is None:
            return self._any_parameters()
        return " ".join(
            self._parameter(self._value(each, root)) + ("" if each.required else "?") for each in parameters
        )

    def _any_parameters(self) -> str:
        raw = self._lark.rule(literal('string="true">'), self._lark.any_text("</"))
        other = self._lark.rule(literal('string="false">'), self._lark.json({}), literal("</"))
        name = rf'{self._dsml} /{self._tags.gap}parameter name="[^"<>\n]+" /'
        return self._parameter(f"{name} {one_of([raw, other])}") + "*"

    def _parameter(self, content: str) -> str:
        return self._lark.rule(literal("<"), content, self._marked("parameter>\n"))

    def _value(self, parameter: Parameter, root: Node) -> str:
        """From the tag's mark to the `</` that follows the value."""
        check_name(parameter.name, '"\n')
        limits = limits_of(parameter.schema)
        raw = self._marked(_parameter_tag(parameter.name, True))
        if limits == {"type": "string"}:
            return f"{raw} {self._lark.any_text('</')}"
        choices = limits.get("enum")
        if limits == {"type": "string", "enum": choices} and _are_strings(choices):
            return f"{raw} {one_of(literal(f'{text}</') for text in limits['enum'])}"
        # Strings with other limits are written as JSON too, which is where llguidance can enforce them.
        as_json = self._marked(_parameter_tag(parameter.name, False))
        return f"{as_json} {self._lark.json(detached(limits, root))} {literal('</')}"


def _are_strings(choices: Any) -> bool:
    return isinstance(choices, list) and bool(choices) and all(isinstance(choice, str) for choice in choices)


def _invoke_tag(name: str) -> str:
    return f'invoke name="{name}">\n'


def _parameter_tag(name: str, raw: bool) -> str:
    return f'parameter name="{name}" string="{to_json(raw)}">'
