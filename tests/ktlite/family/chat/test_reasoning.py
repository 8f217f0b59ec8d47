"""Where the reasoning of MiniMax and Qwen ends, in whichever tokens it comes."""

import dataclasses
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.family.chat.reasoning import END_TOKEN, START_TOKEN, ReasoningMarks, ReasoningSplitter
from ktlite.server.backend import Delta
from tests.ktlite.family.chat.checkpoints import spelt_out
from tests.ktlite.family.chat.formats import FORMATS, M3
from tests.ktlite.frontend.conversations import TOOLS, FrontEnd, chat

CALL = ("read_file", {"path": "007", "limit": 7})


@pytest.fixture(scope="module", params=[(name, flagged) for name in FORMATS for flagged in (False, True)], ids=str)
def front(request, tmp_path_factory):
    """Also with every control token flagged special, as some converters leave them."""
    name, flagged = request.param
    chat_format = FORMATS[name]
    if flagged:
        chat_format = dataclasses.replace(
            chat_format, special=chat_format.special + chat_format.unflagged, unflagged=()
        )
    front = FrontEnd(chat_format(tmp_path_factory.mktemp("model")))
    front.format = chat_format
    return front


def parts(reply):
    return reply.reasoning, reply.text, reply.calls


def plain(front, text):
    return [token for character in text for token in front.tokenizer.encode_plain([character])[0]]


def test_the_marks_and_their_line_breaks_are_in_neither_part(front):
    text = front.format.reply(" So.", CALL, CALL, reasoning="One.\n\nTwo.\n")
    for sampled in (text, spelt_out(front.tokenizer, text)):
        reply = front.reply(chat(tools=TOOLS), sampled)
        assert (*parts(reply), reply.repairs) == ("One.\n\nTwo.\n", " So.", [CALL, CALL], {})


def test_marks_that_are_spelt_in_ordinary_tokens_count(front):
    assert parts(front.reply(chat(), plain(front, front.format.reply("Hello")))) == ("Hm.", "Hello", [])


@pytest.mark.parametrize("form", ["the {1} tag", "It has `{1}`.", 'So "{1}" ends it', "As in {0}...{1}, say"])
def test_reasoning_may_talk_about_its_marks(front, form):
    marks = front.prompter.chat.syntax.reasoning.marks
    thought = form.format(marks.start, marks.end)
    raw = front.tokenizer.encode_raw
    answer = f"Write {marks.start} and {marks.end}."
    sampled = raw(front.format.first_words) + plain(front, thought) + raw(front.format.end_of_reasoning + answer)
    assert parts(front.reply(chat(), sampled)) == (thought, answer, [])


@pytest.mark.parametrize(
    ("text", "call", "after"), [("", CALL, ""), ("", ("other", {}), ""), ("Done.", CALL, "\nDone.")]
)
def test_a_call_ends_reasoning_that_has_no_end_mark(front, text, call, after):
    sampled = f"{front.format.first_words}Hm.\n{front.format.answer('', call).lstrip()}{after}"
    reply = front.reply(chat(tools=TOOLS), sampled)
    assert (reply.reasoning.strip(), reply.text, reply.calls) == ("Hm.", text, [call])
    assert (reply.finish.reason, reply.repairs) == ("tool_calls", {"unfinished_reasoning": 1})


def test_a_call_that_was_only_considered_or_was_cut_is_not_run(front):
    thought = front.format.answer("I could:\n", CALL)
    assert parts(front.reply(chat(tools=TOOLS), front.format.reply("No.", reasoning=thought))) == (thought, "No.", [])
    cut = thought[: thought.index("007") + 2]
    assert parts(front.reply(chat(tools=TOOLS), front.format.first_words + cut, cut_off=True)) == (cut, "", [])


def test_code_that_resembles_a_tag_is_streamed_on(front):
    events = front.reply(chat(tools=TOOLS), front.format.reply("#include <functional>\n<invoker> <tool_calls")).events
    streamed = "".join(event.text for event in events if isinstance(event, Delta) and event.token is not None)
    assert streamed == "#include <functional>\n<invoker> <tool_calls"


@pytest.mark.parametrize(
    ("thinking", "sampled", "reasoning", "text"),
    [
        (None, "<mm:think>Hm.</mm:think>Hi", "Hm.", "Hi"),
        (None, "</mm:think>Hi", "", "Hi"),
        (None, "\n</mm:think>Hi", "", "Hi"),
        (None, " Hi", "", " Hi"),
        (None, "<mm", "", "<mm"),
        (None, "<mm:think>Hm", "Hm", ""),
        (True, "Hm.</mm:think>Hi", "Hm.", "Hi"),
        (True, "<mm:think>Hm.</mm:think>Hi", "Hm.", "Hi"),
        (False, "Hi", "", "Hi"),
        (False, "</mm:think>Hi", "", "Hi"),
    ],
)
def test_m3s_state_comes_from_its_mode_though_its_system_turn_quotes_both_marks(
    tmp_path, thinking, sampled, reasoning, text
):
    front = FrontEnd(M3(tmp_path))
    for tokens in (front.tokenizer.encode_raw(sampled), plain(front, sampled)):
        assert parts(front.reply(chat(thinking=thinking), tokens)) == (reasoning, text, [])


def test_a_first_mark_counts_as_reasoning(tmp_path):
    front = FrontEnd(M3(tmp_path))
    reply = front.reply(chat(), spelt_out(front.tokenizer, "<mm:think>Hm</mm:think>Hi"))
    assert [event.kind for event in reply.events[:-1]] == [*["reasoning"] * 4, "text", "text", "silent"]
    assert reply.finish.usage.reasoning_tokens == 4


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([START_TOKEN, END_TOKEN, "<think>", "</think>", "</", "\n", " ", "`", "w"]), max_size=10),
    st.lists(st.integers(0, 40)),
    st.sampled_from(["", "\n"]),
    st.booleans(),
    st.booleans(),
)
def test_any_jumble_splits_the_same_in_any_pieces_and_keeps_its_words(fragments, cuts, padding, in_reasoning, strict):
    def split(pieces):
        marks = ReasoningMarks(padding=padding, gap=2 * padding, loose=True)
        splitter = ReasoningSplitter(marks, in_reasoning, continued=False, constrained=strict)
        released = [*map(splitter.push, pieces), splitter.flush()]
        return tuple(map("".join, zip(*released, strict=True)))

    text = "".join(fragments)
    reasoning, answer = split([text])
    assert split(text[start:end] for start, end in pairwise([0, *sorted(cuts), None])) == (reasoning, answer)
    assert (reasoning + answer).count("w") == text.count("w")
    assert (reasoning + answer).isascii()
