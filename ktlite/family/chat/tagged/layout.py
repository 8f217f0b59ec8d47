"""How a text's tags stand to each other, worked out once so that reading stays linear."""

import re
from collections import Counter

from ktlite.family.chat.tagged.tags import Level, Tag

_SPACE = re.compile(r"\s*")
_BLANKS = re.compile(r"[^\S\n]*")


class Layout:
    """Tags are named by their indices. A *run* is a series of closers with only white space between them."""

    def __init__(self, text: str, tags: list[Tag]) -> None:
        self.text = text
        self.tags = tags
        self.prose_after = [_skip(_SPACE, text, tag.end) < self.start(index + 1) for index, tag in enumerate(tags)]
        self.closer_of = self._pair()
        self.value_closer_ahead = self._find_value_closers()

    def start(self, index: int) -> int:
        return self.tags[index].start if index < len(self.tags) else len(self.text)

    def next_to(self, index: int) -> Tag | None:
        """The tag that follows with no prose between."""
        return None if self.prose_after[index] or index + 1 == len(self.tags) else self.tags[index + 1]

    def run_after(self, index: int) -> range:
        stop = index + 1
        while (tag := self.next_to(stop - 1)) and tag.closing:
            stop += 1
        return range(index + 1, stop)

    def run_from(self, index: int) -> range:
        """Empty if the tag is an opener."""
        return range(index, self.run_after(index).stop if self.tags[index].closing else index)

    def follows_closer(self, index: int) -> bool:
        return self.tags[index - 1].closing and not self.prose_after[index - 1]

    def starts_line(self, index: int) -> bool:
        before = self.text[self.tags[index - 1].end if index else 0 : self.tags[index].start]
        return before.rstrip(" \t").endswith("\n")

    def _pair(self) -> dict[int, int]:
        """Maps an opener to its exact closer. Pairs nest, because a value may quote markup."""
        closer_of: dict[int, int] = {}
        unclosed: list[int] = []
        counts: Counter[Level | None] = Counter()
        for index, tag in enumerate(self.tags):
            if not tag.closing and not tag.self_closing:
                unclosed.append(index)
                counts[tag.level] += 1
            elif tag.closing and tag.exact and counts[tag.level] and self._may_close(index, unclosed):
                while self.tags[unclosed[-1]].level != tag.level:
                    counts[self.tags[unclosed.pop()].level] -= 1
                closer_of[unclosed.pop()] = index
                counts[tag.level] -= 1
        return closer_of

    def _may_close(self, index: int, unclosed: list[int]) -> bool:
        closer = self.tags[index]
        innermost = unclosed[-1]
        matches = self.tags[innermost].level == closer.level
        after = _skip(_BLANKS, self.text, closer.end)
        if after < self.start(index + 1) and self.text[after] != "\n" and not self.starts_line(index):
            # In the middle of a sentence it can only belong to an opener that is quoted too.
            in_value = len(unclosed) > 1 and self.tags[unclosed[-2]].level == "parameter"
            return matches and (in_value or not self.starts_line(innermost))
        if matches or closer.level != "parameter":
            return True
        # A value ends in an unfinished invoke, or this closer is spare. Only the first leaves the call well-formed.
        following = self.next_to(index)
        return following is not None and following.closes("invoke")

    def _find_value_closers(self) -> list[int | None]:
        """For each index, the next closer that could end a value, past whole elements but no open one."""
        ahead: list[int | None] = [None] * (len(self.tags) + 1)
        for index in reversed(range(len(self.tags))):
            tag = self.tags[index]
            if tag.closes("parameter") and not self.prose_after[index]:
                ahead[index] = index
            elif index in self.closer_of:
                ahead[index] = ahead[self.closer_of[index] + 1]
            elif not tag.opens("parameter"):
                ahead[index] = ahead[index + 1]
        return ahead


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position
