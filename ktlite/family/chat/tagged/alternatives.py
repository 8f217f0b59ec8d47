"""Takes a value's schema apart into alternatives of one type each, for grammars that write the types differently."""

from itertools import combinations
from typing import Any

from ktlite.family.chat.json_text import to_json
from ktlite.family.chat.schema import Node, properties, required_names, target_of, type_of
from ktlite.family.chat.tagged.parameters import as_node, limits_of

_MAX_STEPS = 1_024  # combinations multiply


def alternatives_of(schema: Node, root: Node) -> list[dict[str, Any]]:
    """None has a reference, a combination or a list of types at its top, and a `const` has become an `enum`."""
    found: list[dict[str, Any]] = []
    pending = [limits_of(schema)]
    must_be_disjoint = False
    for _ in range(_MAX_STEPS):
        if not pending:
            break
        node = pending.pop()
        if "$ref" in node:
            target = target_of(node.pop("$ref"), root)
            pending += _combined(node, [target])
        elif "allOf" in node:
            parts = _listed(node, "allOf")
            if len(parts) > 1:
                node["allOf"] = parts[1:]
            pending += _combined(node, parts[:1])
        elif "anyOf" in node:
            pending += _combined(node, _listed(node, "anyOf"))
        elif "oneOf" in node:
            must_be_disjoint = True
            pending += _combined(node, _listed(node, "oneOf"))
        else:
            found += _by_type(node)
    if pending:
        raise ValueError("a value has too many alternatives")
    if must_be_disjoint and not all(_are_disjoint(*pair) for pair in combinations(found, 2)):
        raise ValueError("the alternatives of a `oneOf` may overlap")
    return found


def _listed(node: dict[str, Any], keyword: str) -> list[Any]:
    """Takes the keyword out of the node."""
    parts = node.pop(keyword)
    if not isinstance(parts, list) or not parts:
        raise ValueError(f"`{keyword}` is not a list of schemas")
    return parts


def _combined(node: Node, parts: list[Any]) -> list[dict[str, Any]]:
    """The node's limits together with those of each part."""
    combined = []
    for part in parts:
        if part is not False:
            limits = limits_of(as_node(part, "an alternative or a `$ref`"))
            if clashing := [keyword for keyword in limits if node.get(keyword, limits[keyword]) != limits[keyword]]:
                raise ValueError(f"`{clashing[0]}` is given twice for one value")
            combined.append({**node, **limits})
    return combined


def _by_type(node: dict[str, Any]) -> list[dict[str, Any]]:
    choices = _choices(node)
    node = {keyword: value for keyword, value in node.items() if keyword not in ("const", "enum")}
    declared = node.get("type")
    types = declared if isinstance(declared, list) else [declared]
    if choices is None:
        return [node] if declared is None else [{**node, "type": name} for name in types]
    by_type: dict[str, list[Any]] = {}
    for choice in choices:
        name = type_of(choice)
        if declared is None or name in types or (name == "integer" and "number" in types):
            by_type.setdefault(name, []).append(choice)
    return [{**node, "type": name, "enum": values} for name, values in by_type.items()]


def _choices(node: Any) -> list[Any] | None:
    if not isinstance(node, dict):
        return None
    if "const" in node:
        return [node["const"]]
    return node["enum"] if isinstance(node.get("enum"), list) else None


def _are_disjoint(first: Node, second: Node) -> bool:
    """By their types, their values, or the values of a member that both require."""
    kinds = ["number" if node.get("type") == "integer" else node.get("type") for node in (first, second)]
    if None not in kinds and kinds[0] != kinds[1]:
        return True
    shared = set(required_names(first)) & set(required_names(second))
    members = [(properties(first).get(name), properties(second).get(name)) for name in shared]
    return any(_share_no_choice(*pair) for pair in [(first, second), *members])


def _share_no_choice(first: Any, second: Any) -> bool:
    ours = _choices(first)
    theirs = _choices(second)
    return ours is not None and theirs is not None and set(map(to_json, ours)).isdisjoint(map(to_json, theirs))
