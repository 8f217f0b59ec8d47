"""MiniMax-M3's calls, with § for its mark."""

import itertools
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.family.chat.reply import CALL_TOKEN
from ktlite.family.chat.tagged.reader import reply_syntax
from ktlite.models.minimax_m3.chat import STYLE
from ktlite.server.backend import Tool
from tests.ktlite.family.chat.formats import MARK, m3_calls
from tests.ktlite.family.chat.streams import read_streamed
from tests.ktlite.family.chat.work import assert_linear
from tests.ktlite.frontend.conversations import schema

SYNTAX = reply_syntax(STYLE.calls, {MARK: 0, "<mm:think>": 1, "</mm:think>": 2}, STYLE.reasoning)
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
EDIT = schema(["line"], line=INTEGER, new=STRING)
EDITS = {"type": "array", "items": {"$ref": "#/$defs/edit"}}
SAVE = Tool(name="save", parameters=schema(["path"], path=STRING, edits=EDITS, text=STRING) | {"$defs": {"edit": EDIT}})
FIRST = {"path": "007", "edits": [{"line": 3, "new": " a\n"}, {"line": 4}], "text": "<b>Hello</b>"}
SECOND = {"path": "b.txt"}


def block(*calls):
    return m3_calls([("save", each) for each in calls], "§")


def parse(text, cut_off=False, seed=None, tool=SAVE):
    """With a seed, the text comes in random pieces."""
    text = text.replace("§", CALL_TOKEN)
    cuts = [] if seed is None else sorted(random.Random(seed).choices(range(len(text) + 1), k=20))
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
    shown, calls = read_streamed(SYNTAX, [tool], pieces, cut_off)
    return shown.replace(MARK, "§"), calls


def read(*arguments, **options):
    text, calls = parse(*arguments, **options)
    return text, [call.arguments for call in calls]


def slips(name):
    exact = f"§</{name}>"
    return ["", exact * 2, f"§</{name[:-1]}>", f"§</{name}", "§</>", f"</{name}>", f"§<{name}>", f"§/{name}>"]


def with_slips(text, choices):
    """`choices` maps the number of a closer to that of its slip."""
    numbers = itertools.count()

    def slip(closer):
        number = next(numbers)
        return slips(closer[1])[choices[number]] if number in choices else closer[0]

    return re.sub(r"§</(\w+)>", slip, text)


@pytest.mark.parametrize(
    ("member", "content", "value"),
    [
        (STRING, " null\n", " null\n"),
        (STRING, "", ""),
        (STRING, "<b>a</x></b>", "<b>a</x></b>"),
        (INTEGER, "\n7\n", 7),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "array"}, "", []),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"type": "object"}, "", {}),
        ({"type": "array", "items": STRING}, "\n  §<item>1§</item>\n  §<item/>\n", ["1", ""]),
        ({"type": "array", "items": STRING}, "§<glob>1§</glob>§<glob>2§</glob>", ["1", "2"]),
        ({"items": {"type": ["integer", "null"]}}, "§<item>§</item>§<item>1§</item>", [None, 1]),
        ({"items": {"items": STRING}}, "§<item>§<item>1§</item>§</item>§<item>§</item>", [["1"], []]),
        ({"prefixItems": [STRING, INTEGER], "items": STRING}, "§<item>1§</item>" * 3, ["1", 1, "1"]),
        ({"items": [INTEGER, STRING], "additionalItems": STRING}, "§<item>1§</item>" * 3, [1, "1", "1"]),
        ({"type": "object", "patternProperties": {"^(.*)$": STRING}}, "§<PORT>80§</PORT>", {"PORT": "80"}),
        (schema([], item=STRING), "§<item>1§</item>", {"item": "1"}),
        ({"type": "object", "additionalProperties": STRING}, "§<a b/c>1§</a b/c>", {"a b/c": "1"}),
        ({"anyOf": [{"$ref": "#/$defs/edit"}, {"type": "null"}]}, "§<new>1§</new>", {"new": "1"}),
        (schema(["a", "b"], a={"type": ["string", "null"]}, b=INTEGER), "§<b>1§</b>", {"b": 1, "a": None}),
        (schema([], invoke=INTEGER, tool_call=INTEGER), "§<invoke>1§</invoke>§<tool_call>2§</tool_call>", None),
        ({}, "§<item>1§</item>§<item>§<k>a§</k>§</item>", [1, {"k": "a"}]),
    ],
)
def test_the_schema_types_each_element(member, content, value):
    tool = Tool(name="f", parameters=schema([], x=member) | {"$defs": {"edit": EDIT}})
    text, (call,) = parse(f'§<tool_call>\n§<invoke name="f">§<x>{content}§</x>§</invoke>\n§</tool_call>', tool=tool)
    expected = {"invoke": 1, "tool_call": 2} if "invoke" in content else value
    assert (text, repr(call.arguments), call.repairs) == ("", repr({"x": expected}), set())


def schema_of(value):
    if isinstance(value, dict):
        return schema([], **{name: schema_of(member) for name, member in value.items()})
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0]) if value else {}}
    return {"type": {str: "string", bool: "boolean", int: "integer", float: "number"}[type(value)]}


NAMES = st.sampled_from(["a", "b c", "d=e", "item", "invoke", "tool_call", "tool_calls", "parameter", "é"])
TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "<", ">", "</a>", "<item>", "</invoke>", "1", "null"])).map("".join)
VALUES = st.recursive(
    TEXTS | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: (
        st.builds(lambda each, count: [each] * count, inner, st.integers(0, 2)) | st.dictionaries(NAMES, inner)
    ),
    max_leaves=6,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.dictionaries(NAMES, VALUES, max_size=3), st.integers(0, 1000))
def test_written_calls_read_back(arguments, seed):
    tool = Tool(name="save", parameters=schema_of(arguments))
    text, calls = parse("So." + block(arguments, arguments), seed=seed, tool=tool)
    assert (text, [(call.arguments, call.repairs) for call in calls]) == ("So.", [(arguments, set())] * 2)


def test_a_call_is_delivered_whichever_closers_slip():
    text = "Sure." + block(FIRST, SECOND)
    places = range(text.count("§</"))
    kinds = range(len(slips("name")))
    rng = random.Random(0)
    shapes = [{place: kind} for place in places for kind in kinds]
    shapes += [{place: rng.choice(kinds) for place in rng.sample(places, 2)} for _ in range(400)]
    shapes += [dict.fromkeys([*places[:-3], *places[-2:]], kind) for kind in kinds]
    for seed, shape in enumerate(shapes):
        assert read(with_slips(text, shape), seed=seed) == ("Sure.", [FIRST, SECOND]), with_slips(text, shape)


def test_spare_closers_of_any_level_are_dropped():
    text = block(FIRST, SECOND)
    for closer, spare in itertools.product(re.finditer(r"§</(path|text|invoke|tool_call)>", text), ("path", "invoke")):
        for name in (spare, "tool_call"):
            slipped = f"{text[: closer.end()]}§</{name}>{text[closer.end() :]}"
            assert read(slipped) == ("", [FIRST, SECOND]), slipped


@pytest.mark.parametrize(
    "markup",
    [
        '§<invoke name="save">§<path>b.txt§</path>§</invoke>',
        '<tool_call>\n§<invoke name="save">§<path>b.txt§</path>§</invoke>\n</tool_call>',
        '§<tool_call>\n<invoke name="save">\n<path>b.txt</path>\n</invoke>\n</tool_call>',
        '§<tool_call>\n§<invoke name="save">\n§<path>b.txt</path>\n§</invoke>\n§</tool_call>§',
        "§<tool_call>\n§invoke name=save>§path>b.txt§</path>§</invoke>\n§</tool_call></mm:think>",
        '§<tool_call>\n§<invoke name="save">§<parameter name="path">b.txt§</parameter>§</invoke>\n§</tool_call>',
        '§<tool_call>\n§<invoke name="save">§<arguments>§<path>b.txt§</path>§</arguments>§</invoke>\n§</tool_call>',
        '§<tool_call>{"name": "save", "arguments": {"path": "b.txt"}}§</tool_call>',
    ],
)
def test_other_plain_shapes_are_repaired_and_counted(markup):
    text, (call,) = parse("So." + markup if markup.startswith("§<tool") else "So.\n" + markup)
    assert (text.strip(), call.arguments) == ("So.", SECOND)
    assert call.repairs


@pytest.mark.parametrize(
    "content",
    [
        "§<path>a§</path>§<path>b§</path>§</invoke>\n§</tool_call>",
        "§<path>a§</path>hmm§<text>b§</text>§</invoke>\n§</tool_call>",
        "§<text>no path§</invoke>\n§</tool_call>",
        "§<path>a§</path>§<text>Hello, wor",
        "§<path>a§</path>" + "§<x>" * 2000 + "§</x>" * 2000 + "§</invoke>",
    ],
    ids=range(5),
)
def test_what_is_not_plain_is_returned_as_text(content):
    text = f'§<tool_call>\n§<invoke name="save">{content}'
    assert read(text) == (text, [])


def test_a_value_keeps_the_markup_that_it_quotes():
    for markup in (block(FIRST), "§", "§</invoke>", "§<other>", "§</text>", '§<invoke name="save">'):
        value = f"Write {markup} there"
        for arguments in ({"path": "a", "text": value}, {"text": value, "path": "a"}):
            expected = arguments | {"text": value.replace("§", MARK)}
            assert read(block(arguments, SECOND)) == ("", [expected, SECOND]), value


def test_prose_that_quotes_markup_stays_text():
    for form in ("Write `{}` to save.\n", "So:\n```xml\n{}\n```\n", "It starts with {:.12}, as ever.\n"):
        text = form.format(block(FIRST))
        assert read(text) == (text, [])
        assert read(text + block(SECOND)) == (text, [SECOND])
    assert read(f"So.{block(SECOND)}\nDone.") == ("So.\nDone.", [SECOND])
    spelt = block(FIRST).replace("§", MARK)
    assert parse(spelt)[1] == []


def test_a_cut_call_is_never_run():
    value = f"Like §</text> or:\n{block(SECOND)}\nand so on"
    text = block(FIRST, {"path": "a", "text": value})
    wanted = [FIRST, {"path": "a", "text": value.replace("§", MARK)}]
    ends = [text.index("§</invoke>") + len("§</invoke>"), text.rindex("§</invoke>") + len("§</invoke>")]
    for length in range(len(text) + 1):
        assert read(text[:length], cut_off=True)[1] == wanted[: sum(length >= end for end in ends)], text[:length]


FRAGMENTS = ["§<tool_call>", "§</tool_call>", '§<invoke name="save">', "§</invoke>", "§<path>a§</path>", "\n", "```"]
FRAGMENTS += ["§<edits>", "§</edits>", "§<item>", "§</item>", "§<text>", "§</text>", "</text>", "§", "<", ">", " word<"]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join), st.booleans(), st.integers(0, 1000))
def test_any_jumble_reads_the_same_in_any_pieces_and_keeps_its_prose(text, cut_off, seed):
    shown, calls = read(text, cut_off)
    assert read(text, cut_off, seed) == (shown, calls)
    assert (shown + str(calls)).count("word") == text.count("word")
    assert len(calls) <= text.count("§<invoke")


def test_reading_is_linear():
    starts = ["§<tool_call>", '§<invoke name="save">§<edits>', '§<invoke name="save">§<text>']
    for unit, start in itertools.product([*FRAGMENTS[:5], "§<item>", "§<item>1", "§</text> or", "<a>1</a>"], starts):
        assert_linear(lambda count, unit=unit, start=start: read(start + unit * (2 * count)))
