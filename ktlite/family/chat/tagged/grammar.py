"""The grammar of calls whose tags have no mark, and whose values say nothing of their types."""

from collections.abc import Mapping
from contextlib import suppress

from ktlite.family.chat.chat_format import Schemas
from ktlite.family.chat.lark import Lark, control, literal, one_of, spelling
from ktlite.family.chat.schema import Node, Schema
from ktlite.family.chat.tagged.alternatives import alternatives_of
from ktlite.family.chat.tagged.parameters import Parameter, check_name, limits_of, parameters_of
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.family.chat.tagged.value_grammar import ValueGrammar


class CallGrammar:
    """A value's ending reaches into the next tag, so inside an invoke each tag is written without its bracket."""

    def __init__(self, lark: Lark, tags: TagFormat, controls: Mapping[str, int]) -> None:
        self._lark = lark
        self._tags = tags
        self._controls = controls
        self._values = ValueGrammar(lark, tags.value_ending)

    def block(self, schemas: Schemas, parallel: bool, after_text: bool) -> str:
        invoke = self._lark.rule(one_of(self._invoke(name, schema) for name, schema in schemas.items()))
        opener = f"<{self._tags.block}>"
        opening = spelling(opener, self._controls)
        closing = spelling(self._tags.closer("block"), self._controls)
        newline = literal("\n")
        if after_text:
            # The reader knows the tag by its text, so that too must lead into the grammar.
            starts = [self._lark.text_until(opener)]
            if opener in self._controls:
                starts.append(f"{self._lark.any_text()} {control(self._controls[opener])}")
            start = one_of(starts)
        else:
            start = f"{literal(self._tags.lead)}? {opening}"
        between = f"{closing} {newline} {opening} {newline}" if self._tags.block_for_each_call else ""
        more = f"({between} {invoke})*" if parallel else ""
        return self._lark.rule(start, newline, invoke, more, closing)

    def _invoke(self, name: str, root: Node | None) -> str:
        parameters = None if root is None else parameters_of(root)
        if root is None or parameters is None:
            body = f"{self._any_parameter()}*"
        else:
            body = " ".join(self._parameter(each, root) + ("" if each.required else "?") for each in parameters)
        opener = self._tags.opener("invoke", name)
        return self._lark.rule(literal(f"{opener}\n<"), body, literal(f"/{self._tags.invoke}>\n"))

    def _any_parameter(self) -> str:
        before, _, after = self._parameter_opener("{}").partition("{}")
        opener = self._lark.terminal(rf'{literal(before)} /[^"<>\n]+/ {literal(after)}')
        return self._lark.rule(opener, self._values.any_text())

    def _parameter(self, parameter: Parameter, root: Node) -> str:
        check_name(parameter.name, '"<>\n')
        return self._lark.rule(literal(self._parameter_opener(parameter.name)), self._value(parameter.schema, root))

    def _parameter_opener(self, name: str) -> str:
        return self._tags.opener("parameter", name).removeprefix("<") + self._tags.padding

    def _value(self, schema: Node, root: Node) -> str:
        limits = limits_of(schema)
        if not limits:
            return self._values.any_text()
        types = Schema(root, [schema]).types
        if "string" in types:
            return self._values.with_strings(alternatives_of(schema, root), root)
        spellings = [self._values.json(limits, root)]
        if types & {"boolean", "null"}:
            with suppress(ValueError):  # JSON can hold a value to schemas that cannot be taken apart
                spellings += self._values.pythons_words(alternatives_of(schema, root))
        return one_of(spellings)
