"""Reads the markup at the end of a reply, and tells the calls that the model makes from those that it quotes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from ktlite.family.chat.calls import SPARE_CLOSER, Call, Fences, Markup, Reading
from ktlite.family.chat.reasoning import Reasoning, ReasoningMarks
from ktlite.family.chat.reply import CALL_TOKEN, ReplySyntax
from ktlite.family.chat.tagged.follower import FlatFollower, NestedFollower
from ktlite.family.chat.tagged.invokes import Invoke, InvokeReader
from ktlite.family.chat.tagged.json_calls import read_json_call
from ktlite.family.chat.tagged.layout import Layout
from ktlite.family.chat.tagged.nested_invokes import NestedInvokeReader
from ktlite.family.chat.tagged.nested_tags import NestedTagFinder
from ktlite.family.chat.tagged.tags import Tag, TagFinder, TagFormat, ends_line


def reply_syntax(tag_format: TagFormat, controls: Mapping[str, int], marks: ReasoningMarks) -> ReplySyntax:
    """`controls` are the tokenizer's, which has the reasoning's marks and the format's own."""
    lead = tag_format.lead
    block_tags = (f"<{tag_format.block}>", f"</{tag_format.block}>")
    read_calls = _Reader(tag_format).read
    return ReplySyntax(
        call_token=controls[tag_format.mark] if tag_format.mark else None,
        call_spelling=tag_format.mark,
        openers=tuple(lead[skipped:] + start for start in _starts(tag_format) for skipped in range(len(lead) + 1)),
        read_calls=read_calls,
        follow_calls=partial(NestedFollower if tag_format.nested else FlatFollower, tag_format, read_calls),
        reasoning=Reasoning(marks, controls[marks.start], controls[marks.end]),
        tag_tokens={controls[tag]: tag for tag in block_tags if tag in controls},
    )


def _starts(tag_format: TagFormat) -> list[str]:
    """The rest of a reply is held back after any of these, so ordinary text should have none."""
    blocks = [f"<{name}>" for name in (tag_format.block, *tag_format.other_blocks)]
    if tag_format.nested:
        return [CALL_TOKEN, *(block + space + CALL_TOKEN for block in blocks for space in ("", "\n"))]
    if tag_format.mark:
        return [f"<{CALL_TOKEN}", f"</{CALL_TOKEN}"]
    return [*blocks, f"<{tag_format.invoke}=", f"<{tag_format.invoke} name="]


@dataclass
class _Stretch:
    """Markup with no prose in it."""

    start: int
    end: int = 0
    parts: list[tuple[Tag, Invoke | None]] = field(default_factory=list)  # invokes, and the tags outside them
    ends_reply: bool = False

    @property
    def invokes(self) -> list[tuple[Tag, Invoke]]:
        return [(tag, invoke) for tag, invoke in self.parts if invoke]

    @property
    def is_block(self) -> bool:
        first_opener = next((tag for tag, _ in self.parts if not tag.closing), None)
        return first_opener is not None and first_opener.level == "block"


class _Reader:
    def __init__(self, tag_format: TagFormat) -> None:
        self._format = tag_format
        self._finder = NestedTagFinder(tag_format) if tag_format.nested else TagFinder(tag_format)
        self._invoke_reader = NestedInvokeReader if tag_format.nested else InvokeReader

    def read(self, markup: Markup) -> Reading:
        text = markup.text
        texts: list[str] = []
        calls: list[Call] = []
        fences = Fences()
        fences.read(markup.preceding)
        before_calls = 0
        kept_from = 0
        prose_from = 0
        for stretch in self._stretches(markup):
            prose = text[prose_from : stretch.start]
            fences.read(prose)
            before = prose if prose_from else markup.preceding + prose
            prose_from = stretch.end
            in_prose = fences.inside or not self._format.may_precede_calls(before)
            if _is_quoted(stretch, markup, fences.inside, in_prose):
                continue
            admitted, refused = _admit(stretch, markup, in_prose)
            if admitted or _is_leftover(stretch, markup, in_prose, after_calls=bool(calls)):
                texts.append(_without_lead(text[kept_from : stretch.start], self._format.lead))
                if admitted and not calls:
                    before_calls = sum(map(len, texts))
                calls += admitted
                texts += refused
                kept_from = stretch.end
        tail = text[kept_from:]
        if kept_from and not tail.strip():
            return Reading("".join(texts), calls, bool(calls), before_calls)
        if kept_from and not markup.preceding and not any(texts):
            tail = tail.lstrip("\n")  # the line breaks only parted it from the markup
        return Reading("".join(texts) + tail, calls, before_calls=before_calls)

    def _stretches(self, markup: Markup) -> Iterator[_Stretch]:
        text = markup.text
        layout = Layout(text, list(self._finder.find(text, markup.cut_off)))
        invokes = self._invoke_reader(self._format, markup, layout)
        stretch: _Stretch | None = None
        index = 0
        while index < len(layout.tags):
            tag = layout.tags[index]
            invoke = read_json_call(layout, index)
            if invoke is None and tag.opens("invoke"):
                invoke = invokes.read(index)
            starts_line = layout.starts_line(index) if tag.start else ends_line(markup.preceding)
            belongs_to_prose = tag.closing and not stretch and not starts_line
            index = invoke.stop if invoke else index + 1
            if not belongs_to_prose and not tag.opens("parameter"):
                stretch = stretch or _Stretch(tag.start)
                if invoke and tag.level == "block":  # the one tag opens the block and the call
                    stretch.parts.append((tag, None))
                stretch.parts.append((tag, invoke))
                stretch.end = invoke.end if invoke else tag.end
            if stretch and (text[stretch.end : layout.start(index)].strip() or index == len(layout.tags)):
                stretch.ends_reply = index == len(layout.tags) and not text[stretch.end :].strip()
                _note_block_repairs(stretch, markup.cut_off)
                yield stretch
                stretch = None


def _without_lead(text: str, lead: str) -> str:
    for character in reversed(lead):
        text = text.removesuffix(character)
    return text


def _is_quoted(stretch: _Stretch, markup: Markup, fenced: bool, in_prose: bool) -> bool:
    """Real calls end a reply. Prose may follow only a block that starts a line outside any code fence."""
    if stretch.ends_reply:
        return fenced and markup.cut_off
    if markup.in_reasoning:
        return True  # a call that the model only considered
    return in_prose or (bool(stretch.invokes) and not stretch.is_block)


def _admit(stretch: _Stretch, markup: Markup, in_prose: bool) -> tuple[list[Call], list[str]]:
    """The calls that may be run, and the text of the others."""
    admitted: list[Call] = []
    refused: list[str] = []
    is_block = stretch.is_block
    for tag, invoke in stretch.invokes:
        call = invoke.call
        # Tags that a sentence names look like a call without closers, whose value may be the rest of the reply.
        is_closed = invoke.has_closer and call is not None and (is_block or "unclosed_invoke" not in call.repairs)
        if call and (is_closed or not in_prose) and markup.admit(call):
            admitted.append(call)
        else:
            refused.append(markup.text[tag.start : invoke.end])
    return admitted, refused


def _is_leftover(stretch: _Stretch, markup: Markup, in_prose: bool, after_calls: bool) -> bool:
    """Whether it is an empty block, or closers of calls that came before."""
    if stretch.invokes or in_prose:
        return False
    last, _ = stretch.parts[-1]
    if not stretch.is_block:
        return after_calls and all(tag.marked or tag.exact for tag, _ in stretch.parts)
    if markup.cut_off:
        return last.closes("block")
    return last.closing or stretch.ends_reply


def _note_block_repairs(stretch: _Stretch, cut_off: bool) -> None:
    opening: Tag | None = None
    inside: list[Call] = []
    latest: Call | None = None
    for tag, invoke in stretch.parts:
        if invoke and invoke.call:
            latest = invoke.call
            if opening is None:
                latest.repairs.add("missing_wrapper")
            else:
                inside.append(latest)
                if not opening.exact:
                    latest.repairs.add("misnamed_wrapper")
        elif tag.opens("block"):
            if not cut_off:  # which forbids repairs, and must not take back a call that was streamed whole
                _note(inside, "unclosed_wrapper")
            opening = tag
            inside = []
        elif tag.closing and opening:
            if not tag.closes("block") and not cut_off:
                _note(inside, "misnamed_wrapper")
            opening = None
            inside = []
        elif tag.closing and latest and "missing_wrapper" not in latest.repairs:
            latest.repairs.add(SPARE_CLOSER)
    if not cut_off:
        _note(inside, "unclosed_wrapper")


def _note(calls: list[Call], repair: str) -> None:
    for call in calls:
        call.repairs.add(repair)
