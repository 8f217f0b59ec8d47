"""The grammar of calls whose values are nested elements, with a mark before each tag."""

from collections.abc import Mapping

from ktlite.family.chat.chat_format import Schemas
from ktlite.family.chat.lark import Lark, control, literal, one_of, spelling
from ktlite.family.chat.schema import Node, Schema
from ktlite.family.chat.tagged.alternatives import alternatives_of
from ktlite.family.chat.tagged.nested_tags import ITEM
from ktlite.family.chat.tagged.parameters import Parameter, as_node, check_name, limits_of, members_of, parameters_of
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.family.chat.tagged.value_grammar import ValueGrammar

# What elements can be held to. A list or an object with other limits is written as JSON, which is read as well.
_KEYWORDS = {"type", "nullable", "items", "minItems", "maxItems", "properties", "required", "additionalProperties"}
_ANY_NAME = r'/[^"<>\n\/=]{1,200}/'


class NestedCallGrammar:
    def __init__(self, lark: Lark, tags: TagFormat, controls: Mapping[str, int]) -> None:
        self._lark = lark
        self._tags = tags
        self._controls = controls
        self._mark = control(controls[tags.mark])
        self._values = ValueGrammar(lark, "")
        # Schemas may refer to themselves, and chains of them are long, so a content is named first and written later.
        self._contents: dict[int, str] = {}  # by the identity of its schema
        self._unwritten: list[tuple[str, Node, Node]] = []
        self._any_content = lark.declare()
        lark.define(self._any_content, one_of([self._values.any_text(), f"{self._any_member(self._any_content)}+"]))

    def block(self, schemas: Schemas, parallel: bool, after_text: bool) -> str:
        invoke = self._lark.rule(self._mark, one_of(self._invoke(name, schema) for name, schema in schemas.items()))
        for name, schema, root in self._unwritten:  # which grows
            self._lark.define(name, self._write_content(schema, root))
        return self._lark.rule(
            self._lark.any_text() if after_text else "",
            self._mark,
            spelling(f"<{self._tags.block}>", self._controls),
            literal("\n"),
            f"{invoke}+" if parallel else invoke,
            self._mark,
            spelling(f"</{self._tags.block}>", self._controls),
        )

    def _invoke(self, name: str, root: Node | None) -> str:
        parameters = None if root is None else parameters_of(root)
        if root is None or parameters is None:
            body = f"{self._any_member(self._any_content)}*"
        else:
            body = self._members(parameters, root)
        opener = literal(self._tags.opener("invoke", name))
        return self._lark.rule(opener, body, self._mark, literal(f"</{self._tags.invoke}>\n"))

    def _members(self, members: list[Parameter], root: Node) -> str:
        elements = []
        for name, schema, required in members:
            check_name(name, '"<>\n/=')
            may_be_left_out = not required or "null" in Schema(root, [schema]).types  # which is how null is written
            elements.append(self._element(name, self._content(schema, root)) + ("?" if may_be_left_out else ""))
        return " ".join(elements)

    def _element(self, name: str, content: str) -> str:
        return self._lark.rule(self._mark, literal(f"<{name}>"), content, self._mark, literal(f"</{name}>"))

    def _any_member(self, content: str) -> str:
        """No grammar can make the two names agree, so the reader does not ask that of a reply that followed one."""
        opener = self._lark.terminal(f'"<" {_ANY_NAME} ">"')
        closer = self._lark.terminal(f'"</" {_ANY_NAME} ">"')
        return self._lark.rule(self._mark, opener, content, self._mark, closer)

    def _content(self, schema: Node, root: Node) -> str:
        if not limits_of(schema):
            return self._any_content
        if id(schema) not in self._contents:
            self._contents[id(schema)] = self._lark.declare()
            self._unwritten.append((self._contents[id(schema)], schema, root))
        return self._contents[id(schema)]

    def _write_content(self, schema: Node, root: Node) -> str:
        types = Schema(root, [schema]).types
        if types.isdisjoint({"string", "array", "object"}):
            return self._values.json(limits_of(schema), root)
        alternatives = alternatives_of(schema, root)
        nested = [node for node in alternatives if _takes_elements(node)]
        written = [node for node in alternatives if not _takes_elements(node)]
        rules = [self._list(node, root) if node["type"] == "array" else self._object(node, root) for node in nested]
        if any(node.get("type") == "string" for node in written):
            rules.append(self._values.with_strings(written, root, [node["type"] for node in nested]))
        else:
            rules += [self._values.json(node, root) for node in written]
        if not rules:
            raise ValueError("no value fits the schema")
        return one_of(rule or '""' for rule in rules)

    def _list(self, schema: Node, root: Node) -> str:
        if schema.get("maxItems") == 0:
            return ""
        item = self._element(ITEM, self._content(as_node(schema.get("items", True), "`items`"), root))
        return f"{item}{{{schema.get('minItems', 0)},{schema.get('maxItems', '')}}}"

    def _object(self, schema: Node, root: Node) -> str:
        others = schema.get("additionalProperties", True)
        if members := members_of(schema):
            return self._members(members, root)
        if others is False:
            return ""
        return f"{self._any_member(self._content(as_node(others, '`additionalProperties`'), root))}*"


def _takes_elements(schema: Node) -> bool:
    has_plain_counts = all(isinstance(schema.get(keyword, 0), int) for keyword in ("minItems", "maxItems"))
    return schema.get("type") in ("array", "object") and schema.keys() <= _KEYWORDS and has_plain_counts
