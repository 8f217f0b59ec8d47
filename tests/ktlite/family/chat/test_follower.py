"""What is sent while calls are sampled. The readers' own tests also stream every shape that they generate."""

import json
import random
from dataclasses import dataclass
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.family.chat.json_text import to_json
from ktlite.family.chat.reasoning import ReasoningMarks
from ktlite.family.chat.reply import CALL_TOKEN, ReplySyntax
from ktlite.family.chat.tagged.reader import reply_syntax
from ktlite.family.chat.values import read_value, stays_text
from ktlite.models.deepseek.dsml import write_calls
from ktlite.models.deepseek_v4 import chat as v4
from ktlite.models.deepseek_v41 import chat as v41
from ktlite.server.backend import Tool
from tests.ktlite.family.chat.formats import m2_calls, m3_calls, qwen_calls
from tests.ktlite.family.chat.streams import read_streamed, sent_early
from tests.ktlite.family.chat.tagged.test_nested_invokes import SYNTAX as M3_SYNTAX
from tests.ktlite.family.chat.tagged.test_reader import CONTROLS, FAMILIES
from tests.ktlite.family.chat.work import calls_made
from tests.ktlite.frontend.conversations import schema
from tests.ktlite.models.granite.test_calls import SYNTAX as GRANITE_SYNTAX

STRING = {"type": "string"}
PROPERTIES = {
    "path": STRING,
    "lines": {"type": "array", "items": {"type": "integer"}},
    "text": STRING,
    "note": {"type": ["string", "null"]},
    "any": {},
}
TOOLS = [Tool(name="save", parameters=schema(["path"], **PROPERTIES))]
PAGE = '<svg>\n  <text x="1">a < b/c</text></svg>\n<>"é𝄞\\"</>\n\n\tif (a<b) return;\n' * 3 + "The end."


@dataclass
class Format:
    syntax: ReplySyntax
    write_calls: object

    def write(self, *calls):
        return "Sure." + self.write_calls([("save", arguments) for arguments in calls])


def in_dsml(tags, calls):
    return "\n\n" + "".join(CALL_TOKEN if part == 0 else part for part in write_calls(tags, 0, calls)).lstrip()


def in_json(calls):
    return CALL_TOKEN + json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])


def tagged(name, write):
    return Format(reply_syntax(FAMILIES[name].tags, CONTROLS, ReasoningMarks()), write)


FORMATS = {
    "V4": tagged("V4", partial(in_dsml, v4.TAGS)),
    "V4.1": tagged("V4.1", partial(in_dsml, v41.TAGS)),
    "MiniMax-M2": tagged("MiniMax-M2", m2_calls),
    "Qwen3.5": tagged("Qwen3.5", qwen_calls),
    "MiniMax-M3": Format(M3_SYNTAX, partial(m3_calls, mark=CALL_TOKEN)),
    "Granite": Format(GRANITE_SYNTAX, in_json),
}
each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)


@each_format
@pytest.mark.parametrize("key", ["text", "note", "any"])
def test_a_long_string_flows_after_other_arguments_and_calls(form, key):
    first = {"path": "a", "lines": [1, 2]}
    second = {"lines": [3], "path": "b", key: PAGE}
    text = form.write(first, second)
    sent = sent_early(form.syntax, TOOLS, text[: text.index("The end.") + len("The end.")])
    assert sent == [to_json(first), to_json(second).removesuffix('"}')]
    assert [call.arguments for call in read_streamed(form.syntax, TOOLS, text, False)[1]] == [first, second]


@each_format
def test_the_last_call_stays_open_until_the_reply_ends(form):
    assert sent_early(form.syntax, TOOLS, form.write({"path": "a"})) == ['{"path": "a']


@each_format
def test_nothing_is_sent_of_a_quoted_call_or_one_to_an_unknown_tool(form):
    call = form.write({"path": "a"}).removeprefix("Sure.")
    for text in (f"Write `{call.strip()}`", f"So:\n```\n{call}", form.write({"path": "a"}).replace("save", "other")):
        assert sent_early(form.syntax, TOOLS, text) == []


@each_format
@pytest.mark.parametrize("cut_off", [False, True])
def test_the_pieces_add_up_wherever_the_reply_ends(form, cut_off):
    text = form.write({"path": "a", "lines": [1]}, {"note": "None?\n", "path": "<b>/</b>\n"})
    for length in range(len(text) + 1):
        read_streamed(form.syntax, TOOLS, [text[:length]], cut_off)


@each_format
def test_the_pieces_add_up_whatever_is_dropped_doubled_or_moved(form):
    text = form.write({"path": "a/", "lines": [1]}, {"text": "<b>c</b></text>\n\n", "path": "d"}, {"path": "e"})
    rng = random.Random(0)
    for _ in range(150):
        cut, resume, stop = sorted(rng.choices(range(len(text) + 1), k=3))
        near = min(cut + rng.randrange(12), len(text))
        changes = [text[:cut] + text[near:], text[:near] + text[cut:], text[:cut] + text[resume:stop] + text[cut:]]
        changed = rng.choice(changes)
        read_streamed(form.syntax, TOOLS, changed[: rng.choice([stop, None, None])], rng.random() < 0.3)


@each_format
def test_the_work_for_a_token_does_not_grow_with_the_call(form):
    def work(count):
        text = form.write({"path": "a", "text": "<b>word</b>\n" * count})
        sent_early(form.syntax, TOOLS, [text[start : start + 4] for start in range(0, len(text), 4)])

    assert calls_made(work, 200) < 4 * calls_made(work, 50)


WORDS = st.lists(st.sampled_from([*' \n"[]{}1.e-x', "null", "None", "false", "12345"]), max_size=4).map("".join)
TYPES = st.frozensets(st.sampled_from(["string", "null", "boolean", "number", "array", "object"]), max_size=3)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(WORDS, WORDS, TYPES, st.sampled_from([None, True, False]))
def test_a_text_that_is_said_to_stay_one_does(start, rest, types, is_string):
    if stays_text(start, types, is_string):
        assert read_value(start + rest, types, is_string)[0] == start + rest
