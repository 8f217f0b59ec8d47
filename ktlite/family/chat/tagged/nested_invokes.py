"""Makes a call of an invoke whose parameters are nested elements, whichever closers are missing, misspelt or spare.

Where an element has its own closer, that says where it ends. Where it has none, the tool's schema says which of the
open elements the next one belongs to.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ktlite.family.chat.calls import SPARE_CLOSER, Call, Markup
from ktlite.family.chat.reply import CALL_TOKEN
from ktlite.family.chat.schema import Schema
from ktlite.family.chat.tagged.invokes import Invoke
from ktlite.family.chat.tagged.layout import Layout
from ktlite.family.chat.tagged.nested_tags import ITEM
from ktlite.family.chat.tagged.tags import Tag, TagFormat
from ktlite.family.chat.values import read_value

MAX_DEPTH = 64


class _Broken(Exception):
    """The call's meaning is not plain."""


@dataclass
class _Element:
    opener: int  # the index of its tag
    schema: Schema
    text: str = ""
    children: list[tuple[str, "_Element"]] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # of the children

    def add(self, name: str, opener: int) -> "_Element":
        schema = self.schema.item(len(self.children)) if self._is_item(name) else self.schema.member(name)
        child = _Element(opener, schema)
        self.children.append((name, child))
        self.names.add(name)
        return child

    def expects(self, name: str) -> bool:
        """Whether the schema has a place for one more child of that name."""
        if name == ITEM and self._is_item(name):
            return self.names <= {ITEM}
        is_object = not self.schema.types or "object" in self.schema.types
        return is_object and name not in self.names and (name in self.schema.names or not self.schema.names)

    def value(self) -> Any:
        types = self.schema.types
        if self._is_list():
            return [child.value() for _, child in self.children]
        if self.children:
            return self.members()
        if not self.text.strip() and "string" not in types:
            if "array" in types:
                return []
            if "object" in types:
                return self.members()
            if "null" in types:
                return None
        return read_value(self.text, types, is_string=None)[0]

    def members(self) -> dict[str, Any]:
        """With those that are required and left out, if they may be null: that is how the format writes it."""
        members = {name: child.value() for name, child in self.children}
        return members | dict.fromkeys(self.schema.omitted_nulls(self.names))

    def has_duplicates(self) -> bool:
        repeats_a_name = len(self.names) < len(self.children) and not self._is_list()
        return repeats_a_name or any(child.has_duplicates() for _, child in self.children)

    def _is_list(self) -> bool:
        return len(self.names) == 1 and self._is_item(min(self.names))

    def _is_item(self, name: str) -> bool:
        types = self.schema.types
        if "array" in types and "object" not in types:
            return name == ITEM or name not in self.schema.item(0).names  # a model may call its items what they are
        return name == ITEM and name not in self.schema.names and ("array" in types or not types)


class NestedInvokeReader:
    def __init__(self, tag_format: TagFormat, markup: Markup, layout: Layout) -> None:
        self._format = tag_format
        self._markup = markup
        self._layout = layout
        self._closer_of = _pair_by_name(layout)

    def read(self, first: int) -> Invoke:
        """The closers of its block are left to the caller."""
        walk = _Walk(self._format, self._markup, self._layout, self._closer_of, first)
        try:
            invoke = walk.read_exactly() if self._markup.constrained else walk.read()
        except _Broken:
            invoke = walk.invoke(None)
        if self._markup.cut_off and (invoke.call is None or invoke.call.repairs):
            # What follows may be quoted in a value that never got to close.
            return Invoke(None, len(self._layout.tags), len(self._layout.text), has_closer=False)
        return invoke


class _Walk:
    """Through the tags of one invoke."""

    def __init__(
        self, tag_format: TagFormat, markup: Markup, layout: Layout, closer_of: dict[int, int], first: int
    ) -> None:
        self._format = tag_format
        self._markup = markup
        self._layout = layout
        self._tags = layout.tags
        self._closer_of = closer_of
        self._call = Call(layout.tags[first].attributes.get("name", ""), {})
        self._root = _Element(first, markup.schema(self._call.name))
        self._open = [self._root]  # empty once the invoke has had its closer
        self._index = first + 1  # of the next tag
        self._prose_follows = layout.prose_after[first]  # before that tag, and outside any value
        self._block_closer: int | None = None  # the first since the last element

    def read(self) -> Invoke:
        opening = self._tags[self._root.opener]
        if not self._call.name:
            raise _Broken
        self._note_spelling(opening)
        if opening.self_closing:
            self._call.repairs.add("self_closing_invoke")
            self._open.clear()
        while self._index < len(self._tags) and not self._prose_follows:
            if self._is_closer(self._index):
                self._close()
            elif self._starts_member(self._index):
                self._read_member()
            else:
                break
        if self._open:
            self._call.repairs.add("unclosed_invoke")
            has_said_something = bool(self._root.children) or self._index < len(self._tags)
            if self._block_closer is None and (self._prose_follows or not has_said_something):
                raise _Broken
        elif self._prose_follows and self._markup.cut_off and self._block_closer is None:
            raise _Broken  # the closers and the prose may both be part of a value
        if len(self._root.names) < len(self._root.children) or self._root.has_duplicates():
            raise _Broken
        self._call.arguments = self._root.members()
        return self.invoke(self._call)

    def read_exactly(self) -> Invoke:
        """Under a grammar each closer ends the innermost element."""
        while self._open:
            if self._index == len(self._tags) or len(self._open) > MAX_DEPTH:
                raise _Broken
            tag = self._tags[self._index]
            if not tag.closing:
                self._open.append(self._open[-1].add(tag.attributes.get("name", ""), self._index))
            elif not (closed := self._open.pop()).children:
                closed.text = self._text_between(closed.opener, self._index)
            self._advance()
        if not self._tags[self._index - 1].closes("invoke"):
            raise _Broken
        self._call.arguments = self._root.members()
        return self.invoke(self._call)

    def invoke(self, call: Call | None) -> Invoke:
        stop = self._index if self._block_closer is None else self._block_closer
        end = self._tags[stop - 1].end if self._prose_follows and stop == self._index else self._layout.start(stop)
        return Invoke(call, stop, end, has_closer=not self._open or self._tags[self._index - 1].closing)

    def _advance(self) -> None:
        self._prose_follows = self._layout.prose_after[self._index]
        self._index += 1

    def _is_closer(self, index: int) -> bool:
        tag = self._tags[index]
        if tag.closing:
            return True
        # One that lacks its slash names an open element, and holds nothing.
        if tag.level != "parameter" or index in self._closer_of or (depth := self._depth_of(tag)) is None:
            return False
        following = self._layout.next_to(index)
        if following is None:
            return not self._layout.prose_after[index]
        if tag.element != ITEM or following.closing:
            return True
        next_item = _Element(index, self._open[depth].schema)
        return following.level != "parameter" or not next_item.expects(following.attributes.get("name", ""))

    def _depth_of(self, tag: Tag) -> int | None:
        """Of the innermost open element that has the tag's name."""
        depths = reversed(range(len(self._open)))
        return next((depth for depth in depths if self._tags[self._open[depth].opener].element == tag.element), None)

    def _close(self) -> None:
        tag = self._tags[self._index]
        depth = self._depth_of(tag)
        previous = self._tags[self._index - 1]
        if depth is not None:
            if depth < len(self._open) - 1:
                self._call.repairs.add("unclosed_parameter")
            self._note_spelling(tag, as_closer=True)
            del self._open[depth:]
        elif tag.level == "block":
            if self._block_closer is None:
                self._block_closer = self._index
        elif not self._open or (previous.closing and previous.element == tag.element):
            if not self._markup.cut_off:
                self._call.repairs.add(SPARE_CLOSER)
        else:
            self._call.repairs.add("misspelt_closer")
            del self._open[0 if tag.level == "invoke" else -1 :]
        self._advance()

    def _note_spelling(self, tag: Tag, as_closer: bool = False) -> None:
        # A name that only resembles the block's or the invoke's makes a closer inexact.
        is_well_spelt = tag.exact or (tag.closing and self._text_of(tag) == f"{CALL_TOKEN}</{tag.element}>")
        if as_closer and not (is_well_spelt and tag.closing):
            self._call.repairs.add("misspelt_closer")
        elif not is_well_spelt:
            self._call.repairs.add("misspelt_opener")

    def _starts_member(self, index: int) -> bool:
        tag = self._tags[index]
        name = tag.attributes.get("name", "")
        if tag.closing or tag.level == "invoke":
            return False
        if not self._open or self._block_closer is not None:  # it may be another call's, whose opener is mangled
            return name in self._root.schema.names and name not in self._root.names
        return tag.level == "parameter" or name in self._open[-1].schema.names

    def _read_member(self) -> None:
        tag = self._tags[self._index]
        if "name" not in tag.attributes or len(self._open) > MAX_DEPTH:
            raise _Broken
        if not self._open or self._block_closer is not None:
            self._call.repairs.add("misplaced_closer")
            self._open = self._open or [self._root]
            self._block_closer = None
        self._note_spelling(tag)
        self._return_to_parent(tag.attributes["name"])
        element = self._open[-1].add(tag.attributes["name"], self._index)
        self._advance()
        if not tag.self_closing:
            self._open.append(element)
            if not self._has_children(element):
                self._read_text(element)

    def _return_to_parent(self, name: str) -> None:
        """Closes the elements that lack a closer and have no place for this name."""
        while len(self._open) > 1 and not self._open[-1].expects(name) and self._open[-1].opener not in self._closer_of:
            self._call.repairs.add("unclosed_parameter")
            self._open.pop()
        # A name that the schema lacks is passed on, unless a slip may have put it in the wrong element.
        was_nested = any(child.children for _, child in self._open[-1].children[-1:])
        if was_nested and not self._open[-1].expects(name) and self._call.repairs - {SPARE_CLOSER}:
            raise _Broken

    def _has_children(self, element: _Element) -> bool:
        types = element.schema.types
        if self._prose_follows or self._index == len(self._tags) or (types and types.isdisjoint({"array", "object"})):
            return False
        if self._is_closer(self._index) or not self._starts_member(self._index):
            return False
        return element.opener in self._closer_of or element.expects(self._tags[self._index].attributes.get("name", ""))

    def _read_text(self, element: _Element) -> None:
        """Goes past the element's closer too, if it has one."""
        self._index = self._end_of_text(element)
        self._prose_follows = False
        if self._index == len(self._tags):
            raise _Broken  # the reply stopped in the middle of a value
        element.text = self._text_between(element.opener, self._index)
        tag = self._tags[self._index]
        depth = self._depth_of(tag)
        is_own = depth == len(self._open) - 1 or (depth is None and tag.level == "parameter")
        if is_own and self._is_closer(self._index):
            if depth is None:
                self._call.repairs.add("misspelt_closer")
            self._note_spelling(tag, as_closer=True)
            self._advance()
        else:
            self._call.repairs.add("unclosed_parameter")
            if tag.level == "block" or tag.opens("invoke"):
                element.text = element.text.removesuffix("\n")  # it would have followed the invoke's closer
        self._open.pop()

    def _end_of_text(self, element: _Element) -> int:
        """The next tag, unless the text quotes it and has its own closer later."""
        closer = self._closer_of.get(element.opener)
        if closer is None or closer == self._index:
            return self._index
        tag = self._tags[self._index]
        if tag.closing:
            return closer if self._layout.prose_after[self._index] else self._index
        name = tag.attributes.get("name", "")
        parent = self._open[-2]
        is_sibling = tag.level == "parameter" and name in parent.schema.names and parent.expects(name)
        return self._index if is_sibling else closer

    def _text_between(self, opener: int, stop: int) -> str:
        text = self._layout.text[self._tags[opener].end : self._layout.start(stop)]
        return text.replace(CALL_TOKEN, self._format.mark)

    def _text_of(self, tag: Tag) -> str:
        return self._layout.text[tag.start : tag.end]


def _pair_by_name(layout: Layout) -> dict[int, int]:
    """Maps an opener to the closer of its name, unless that only doubles the closer before it."""
    closer_of: dict[int, int] = {}
    unclosed: defaultdict[str, list[int]] = defaultdict(list)
    doubtful: dict[str, int] = {}  # by name, an opener whose closer may be quoted, since prose follows it
    invoke = 0  # the latest
    for index, tag in enumerate(layout.tags):
        if tag.opens("invoke"):
            invoke = index
        if not tag.closing:
            if not tag.self_closing:
                unclosed[tag.element].append(index)
            continue
        opener = unclosed[tag.element].pop() if unclosed[tag.element] else doubtful.get(tag.element)
        doubtful.pop(tag.element, None)
        if opener is None:
            continue
        is_doubled = layout.follows_closer(index) and layout.tags[index - 1].element == tag.element
        may_hold_its_namesake = opener > invoke and tag.element != ITEM and not layout.prose_after[opener]
        if is_doubled and not may_hold_its_namesake:
            continue
        closer_of[opener] = index
        if layout.prose_after[index]:
            doubtful[tag.element] = opener
    return closer_of
