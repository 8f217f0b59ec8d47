"""What a tool's JSON schema says about a value, through its references.

A schema is whatever the client sent: any part may have the wrong type, and references may be long chains or cycles.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Node = Mapping[str, Any]

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class Schema:
    """One place in a schema. It remembers its answers, so that many values cost no more walks than one."""

    def __init__(self, root: Node | None, nodes: Sequence[Any] | None = None) -> None:
        """`nodes` are the alternatives that describe this place. By default it is the root."""
        self._root = root or {}
        self._nodes = [self._root] if nodes is None else nodes
        self._members: dict[str, Schema] = {}
        self._tuple_items: dict[int, Schema] = {}

    @cached_property
    def types(self) -> frozenset[str]:
        """The JSON types that are allowed. Empty if the schema does not say."""
        types: set[str] = set()
        for node in self._walk(alternatives=True, stop_at_types=True):
            types |= _own_types(node)
            if not _own_types(node) and self._has_untyped_branch(node):
                return frozenset()
        return frozenset(types)

    @cached_property
    def names(self) -> frozenset[str]:
        """Of the declared properties."""
        return frozenset(name for node in self._described_by for name in properties(node))

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(name for node in self._walk(alternatives=False) for name in required_names(node))

    @cached_property
    def defaults(self) -> list[Any]:
        """The default, if there is one: the nearest, since a reference may override its target's."""
        return [node["default"] for node in self._walk(alternatives=False) if "default" in node][:1]

    def omitted_nulls(self, given: Set[str]) -> list[str]:
        """The members that an object with the `given` ones needs, if null will do for all of them."""
        for node in self._described_by:
            missing = [name for name in required_names(node) if name not in given]
            describes_it = properties(node) and given <= properties(node).keys()
            if describes_it and all("null" in self.member(name).types for name in missing):
                return missing
        return []

    def member(self, name: str) -> "Schema":
        if name not in self.names:
            return self._other_members
        if name not in self._members:
            nodes = [properties(node)[name] for node in self._described_by if name in properties(node)]
            self._members[name] = Schema(self._root, nodes)
        return self._members[name]

    def item(self, index: int) -> "Schema":
        if index >= self._tuple_length:
            return self._other_items
        if index not in self._tuple_items:
            self._tuple_items[index] = Schema(self._root, [_item_of(node, index) for node in self._described_by])
        return self._tuple_items[index]

    @cached_property
    def _tuple_length(self) -> int:
        return max((len(_tuple_of(node)) for node in self._described_by), default=0)

    @cached_property
    def _other_items(self) -> "Schema":
        return Schema(self._root, [_item_of(node, self._tuple_length) for node in self._described_by])

    @cached_property
    def _other_members(self) -> "Schema":
        return Schema(self._root, [each for node in self._described_by for each in _undeclared_members(node)])

    @cached_property
    def _described_by(self) -> list[Node]:
        return list(self._walk(alternatives=True))

    def _walk(self, alternatives: bool, stop_at_types: bool = False) -> Iterator[Node]:
        """Each node once, nearest first. Without `alternatives`, only those that hold for every value."""
        keywords = ("allOf", "anyOf", "oneOf") if alternatives else ("allOf",)
        pending = list(self._nodes)
        seen: set[int] = set()
        for node in pending:  # which grows
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            yield node
            if stop_at_types and _own_types(node):
                continue
            pending.append(target_of(node.get("$ref"), self._root))
            for keyword in keywords:
                if isinstance(node.get(keyword), list):
                    pending += node[keyword]

    def _has_untyped_branch(self, node: Node) -> bool:
        branches = node.get("anyOf") or node.get("oneOf")
        return isinstance(branches, list) and not all(map(self._may_limit_types, branches))

    def _may_limit_types(self, node: Any) -> bool:
        if not isinstance(node, dict):
            return node is False
        if "$ref" in node:
            return target_of(node["$ref"], self._root) is not None
        return bool(_own_types(node) or node.keys() & {"allOf", "anyOf", "oneOf"})


def target_of(reference: Any, root: Node) -> Any:
    """None unless the reference is a JSON pointer into this schema."""
    if not isinstance(reference, str):
        return None
    document, *steps = unquote(reference).split("/")
    node: Any = root if document == "#" else None
    for step in steps:
        if isinstance(node, list) and step.isdecimal() and len(step) < 10 and int(step) < len(node):
            node = node[int(step)]
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def properties(node: Node | None) -> dict[str, Any]:
    found = (node or {}).get("properties")
    return found if isinstance(found, dict) else {}


def required_names(node: Node | None) -> list[str]:
    found = (node or {}).get("required")
    return [name for name in found if isinstance(name, str)] if isinstance(found, list) else []


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _JSON_TYPES.get(type(value), "null")


def _tuple_of(node: Node) -> list[Any]:
    """The schemas of a list's first items. Older drafts list them under `items`."""
    found = node.get("prefixItems", node.get("items"))
    return found if isinstance(found, list) else []


def _item_of(node: Node, index: int) -> Any:
    if index < len(leading := _tuple_of(node)):
        return leading[index]
    return node.get("additionalItems") if isinstance(node.get("items"), list) else node.get("items")


def _undeclared_members(node: Node) -> list[Any]:
    """Patterns count as alternatives, and are not matched: a client's regex could take for ever."""
    others = node.get("additionalProperties")
    by_pattern = node.get("patternProperties")
    return list(by_pattern.values()) if isinstance(by_pattern, dict) and not isinstance(others, dict) else [others]


def _own_types(node: Node) -> set[str]:
    if declared := node.get("type"):
        types = {str(name) for name in (declared if isinstance(declared, list) else [declared])}
        return types | {"null"} if node.get("nullable") is True else types
    if "const" in node:
        return {type_of(node["const"])}
    if isinstance(choices := node.get("enum"), list):
        return {type_of(choice) for choice in choices}
    if "properties" in node:
        return {"object"}
    return {"array"} if "items" in node or "prefixItems" in node else set()
