import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.family.chat.reply import CALL_TOKEN, ReplySyntax
from ktlite.models.granite.call_follower import CallFollower
from ktlite.models.granite.call_reader import OPENERS, read_calls
from tests.ktlite.family.chat.checkpoints import small_granite
from tests.ktlite.family.chat.streams import read_streamed
from tests.ktlite.family.chat.work import assert_linear
from tests.ktlite.frontend.conversations import TOOLS, FrontEnd, chat

T = "<|tool_call|>"
SYNTAX = ReplySyntax(call_token=0, call_spelling=T, openers=OPENERS, read_calls=read_calls, follow_calls=CallFollower)
GOOD = '{"name": "read_file", "arguments": {"path": "}]é"}}'
CALL = ("read_file", {"path": "}]é"})

ACCEPTED = {
    "plain": (f"{T}[{GOOD}]", [CALL], {}),
    "parallel and spaced": (f'{T} [\n{GOOD},\n {{"arguments": {{}}, "name": "grep"}}\n]\n', [CALL, ("grep", {})], {}),
    "extra brace": (f"{T}[{GOOD}}}, {GOOD}}}]", [CALL, CALL], {"extra_brace": 2}),
    "unclosed list": (f"{T}[{GOOD}", [CALL], {"missing_bracket": 1}),
    "no list": (T + GOOD, [CALL], {"missing_bracket": 1}),
    "tag for a token": (f"<tool_call>[{GOOD}]", [CALL], {}),
    "closed tag": (f"<tool_call>[{GOOD}]</tool_call>", [CALL], {}),
    "no token": (f"[{GOOD}]", [CALL], {"missing_call_token": 1}),
    "arguments as text": (T + '[{"name": "grep", "arguments": "{}"}]', [("grep", {})], {"value_type": 1}),
    "number as string": (
        T + '[{"name": "read_file", "arguments": {"path": "1", "limit": "2"}}]',
        [("read_file", {"path": "1", "limit": 2})],
        {"value_type": 1},
    ),
    "no arguments": (T + '[{"name": "grep"}]', [("grep", {})], {"missing_arguments": 1}),
}
REFUSED = [
    T,
    T + "I would rather not.",
    T + '[{"name": "read_file", "arguments": {"path": ',
    T + '[{"name": "other", "arguments": {}}}]',
    T + '[{"name": "read_file", "arguments": {}}}]',
    T + '[{"name": "grep", "arguments": {"limit": NaN}}]',
    T + '[{"name": "grep", "arguments": {"pattern": "a"}}, "globs": []}]',
    T + "[" * 5000,
    '[{"name": "Ann", "age": 31}]',
    f"Write <tool_call>[{GOOD}] to read it.",
    f"Like this: [{GOOD}]",
    f"Write `{T}[{GOOD}]` to read it.",
    f"```\n{T}[{GOOD}]\n```",
    T + '[{"name": "read_file", "arguments": {"path": "a", "limit": 2',
    T + '[{"name": "grep", "arguments": {"globs": ["a"',
    "2 <tool",
]


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    return FrontEnd(small_granite(tmp_path_factory.mktemp("granite")))


@pytest.mark.parametrize(("text", "calls", "repairs"), ACCEPTED.values(), ids=ACCEPTED)
def test_calls_are_read_and_their_repairs_counted(front, text, calls, repairs):
    reply = front.reply(chat(tools=TOOLS), text)
    assert (reply.text, reply.calls, reply.repairs, reply.finish.reason) == ("", calls, repairs, "tool_calls")


@pytest.mark.parametrize("text", REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_repaired_is_returned_as_text(front, text):
    reply = front.reply(chat(tools=TOOLS), text)
    assert (reply.text, reply.calls, reply.finish.reason) == (text, [], "stop")


def test_a_cut_keeps_only_the_finished_calls(front):
    reply = front.reply(chat(tools=TOOLS), f"Sure.{T}[{GOOD}, {GOOD[:-1]}", cut_off=True)
    assert (reply.text, reply.calls, reply.finish.reason) == ("Sure." + GOOD[:-1], [CALL], "length")


FRAGMENTS = [T, "<tool_call>", GOOD, *'[]{},"< ', '"name": "grep"', '"arguments": ', "text", '"\\ud800"']


@settings(max_examples=250, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join), st.booleans())
def test_any_jumble_reads_the_same_from_other_tokens_and_loses_no_text(front, text, cut_off):
    usual, spelt = front.reply(chat(tools=TOOLS), text, cut_off), front.stream(chat(tools=TOOLS), text, cut_off)
    assert (usual.text, usual.calls, usual.repairs) == (spelt.text, spelt.calls, spelt.repairs)
    assert usual.calls or usual.text == text or "[]" in text.replace(" ", "")


def read(text, cut_off=False):
    shown, calls = read_streamed(SYNTAX, TOOLS, text.replace(T, CALL_TOKEN), cut_off)
    return shown, [(call.name, call.arguments) for call in calls]


def test_a_call_is_delivered_whichever_closers_slip():
    braces = ["}}", "}", "}}}", "]}", "}]", "})", "} }\n", ""]
    brackets = ["]", "", "]]", "}", ",]"]
    tags = ["", "</tool_call>", "\n</tool_calls>", "</tool_call></tool_call>", "<|/tool_call|>", T]
    for opener, brace, bracket, tag, count in itertools.product([T, "<tool_call>"], braces, brackets, tags, (1, 2)):
        text = f"Sure.{opener}[{', '.join([GOOD[:-2] + brace] * count)}{bracket}{tag}"
        assert read(text) == ("Sure.", [CALL] * count), text


def test_lists_may_follow_each_other_or_be_empty():
    assert read("Sure." + f"<tool_call>[{GOOD}]</tool_call>\n" * 2) == ("Sure.", [CALL, CALL])
    assert read(f"{T}[]Nothing to read.") == ("Nothing to read.", [])


def test_a_value_keeps_the_markup_that_it_quotes():
    arguments = {"pattern": f"<tool_call>[{GOOD}]</tool_call>"}
    assert read(T + json.dumps([{"name": "grep", "arguments": arguments}])) == ("", [("grep", arguments)])


def test_a_cut_at_any_character_runs_no_unfinished_call():
    text = f"<tool_call>[{GOOD}, {GOOD}]"
    for length in range(len(text)):
        assert read(text[:length], cut_off=True)[1] == [CALL] * text[:length].count(GOOD)


@pytest.mark.parametrize("unit", ["<tool_call>", "<tool_call>[{", f'{T}{{"a": "', f"<tool_call>[{GOOD}] or ", "]"])
def test_reading_is_linear(unit, monkeypatch):
    """An error from JSON's parser counts the lines of all that it was given."""
    given = []
    loads = json.loads
    monkeypatch.setattr(json, "loads", lambda text, **options: given.append(len(text)) or loads(text, **options))
    assert_linear(lambda count: read(f"{T}[{GOOD}" + unit * count))
    assert sum(given) < 1000 * len(unit)
