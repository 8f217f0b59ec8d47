import json
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.models.deepseek.dsml import write_calls
from ktlite.models.deepseek_v4.chat import TAGS
from tests.ktlite.family.chat.checkpoints import small_v4, tokenizer_of, vocab_size
from tests.ktlite.frontend.conversations import TOOLS, FrontEnd, chat
from tests.ktlite.frontend.scripted_engine import scripted_server

D = "｜DSML｜"
OPEN, CLOSE = f"\n\n<{D}tool_calls>\n", f"</{D}tool_calls>"


def parameter(name, value, string=' string="true"', closed=True):
    return f'<{D}parameter name="{name}"{string}>{value}' + (f"</{D}parameter>\n" if closed else "\n")


def as_json(name, value):
    return parameter(name, value, ' string="false"')


def invoke(name, *parameters):
    return f'<{D}invoke name="{name}">\n{"".join(parameters)}</{D}invoke>\n'


def block(name, *parameters):
    return OPEN + invoke(name, *parameters) + CLOSE


PATH = parameter("path", "a.py")
GOOD = invoke("read_file", PATH)
CALL = ("read_file", {"path": "a.py"})
LIMITED = ("read_file", {"path": "a.py", "limit": 20})
RUN_ON = f'<{D}invoke name="read_file and then I will look\n'

ACCEPTED = {
    "plain": (OPEN + GOOD + CLOSE, [CALL], None),
    "parallel": (OPEN + GOOD + invoke("grep") + CLOSE, [CALL, ("grep", {})], None),
    "two blocks": ((OPEN + GOOD + CLOSE) * 2, [CALL, CALL], None),
    "blank line": (block("grep", "\n"), [("grep", {})], None),
    "untrimmed": (block("read_file", parameter("path", " 2 <\n")), [("read_file", {"path": " 2 <\n"})], None),
    "quoted in a value": (block("grep", parameter("pattern", GOOD)), [("grep", {"pattern": GOOD})], None),
    "well-formed but unknown": (block("other", PATH), [("other", {"path": "a.py"})], None),
    "no wrapper": ("\n\n" + GOOD, [CALL], "missing_wrapper"),
    "no opening wrapper": ("\n\n" + GOOD + CLOSE, [CALL], "missing_wrapper"),
    "no closing wrapper": (OPEN + GOOD, [CALL], "unclosed_wrapper"),
    **{
        name: (f"\n\n<{D}{name}>\n{GOOD}</{D}{name}>", [CALL], "misnamed_wrapper")
        for name in ("toolcalls", "tool", "function_calls")
    },
    "no attribute": (
        block("read_file", parameter("path", "a.py", ""), parameter("limit", 20, "")),
        [LIMITED],
        "value_type",
    ),
    "number as string": (block("read_file", PATH, parameter("limit", 20)), [LIMITED], "value_type"),
    "string as number": (block("read_file", as_json("path", "1.10")), [("read_file", {"path": "1.10"})], "value_type"),
    "invalid JSON": (block("read_file", as_json("path", "a.py")), [CALL], "value_type"),
    "not a number": (block("grep", as_json("globs", "NaN")), [("grep", {"globs": "NaN"})], "value_type"),
    "Python's truth": (block("grep", as_json("ignore_case", True)), [("grep", {"ignore_case": True})], "value_type"),
    "wrapped": (block("read_file", as_json("arguments", '{"path": "a.py"}')), [CALL], "wrapped_arguments"),
    "wrapped text": (block("read_file", parameter("input", '{"path": "a.py"}')), [CALL], "wrapped_arguments"),
    "wrapped misfit": (block("grep", as_json("input", '{"x": 1}')), [("grep", {"input": {"x": 1}})], None),
    "open parameter": (
        block("read_file", parameter("path", "a.py", closed=False), as_json("limit", 20)),
        [LIMITED],
        "unclosed_parameter",
    ),
    "unclosed invoke": (f'{OPEN}<{D}invoke name="read_file">\n{PATH}{CLOSE}', [CALL], "unclosed_invoke"),
    "plain closer": (OPEN + GOOD.replace(f"</{D}parameter", "</parameter") + CLOSE, [CALL], "misspelt_closer"),
    "spare closer": (OPEN + GOOD + CLOSE * 2, [CALL], "spare_closer"),
    "self-closing": (f'{OPEN}<{D}invoke name="grep" />\n{CLOSE}', [("grep", {})], "self_closing_invoke"),
}

REFUSED = {
    "held-back text": " 2 <",
    "newlines": "\n\n",
    "repair of an unknown tool": "\n\n" + invoke("other", PATH),
    "repair without a required argument": "\n\n" + invoke("read_file"),
    "name runs on": OPEN + RUN_ON,
    "repeated parameter": block("read_file", PATH, parameter("path", "b.py")),
    "prose in an invoke": block("read_file", PATH, "hmm\n"),
    "quoted inline": f" Write `{GOOD}` to read it.",
    "quoted in a fence": f"\n```{OPEN}{GOOD}{CLOSE}\n```",
    "quoted by indenting": f"\n\n    <{D}tool_calls>{GOOD}{CLOSE}\n\nLike that.",
    "named at the end": f' It starts <{D}invoke name="read_file">{PATH}',
    "quoted in prose": f" As in <{D}tool_calls>{GOOD}{CLOSE}, say.",
}


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    return FrontEnd(small_v4(tmp_path_factory.mktemp("v4")))


def read(front, text, thinking=False, tools=TOOLS, cut_off=False):
    """Also checks that a stream of other tokens for the same text gives the same reply."""
    usual = front.reply(chat(tools=tools, thinking=thinking), text, cut_off)
    spelt = front.stream(chat(tools=tools, thinking=thinking), text, cut_off)
    for part in ("reasoning", "text", "calls", "repairs"):
        assert getattr(usual, part) == getattr(spelt, part)
    return usual


@pytest.mark.parametrize(("markup", "calls", "repair"), ACCEPTED.values(), ids=ACCEPTED)
def test_calls_are_read_and_their_repairs_counted(front, markup, calls, repair):
    reply = read(front, "Hm.</think>Looking." + markup, thinking=True)
    assert (reply.reasoning, reply.text, reply.calls, reply.finish.reason) == ("Hm.", "Looking.", calls, "tool_calls")
    assert reply.repairs == ({repair: 1} if repair else {})


@pytest.mark.parametrize("markup", REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_repaired_is_returned_as_text(front, markup):
    reply = read(front, "Looking." + markup)
    assert (reply.text, reply.calls, reply.finish.reason, reply.repairs) == ("Looking." + markup, [], "stop", {})


@pytest.mark.parametrize("broken", [RUN_ON, invoke("grep", PATH, PATH)])
def test_a_broken_invoke_does_not_sink_its_siblings(front, broken):
    reply = read(front, OPEN + GOOD + broken + GOOD + CLOSE)
    assert (reply.text, reply.calls) == (broken, [CALL, CALL])


def test_a_real_call_may_follow_a_quoted_one_or_precede_prose(front):
    quoted = REFUSED["quoted in a fence"]
    reply = read(front, quoted + block("grep") + "\nDone.")
    assert (reply.text, reply.calls) == (quoted + "\nDone.", [("grep", {})])


def test_a_sentence_keeps_the_closer_that_it_names_before_a_call(front):
    reply = read(front, f"It ends in </{D}invoke>" + block("grep"))
    assert (reply.text, reply.calls) == (f"It ends in </{D}invoke>", [("grep", {})])


def test_a_cut_at_any_token_gives_no_unfinished_call(front):
    tokens = front.tokenizer.encode_raw(block("grep", parameter("pattern", OPEN + GOOD + GOOD + CLOSE)))
    for length in range(len(tokens)):
        text = front.tokenizer.decode(tokens[:length])
        reply = front.reply(chat(tools=TOOLS, thinking=False), tokens[:length], cut_off=True)
        assert reply.finish.reason == "length"
        assert not reply.repairs
        if text.count(f"</{D}invoke>") < 3:
            assert (reply.text, reply.calls) == (text, [])


def test_a_call_in_the_reasoning_counts_only_if_it_ends_the_reply(front):
    call = OPEN + GOOD + CLOSE
    promoted = read(front, "Hm." + call, thinking=True)
    assert (promoted.reasoning, promoted.calls, promoted.repairs) == ("Hm.", [CALL], {"unfinished_reasoning": 1})
    for rest, cut_off in [(" or not", False), ("</think>No.", False), ("", True)]:
        reply = read(front, "Hm." + call + rest, thinking=True, cut_off=cut_off)
        assert (reply.reasoning, reply.calls) == ("Hm." + call + rest.removesuffix("</think>No."), [])


def test_a_call_that_the_reasoning_went_on_from_is_not_promoted_with_the_last(front):
    thought = "I could:" + block("grep") + "\nNo, rather:"
    reply = read(front, thought + OPEN + GOOD + CLOSE, thinking=True)
    assert (reply.reasoning, reply.calls) == (thought, [CALL])


def test_markup_is_text_without_tools_or_without_its_token(front):
    call = OPEN + GOOD + CLOSE
    assert read(front, call, tools=()).text == call
    assert front.reply(chat(tools=TOOLS), front.tokenizer.encode_plain([f"</think>{call}"])[0]).reasoning.endswith(call)


FRAGMENTS = [OPEN, CLOSE, GOOD, RUN_ON, PATH, f'<{D}invoke name="grep">', f"</{D}invoke>", f"</{D}parameter>"]
FRAGMENTS += [parameter("limit", 1, "", closed=False), D, "<", "</", "\n", "```", "text", "é", "</think>", '"', ">"]


@settings(max_examples=250, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join), st.booleans(), st.booleans())
def test_any_jumble_loses_no_text_and_invents_no_call(front, text, thinking, cut_off):
    reply = read(front, text, thinking, cut_off=cut_off)
    assert len(reply.calls) <= text.count(f"<{D}invoke")
    if not reply.calls and OPEN not in text:  # an empty block is dropped
        assert reply.reasoning + reply.text == text.replace("</think>", "", int(thinking))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.dictionaries(st.text("abc_ <>é", max_size=5), VALUES, max_size=4))
def test_written_calls_read_back(front, arguments):
    pieces = write_calls(TAGS, 0, [("grep", arguments)])
    reply = read(front, "".join(piece if isinstance(piece, str) else D for piece in pieces))
    assert (reply.text, reply.calls, reply.repairs) == ("", [("grep", arguments)], {})


SAVE = [("save", {"path": "hi.txt", "text": "Hello"})]
FIELD_CASES = {
    "plain-closer": ("I will save it.", None, SAVE),
    "nameless-closer": ("I will save it.", None, SAVE),
    "no-invoke-closer": ("I will save it.", None, SAVE),
    "late-end-of-reasoning": ("I will save it.", None, SAVE),
    "extra-closers": ("I will save it.", None, SAVE),
    "ref-parameter": ("A week is seven days.", None, [("orders", {"span": {"days": 7}})]),
    "empty-block": ("It is there already.", "Nothing to save.", []),
}


def test_replies_from_the_field_reach_a_client_as_they_were_meant(tmp_path):
    folder = Path(__file__).with_name("replies")
    tokenizer = tokenizer_of(small_v4(tmp_path))
    request = json.loads((folder / "reply-request.json").read_text())
    sampled = (tokenizer.encode_raw((folder / f"reply-{name}.txt").read_text()) for name in FIELD_CASES)
    with scripted_server(tmp_path, lambda _: next(sampled), vocab_size(tmp_path)) as (url, _):
        for name, expected in FIELD_CASES.items():
            (choice,) = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=60).json()["choices"]
            message = choice["message"]
            functions = [call["function"] for call in message.get("tool_calls") or []]
            calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
            assert (message["reasoning_content"], message["content"] or None, calls) == expected, name
            assert choice["finish_reason"] == ("tool_calls" if calls else "stop")


def test_the_reasoning_may_end_after_the_call_or_end_twice(front):
    call = OPEN + GOOD + CLOSE
    for text in (f"Hm.{call}</think>", f"Hm.{call}\n</think>\n\n", f"Hm.</think>{call}</think>"):
        reply = read(front, text, thinking=True)
        assert (reply.reasoning, reply.text, reply.calls) == ("Hm.", "", [CALL])
    assert read(front, f"Hm.{call}</think>", thinking=True, cut_off=True).calls == []
    considered = read(front, f"Hm.{call}</think>{block('grep')}", thinking=True)
    assert (considered.reasoning, considered.calls) == (f"Hm.{call}", [("grep", {})])
