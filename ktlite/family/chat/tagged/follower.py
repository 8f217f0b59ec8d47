"""Follows well-formed calls in tags while they are sampled."""

import re
from abc import abstractmethod
from collections.abc import Callable

from ktlite.family.chat.call_stream import CallStream
from ktlite.family.chat.calls import Fences, Markup, Reading
from ktlite.family.chat.follower import Follower, Waiting, require
from ktlite.family.chat.reply import CALL_TOKEN
from ktlite.family.chat.tagged.nested_invokes import MAX_DEPTH
from ktlite.family.chat.tagged.nested_tags import NestedTagFinder
from ktlite.family.chat.tagged.tags import Level, Tag, TagFinder, TagFormat

_LEAD = re.compile(r"\n*+(?=.)")
_PADDING = re.compile(r"\n|(?=.)")
_TAG = re.compile(rf"\s*+({CALL_TOKEN}?<[^<>\n]*+>)")
_LINE_OF_TAG = re.compile(r"(?=\n<)")
_CHILD_OR_TEXT = re.compile(rf"\s*+(?:(?P<child>{CALL_TOKEN}<[^/])|{CALL_TOKEN}</|[^{CALL_TOKEN}])")
# A mark fits none of these, except in a closer.
_PIECE_OF_TEXT = re.compile(
    rf"(?P<closer>{CALL_TOKEN}?</[^<>\n]{{0,300}}+(?:>|(?=.)))"
    rf"|<(?![/{CALL_TOKEN}])(?P<opener>[\w:▁-]{{0,300}}+)(?=(?P<next>.))"
    rf"|[^<{CALL_TOKEN}]++",
    re.DOTALL,
)


class _TagFollower(Follower):
    """Values are read by the whole reply's reader, each in a call of its own."""

    def __init__(
        self,
        tag_format: TagFormat,
        read_calls: Callable[[Markup], Reading],
        markup: Markup,
        stream: CallStream,
        first_only: bool,
    ) -> None:
        super().__init__(markup, read_calls, stream, first_only)
        self.format = tag_format
        self.finder = NestedTagFinder(tag_format) if tag_format.nested else TagFinder(tag_format)

    def follow(self) -> Waiting[None]:
        # Only a block that stands where calls do, outside any code fence, is not a quotation whatever follows it.
        lead = yield from self.take(_LEAD)
        fences = Fences()
        fences.read(self.markup.preceding)
        require(not fences.inside and self.format.may_precede_calls(self.markup.preceding + lead[0]))
        block = yield from self.next_tag()
        require(block.opens("block"))
        opening = yield from self.next_tag()
        while True:
            require(opening.opens("invoke") and opening.exact and opening.attributes.get("name") in self.markup.tools)
            invoke = yield from self._invoke(opening.attributes["name"])
            require(block.exact)
            opening = yield from self.next_tag()
            if opening.closes("block"):
                block = yield from self.next_tag()
                require(block.opens("block"))
                opening = yield from self.next_tag()
            # Until now, the closers could have been quoted in the last value.
            require(opening.opens("invoke"))
            self.deliver(self.read_alone(self._in_block(invoke)))

    def next_tag(self) -> Waiting[Tag]:
        text = (yield from self.take(_TAG))[1]
        tags = list(self.finder.find(text, cut_off=False))
        require(len(tags) == 1 and (tags[0].start, tags[0].end) == (0, len(text)) and not tags[0].self_closing)
        return tags[0]

    @abstractmethod
    def take_value(self, tool: str, opener: Tag) -> Waiting[None]:
        """Up to the end of the parameter's closer."""

    def take_text(self, closer: str, check: Callable[[re.Match[str]], None], send: bool = True) -> Waiting[str]:
        """Up to the end of `closer`. Returns the text that was held back. `check` sees whatever may be a tag.

        If the closer is missing, a repair takes white space and stray closers from a value's end. So they wait for a
        word to follow them, and so do the characters with which a misspelt tag may begin or end.
        """
        held: list[str] = []
        while (piece := (yield from self.take(_PIECE_OF_TEXT)))[0] != closer:
            text = piece[0]
            require(CALL_TOKEN not in text)
            if text.startswith("<"):
                check(piece)
            sure = "" if piece["closer"] else _without_doubtful_end(text)
            if sure and send:
                self.add_text("".join(held) + sure)
                held.clear()
                text = text[len(sure) :]
            held.append(text)
        return "".join(held)

    def _invoke(self, tool: str) -> Waiting[str]:
        """Returns its text. Its opener has just been taken."""
        start = len(self.taken) - 1
        opener = self.taken[start].lstrip()
        tag = yield from self.next_tag()
        while tag.opens("parameter"):
            require(tag.exact and "name" in tag.attributes)
            key = tag.attributes["name"]
            parameter_start = len(self.taken) - 1
            yield from self.take_value(tool, tag)
            parameter = "".join(self.taken[parameter_start:])
            tag = yield from self.next_tag()
            if tag.opens("parameter"):
                call = self.read_alone(self._in_block(f"{opener}{parameter}\n{self._tag('</', 'invoke')}"))
                self.end_argument(call.arguments[key])
        require(tag.closes("invoke"))
        return "".join(self.taken[start:])

    def _in_block(self, invoke: str) -> str:
        return f"{self._tag('<', 'block')}\n{invoke}\n{self._tag('</', 'block')}"

    def _tag(self, bracket: str, level: Level) -> str:
        name = self.format.name(level)
        if self.format.nested:
            return f"{CALL_TOKEN}{bracket}{name}>"
        return f"{bracket}{CALL_TOKEN if self.format.mark else ''}{self.format.gap}{name}>"


class FlatFollower(_TagFollower):
    def take_value(self, tool: str, opener: Tag) -> Waiting[None]:
        tags = self.format
        is_string = opener.attributes.get("string") != "false" if tags.has_string_attribute else None
        self.begin_argument(tool, opener.attributes["name"], is_string)
        if tags.padding:
            yield from self.take(_PADDING)
        held = yield from self.take_text(tags.closer("parameter"), self._check)
        if not tags.mark:  # a grammar ends a value only at the whole of `value_ending`
            require(held.endswith(tags.padding))
            yield from self.peek(_LINE_OF_TAG)

    def _check(self, piece: re.Match[str]) -> None:
        """It may be the model's next tag, or end the call, if it has the name of one of the format's own."""
        tags = self.format
        if piece["closer"]:
            require(all(tag.level in (None, "parameter") for tag in self.finder.find(piece[0], cut_off=False)))
        elif not tags.mark:
            require(piece["opener"] not in (tags.block, *tags.other_blocks, tags.invoke, tags.parameter))


class NestedFollower(_TagFollower):
    def take_value(self, tool: str, opener: Tag) -> Waiting[None]:
        self.begin_argument(tool, opener.element, is_string=None)
        yield from self._take_element(opener, depth=1)

    def _take_element(self, opener: Tag, depth: int) -> Waiting[None]:
        require(opener.opens("parameter") and opener.exact and depth < MAX_DEPTH)
        closer = f"{CALL_TOKEN}</{opener.element}>"
        if not (yield from self.peek(_CHILD_OR_TEXT))["child"]:
            yield from self.take_text(closer, _Namesakes(opener.element).check, send=depth == 1)
            return
        while not (tag := (yield from self.next_tag())).closing:
            yield from self._take_element(tag, depth + 1)
        require(self.taken[-1].lstrip() == closer)


class _Namesakes:
    """Counts a value's own elements of its parameter's name. A closer too many may be the parameter's, unmarked."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._closer = re.compile(rf"</{re.escape(name)}(?![^\s>])")
        self._unclosed = 0

    def check(self, piece: re.Match[str]) -> None:
        if piece["opener"] == self._name and (piece["next"].isspace() or piece["next"] == ">"):
            self._unclosed += 1
        elif piece["closer"] and self._closer.match(piece[0]):
            self._unclosed -= 1
            require(self._unclosed >= 0)


def _without_doubtful_end(text: str) -> str:
    end = len(text)
    while end and (text[end - 1].isspace() or text[end - 1] in "/>"):
        end -= 1
    return text[:end]
