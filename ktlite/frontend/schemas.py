"""JSON schemas that are to be enforced: their bounds, and their keywords one by one."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ktlite.family.chat.schema import properties, required_names, target_of

Schema = dict[str, Any]

MAX_SUBSCHEMAS = 20_000  # in all that one request wants enforced
MAX_OPTIONAL_PROPERTIES = 512  # that may come next at one place, since each costs time at every token there
MAX_NESTING = 64
MAX_REFERENCE_CHAIN = 128  # llguidance follows one by recursion

_COMBINERS = ("allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BY_PLACE = (*_COMBINERS, "prefixItems", "items", "additionalItems", "additionalProperties")
# Those that llguidance takes with any valid value.
_SURE_KEYWORDS = {*_BY_NAME, *_BY_PLACE, "type", "required", "enum", "const", "$ref", "$id", "$anchor", "$schema"}
_SURE_KEYWORDS |= {"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"}
_SURE_KEYWORDS |= {"title", "description", "default", "examples"}
# Schema generators write these, though they restrict nothing and llguidance would refuse them.
_IDLE_VALUES = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "minProperties": (0,),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
}


def subschemas(root: Schema) -> Iterator[tuple[tuple[str, ...], Schema]]:
    """The schema and all inside it, with their paths. The caller may change each before its insides are visited."""
    pending: list[tuple[tuple[str, ...], Schema]] = [((), root)]
    while pending:
        path, schema = pending.pop()
        yield path, schema
        pending += reversed([((*path, *steps), inner) for steps, inner in _children(schema)])


def bound_exceeded(root: Schema) -> str:
    """Why a schema is not even tried, or nothing if it is within the bounds."""
    if any(len(path) > MAX_NESTING for path, _ in subschemas(root)):
        return f"it is nested more than {MAX_NESTING} levels deep"
    if _longest_chain(root) > MAX_REFERENCE_CHAIN:
        return f"it has a chain of more than {MAX_REFERENCE_CHAIN} `$ref`s"
    try:
        if _most_optional(root) > MAX_OPTIONAL_PROPERTIES:
            return f"one of its objects, with its alternatives, has over {MAX_OPTIONAL_PROPERTIES} optional properties"
    except CycleError:
        return "a `$ref` leads back to itself with no object or array between, so its grammar cannot be followed"
    return ""


def without_idle_keywords(root: Schema) -> Schema:
    """A copy."""
    root = deepcopy(root)
    for _, schema in subschemas(root):
        for keyword in schema.keys() & _IDLE_VALUES:
            if schema[keyword] in _IDLE_VALUES[keyword]:
                del schema[keyword]
    return root


def doubtful_keywords(schema: Schema) -> list[str]:
    """Those of its own keywords that llguidance may refuse."""
    return [keyword for keyword in schema if keyword not in _SURE_KEYWORDS]


def _children(schema: Schema) -> Iterator[tuple[tuple[str, ...], Schema]]:
    for keyword, value in schema.items():
        members: list[tuple[tuple[str, ...], Any]] = []
        if keyword in _BY_NAME and isinstance(value, dict):
            members = [((keyword, name), inner) for name, inner in value.items()]
        elif keyword in _BY_PLACE and isinstance(value, list):
            members = [((keyword, str(index)), inner) for index, inner in enumerate(value)]
        elif keyword in _BY_PLACE:
            members = [((keyword,), value)]
        yield from (member for member in members if isinstance(member[1], dict))


def _named(root: Schema) -> dict[str, Schema]:
    """The subschemas that a `$ref` can name, by their `$id` or `$anchor`."""
    named = {"": root}
    for _, schema in subschemas(root):
        for keyword, prefix in (("$id", ""), ("$anchor", "#")):
            if isinstance(schema.get(keyword), str):
                named.setdefault(prefix + schema[keyword], schema)
    return named


def _target(schema: Schema, named: Mapping[str, Schema]) -> Schema | None:
    """Where its `$ref` points, if it has one that leads into the same document."""
    reference = schema.get("$ref")
    if not isinstance(reference, str):
        return None
    document, _, pointer = reference.partition("#")
    if pointer and not pointer.startswith("/"):
        return named.get(f"#{pointer}")
    found = target_of(f"#{pointer}", named[document]) if document in named else None
    return found if isinstance(found, dict) else None


def _reachable(root: Schema) -> Iterator[tuple[Schema, Schema | None, int]]:
    """Each subschema that the root uses, once, with its `$ref`'s target and the references followed to get to it."""
    named = _named(root)
    seen = set()
    pending = [(root, 0)]
    while pending:
        schema, references = pending.pop()
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        target = _target(schema, named)
        yield schema, target, references
        used = [inner for steps, inner in _children(schema) if steps[0] not in ("$defs", "definitions")]
        pending += [(inner, references) for inner in reversed(used)]
        if target is not None:
            pending.append((target, references + 1))


def _longest_chain(root: Schema) -> int:
    return max(references for _, _, references in _reachable(root))


def _most_optional(root: Schema) -> int:
    """The schemas that describe the same value count together. Raises `CycleError` if one is among its own."""
    same_value = {}
    optional = {}
    for schema, target, _ in _reachable(root):
        others = [inner for steps, inner in _children(schema) if steps[0] in _COMBINERS]
        same_value[id(schema)] = [id(other) for other in (*others, target) if other is not None]
        optional[id(schema)] = len(properties(schema).keys() - set(required_names(schema)))
    for key in TopologicalSorter(same_value).static_order():
        optional[key] += sum(optional[other] for other in same_value[key])
    return max(optional.values())
