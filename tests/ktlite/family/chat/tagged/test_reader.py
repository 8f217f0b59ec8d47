"""The one reader with four families' tags, fed text as the assembler would feed it."""

import itertools
import json
import random
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.family.chat.reasoning import ReasoningMarks
from ktlite.family.chat.reply import CALL_TOKEN
from ktlite.family.chat.tagged.reader import reply_syntax
from ktlite.family.chat.tagged.tags import TagFormat
from ktlite.models.deepseek import dsml
from ktlite.models.deepseek_v4 import chat as v4
from ktlite.models.deepseek_v41 import chat as v41
from ktlite.models.minimax_m2 import chat as minimax_m2
from ktlite.models.qwen3_5 import chat as qwen3_5
from ktlite.server.backend import Tool
from tests.ktlite.family.chat.streams import read_streamed
from tests.ktlite.family.chat.work import assert_linear
from tests.ktlite.frontend.conversations import schema

D = dsml.SPELLING
CONTROLS = {D: 0, "<think>": 1, "</think>": 2}
STRING = {"type": "string"}
SAVE = Tool(name="save", parameters=schema(["path"], path=STRING, text=STRING, mode={"type": "integer"}))


@dataclass
class Family:
    tags: TagFormat
    invoke: str
    parameter: str

    def opener(self):
        return f"<{self.tags.mark}{self.tags.gap}{self.tags.block}>\n"

    def closer(self, level):
        return f"</{self.tags.mark}{self.tags.gap}{self.tags.name(level)}>"

    def slips(self, level):
        """What may stand in a closer's place."""
        exact, name, mark = self.closer(level), self.tags.name(level), self.tags.mark
        slips = [exact, "", exact * 2, f"{exact}\n{exact}", exact[:-2] + ">", exact[:-1], f"</{mark}>"]
        return [*slips, f"</{name}>", f"</|DSML|{name}>", f"<{mark}{name}>"] if mark else slips

    def call(self, arguments, value_closers=None, closer=None):
        text = self.invoke.format("save") + "\n"
        value_closers = value_closers or itertools.repeat(self.closer("parameter"))
        for (name, value), end in zip(arguments.items(), value_closers, strict=False):
            text += self.parameter.format(name, str(isinstance(value, str)).lower()) + self.tags.padding + str(value)
            text += f"{self.tags.padding}{end}\n" if end else "\n"
        closer = self.closer("invoke") if closer is None else closer
        return text + (f"{closer}\n" if closer else "")

    def block(self, *calls, closer=None):
        return self.tags.lead + self.opener() + "".join(calls) + (self.closer("block") if closer is None else closer)

    def read(self, text, cut_off=False, seed=None):
        """With a seed, the text comes in random pieces."""
        syntax = reply_syntax(self.tags, CONTROLS, ReasoningMarks())
        text = text.replace(D, CALL_TOKEN) if self.tags.mark else text
        cuts = [] if seed is None else sorted(random.Random(seed).choices(range(len(text) + 1), k=20))
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        shown, calls = read_streamed(syntax, [SAVE], pieces, cut_off)
        return shown, [call.arguments for call in calls]


FAMILIES = {
    "V4": Family(v4.TAGS, f'<{D}invoke name="{{}}">', f'<{D}parameter name="{{}}" string="{{}}">'),
    "V4.1": Family(v41.TAGS, f'<{D} invoke name="{{}}">', f'<{D} parameter name="{{}}" string="{{}}">'),
    "MiniMax-M2": Family(minimax_m2.STYLE.calls, '<invoke name="{}">', '<parameter name="{}">'),
    "Qwen3.5": Family(qwen3_5.STYLE.calls, "<function={}>", "<parameter={}>"),
}
V4 = FAMILIES["V4"]
FIRST = {"path": "007", "text": "<b>Hello</b>"}
SECOND = {"mode": 7, "path": "b.txt"}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


@each_family
def test_a_call_is_delivered_whichever_closers_slip(family):
    levels = ("parameter", "parameter", "invoke", "block")
    shapes = list(itertools.product(*map(family.slips, levels)))
    for seed, (first, last, invoke, block) in enumerate(random.Random(0).sample(shapes, 600)):
        wanted = [FIRST, SECOND][: 1 + seed % 2]
        text = "Sure." + family.block(*(family.call(each, [first, last], invoke) for each in wanted), closer=block)
        assert family.read(text, seed=seed) == ("Sure.", wanted), text


@each_family
def test_spare_closers_of_any_level_are_dropped(family):
    exact = family.closer("parameter")
    spares = [family.closer(level) for level in ("parameter", "invoke", "block")]
    for spare, place in itertools.product(spares, range(4)):
        closers = [exact, exact, family.closer("invoke"), family.closer("block")]
        closers[place] += f"\n{spare}"
        text = family.block(family.call(FIRST, closers[:2], closers[2]), family.call(SECOND), closer=closers[3])
        assert family.read(text) == ("", [FIRST, SECOND]), text
    assert family.read(family.block(family.call(FIRST)) + f"\nDone.\n{spares[2]}")[0].strip() == "Done."


@each_family
def test_prose_may_follow_a_block_whose_closers_slip(family):
    for last, invoke, block in itertools.product(*(family.slips(level) for level in ("parameter", "invoke", "block"))):
        if block.startswith("</") and block.endswith(">") and block != "</>":
            text = family.block(family.call(FIRST, [family.closer("parameter"), last], invoke), closer=block)
            assert family.read(f"Sure.{text}\nDone.") == ("Sure.\nDone.", [FIRST]), text


@each_family
def test_a_call_in_json_is_delivered(family):
    arguments = json.dumps(SECOND)
    whole = json.dumps({"name": "save", "arguments": SECOND})
    for inside in (f"{whole}\n", f"{family.invoke.format('save')}\n{arguments}\n{family.closer('invoke')}\n"):
        assert family.read("So." + family.block(inside)) == ("So.", [SECOND])
        for text in (f"Write `{family.block(inside).strip()}` to save", family.block(inside.replace("save", "other"))):
            assert family.read(text) == (text, [])


@pytest.mark.parametrize("name", ["MiniMax-M2", "Qwen3.5"])
@pytest.mark.parametrize("naming", ["={}", '="{}"', ' name="{}"', " name='{}'", " name={}"])
def test_a_name_may_be_quoted_in_any_way(name, naming):
    tags = FAMILIES[name].tags
    family = Family(tags, f"<{tags.invoke}{naming}>", f"<parameter{naming}>")
    assert family.read(family.block(family.call(SECOND))) == family.read(family.call(SECOND)) == ("", [SECOND])


def test_qwens_value_loses_one_line_break_at_each_end_and_each_call_may_have_a_block():
    family = FAMILIES["Qwen3.5"]
    wanted = [{"path": "\n\n a \n\n", "text": ""}, SECOND]
    assert family.read("\n".join(family.block(family.call(each)).strip() for each in wanted)) == ("", wanted)


def quotations(family):
    call = family.call({"path": "x", "text": "y"})
    tags = [family.opener(), family.invoke.format("save"), family.parameter.format("other", "true")]
    tags += [slip for level in ("parameter", "invoke", "block") for slip in family.slips(level)]
    whole = [
        call,
        family.block(call),
        family.block(call, call),
        family.parameter.format("path", "true") + "x" + tags[3],
    ]
    whole += [family.block(family.call(FIRST, [slip] * 2)) for slip in family.slips("parameter")[4:]]
    whole += ["<parameter>7</parameter>"]
    for markup in tags + whole:
        yield from (f"Write {markup} there", f"Write:\n{markup}\nthere\n")
        if markup in whole or family.closer("parameter") not in markup:
            yield from (markup, f"It ends in {markup}")


@each_family
def test_a_value_keeps_the_markup_that_it_quotes(family):
    for value in quotations(family):
        for arguments in ({"path": "a", "text": value}, {"text": value, "path": "a"}):
            text = family.block(family.call(arguments), family.call(SECOND))
            assert family.read(text) == ("", [arguments, SECOND]), text


@each_family
def test_a_value_keeps_a_fragment_that_ends_one_element_and_begins_another(family):
    """As an edit of a chat template or of a parser's tests does."""
    tags = [family.opener(), family.invoke.format("save"), family.closer("invoke"), family.closer("block"), "</think>"]
    for first, between, second in itertools.product(tags, ["", "\n", '", "'], tags):
        value = f"Before\n{first}{between}{second} and after"
        for arguments in ({"path": "a", "text": value}, {"path": value, "text": "b"}):
            text = family.block(family.call(arguments), family.call(SECOND))
            assert family.read(text) == ("", [arguments, SECOND]), text


@each_family
def test_prose_that_quotes_markup_stays_text(family):
    real = family.block(family.call(SECOND))
    for last, invoke, block in itertools.product(
        *(family.slips(each)[:3] for each in ("parameter", "invoke", "block"))
    ):
        quoted = family.block(family.call(FIRST, [last, last], invoke), closer=block).strip()
        for form in ("Write `{}` to save.\n", "So:\n```xml\n{}\n```\n", "~~~\n{}\n~~~", "````\n```\n{}\n```\n````"):
            text = form.format(quoted)
            assert family.read(text) == (text, []), text
            assert family.read(text + real)[1] == [SECOND], text


@each_family
def test_a_cut_call_is_never_run(family):
    value = f"Like {family.closer('parameter')}{family.closer('invoke')[:-1]} or:\n{family.call(SECOND)}\nand so on"
    wanted = [FIRST, {"path": "a", "text": value}]
    text = family.block(*map(family.call, wanted)).replace(D, CALL_TOKEN)
    ends = [text.index(family.call(each).replace(D, CALL_TOKEN)) for each in wanted]
    ends = [
        end + len(family.call(each).replace(D, CALL_TOKEN).rstrip()) for end, each in zip(ends, wanted, strict=True)
    ]
    for length in range(len(text) + 1):
        _, calls = family.read(text[:length], cut_off=True)
        assert calls == wanted[: len(calls)], text[:length]
        assert len(calls) == sum(length >= end for end in ends), text[:length]


def test_markup_that_was_copied_in_ordinary_tokens_stays_in_a_value():
    value = V4.block(V4.call(SECOND)).replace(D, "|DSML|") + "\n"
    assert V4.read(V4.block(V4.call({"path": "a", "text": value}))) == ("", [{"path": "a", "text": value}])


def test_a_reply_that_stops_in_the_middle_of_a_value_runs_nothing():
    text = V4.block(V4.call({"path": "a", "text": "Hello, wor"}, [V4.closer("parameter"), ""], ""), closer="").rstrip()
    assert V4.read(text) == (text, [])


@pytest.mark.parametrize(
    ("value", "closer", "kept"),
    [
        ("Hello", "</text>", "Hello"),
        ("Hello", "</param>", "Hello"),
        ("Hello", f"</{D}text>", "Hello"),
        ("Hello", f"</{D}invoke>", "Hello"),
        ("Hello", f"</{D}>\n</{D}parameter>", "Hello"),
        ("Hello\n", "</parameter>", "Hello\n"),
        ("Hello\n", f"</{D}>", "Hello\n"),
        ("<text>Hi</text>", "", "<text>Hi</text>"),
        ("<param>Hi</param>", "", "<param>Hi</param>"),
        ("<parameter>Hi</parameter>", "</parameter>", "<parameter>Hi</parameter>"),
        ("<>Hi</>", "", "<>Hi</>"),
        ("a </parameter> b", f"</{D}>", "a </parameter> b"),
    ],
)
def test_a_slip_costs_a_value_nothing_of_its_own(value, closer, kept):
    text = V4.block(V4.call({"path": "a", "text": value}, [V4.closer("parameter"), closer]))
    assert V4.read(text) == ("", [{"path": "a", "text": kept}])


@each_family
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data(), st.booleans(), st.integers(0, 1000))
def test_any_jumble_reads_the_same_in_any_pieces_and_keeps_its_prose(family, data, cut_off, seed):
    fragments = [family.opener(), family.invoke.format("save"), family.call(SECOND), "\n", "```", "<", ">", "word"]
    fragments += [family.parameter.format(name, "true") for name in FIRST]
    fragments += [slip for level in ("parameter", "invoke", "block") for slip in family.slips(level)[:7:3]]
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=12)))
    shown, calls = family.read(text, cut_off)
    assert family.read(text, cut_off, seed) == (shown, calls)
    assert (shown + str(calls)).count("word") == text.count("word")
    assert len(calls) <= text.count(family.invoke.format("save"))


@pytest.mark.parametrize("family", [V4, FAMILIES["Qwen3.5"]], ids=["V4", "Qwen3.5"])
def test_reading_is_linear(family):
    invoke, parameter = family.invoke.format("save"), family.parameter.format("text", "true")
    units = [family.opener(), invoke, parameter, f"\n{invoke}\n{parameter}x", family.call(FIRST), f"{invoke} or "]
    units += [family.closer(level) + prose for level in ("parameter", "invoke") for prose in ("", " or\n")]
    for unit, start in itertools.product(units, [family.opener(), invoke + parameter]):
        assert_linear(lambda count, unit=unit, start=start: family.read(start + unit * count))
