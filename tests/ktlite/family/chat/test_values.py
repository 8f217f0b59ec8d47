import pytest

from ktlite.family.chat.schema import Schema
from ktlite.family.chat.values import read_value

INTEGER = {"type": "integer"}
DEFINITIONS = {
    "Count": INTEGER,
    "a/b c": {"anyOf": [{"type": "null"}, {"type": "array"}]},
    "Loop": {"$ref": "#/$defs/Loop"},
    "Tree": {"anyOf": [{"$ref": "#/$defs/Tree"}, INTEGER]},
    **{f"Link{n}": {"allOf": [{"$ref": f"#/$defs/Link{n + 1}"}]} for n in range(5000)},
    "Link5000": {"type": "boolean"},
}


def to(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize(
    ("node", "types"),
    [
        (to("Count"), {"integer"}),
        (to("a~1b%20c"), {"null", "array"}),
        (to("a~1b%20c/anyOf/1"), {"array"}),
        (to("Link0"), {"boolean"}),
        (to("Loop"), set()),
        (to("Tree"), {"integer"}),
        (to("Missing"), set()),
        ({"$ref": "#"}, {"object"}),
        ({"$ref": "other.json#/$defs/Count"}, set()),
        ({"oneOf": [to("Count"), {"const": "all"}]}, {"integer", "string"}),
        ({"allOf": [{"description": "How many"}, to("Count")]}, {"integer"}),
        ({"anyOf": [to("Count"), {"description": "Anything"}]}, set()),
        ({"anyOf": [to("Count"), to("Missing")]}, set()),
        ({"type": "number", "nullable": True}, {"number", "null"}),
        ({"enum": [1, None]}, {"integer", "null"}),
        ({"$ref": 3, "anyOf": "x", "enum": 1}, set()),
    ],
)
def test_types_are_found_through_references(node, types):
    assert Schema({"properties": {"x": node}, "$defs": DEFINITIONS}).member("x").types == types


def test_the_root_may_be_a_reference_and_other_members_have_a_type():
    arguments = {"properties": {"x": {"items": INTEGER}}, "required": ["x"], "additionalProperties": {"type": "null"}}
    schema = Schema({"$ref": "#/definitions/A", "definitions": {"A": arguments}})
    assert (schema.names, schema.required) == ({"x"}, {"x"})
    assert (schema.member("x").item(0).types, schema.member("y").types) == ({"integer"}, {"null"})


@pytest.mark.parametrize(
    ("text", "types", "value"),
    [
        ("null", {"string"}, "null"),
        ("007", {"string", "integer"}, "007"),
        ("7", {"string", "integer"}, 7),
        ("7.5", {"string", "integer"}, "7.5"),
        ("None", {"string", "null"}, None),
        ("none", {"string", "null"}, "none"),
        ("007", {"integer"}, 7),
        (".5", {"number"}, 0.5),
        ("['a', {'b': None, 'c': True}]", {"array"}, ["a", {"b": None, "c": True}]),
        ("{1, 2}", {"object"}, "{1, 2}"),
        ("[len('a')]", {"array"}, "[len('a')]"),
        ("TRUE", {"boolean"}, True),
        ("0", {"boolean"}, False),
        ("1e999", {"number"}, "1e999"),
        ('"quoted"', {"string"}, '"quoted"'),
        ('{"a": [1]}', {"object"}, {"a": [1]}),
        ("[1]", {"integer"}, [1]),
        ("[1]", set(), [1]),
        ("[1", set(), "[1"),
    ],
)
def test_the_schema_alone_types_a_value_where_the_format_says_nothing(text, types, value):
    assert repr(read_value(text, types, is_string=None)) == repr((value, False))


def test_the_models_word_holds_unless_the_schema_contradicts_it():
    assert read_value("7", {"string", "integer"}, is_string=True) == ("7", False)
    assert read_value("7", set(), is_string=True) == ("7", False)
    assert read_value("7", {"integer"}, is_string=True) == (7, True)
    assert read_value("1.10", {"string"}, is_string=False) == ("1.10", True)
