"""Tokenizes a long text a window at a time, because the library takes over 100 bytes for each byte of its input.

The result is the library's own for the whole text. Each window starts inside the one before, and the two are joined
only where they give the same tokens at the same places. That holds inside a word too: a BPE sequence is the right one
if each pair of neighbours in it is.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Sequence

import tokenizers

WINDOW = 1 << 14  # characters

# How far before a window's end the next one starts, and the stretch in which both must agree.
_OVERLAP = 1536
_SEAM_START = 1280
_SEAM_END = 512

_HEAD = 32  # characters that stand in for the beginning of a word which is longer than this
_NOT_BLANK = re.compile(r"[\S\r\n\x1c-\x1f]|\Z")  # the library does not count \x1c to \x1f as space


def encode_in_windows(library: tokenizers.Tokenizer, text: str) -> Sequence[int]:
    """`library` has no post-processor, which would move the tokens' offsets."""
    source = _Source(library, text)
    tokens = array("i")
    window = _Window(source, "", 0, WINDOW)
    taken_to = 0
    while window.end < len(text):
        if following := window.following():
            seam = window.end - _SEAM_START
            tokens.extend(window.ids[taken_to : window.token_at(seam)])
            taken_to = following.token_at(seam)
            window = following
        else:
            window = window.doubled()
    tokens.extend(window.ids[taken_to:])
    return tokens


class _Source:
    def __init__(self, library: tokenizers.Tokenizer, text: str) -> None:
        self.library = library
        self.text = text
        self._blanks = range(0)  # the latest run that was searched, so that a long one is searched once

    def after_blanks(self, position: int) -> str:
        """Whether a line break follows decides how blanks are split into words, however many there are."""
        if position not in self._blanks and (found := _NOT_BLANK.search(self.text, position)):
            self._blanks = range(position, found.start())
        return self.text[self._blanks.stop : self._blanks.stop + 1]


class _Window:
    """The tokens of `text[start:end]`. Inside a word, `head` goes first, so that it is split like the word."""

    def __init__(self, source: _Source, head: str, start: int, end: int) -> None:
        self._source = source
        self._head = head
        self._start = start
        self.end = min(end, len(source.text))
        self._text = head + source.text[start : self.end] + source.after_blanks(self.end)
        # Only the batch calls release the GIL.
        (self._encoding,) = source.library.encode_batch([self._text], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def token_at(self, position: int) -> int:
        """The index of the first token that starts at or after a position of the whole text."""
        return bisect_left(range(len(self.ids)), position, key=self._position)

    def doubled(self) -> "_Window":
        return _Window(self._source, self._head, self._start, 2 * self.end - self._start)

    def following(self) -> "_Window | None":
        """None if it does not agree with this one."""
        seam = self._seam(self.end)
        if not seam:
            return None
        token = self.token_at(self.end - _OVERLAP)
        words = self._encoding.word_ids
        first_of_word = words.index(words[token])
        if self._position(token) - self._position(first_of_word) <= _HEAD:
            start = self._position(first_of_word)
            head = ""
        else:
            start = self._position(token)
            head = self._whole_tokens(first_of_word, _HEAD)
        following = _Window(self._source, head, start, start + WINDOW)
        if head and following._seam(self.end) != seam:
            # The head has merged with a repeated character, which shifts every token after it. A longer head, which
            # includes that merge, leaves them in place.
            following = _Window(self._source, following._whole_tokens(0, len(head) + _HEAD), start, start + WINDOW)
        return following if following._seam(self.end) == seam else None

    def _seam(self, end: int) -> list[tuple[int, int]]:
        """The ids and positions of the tokens on which the window that has this end and the next must agree."""
        tokens = range(self.token_at(end - _SEAM_START), self.token_at(end - _SEAM_END))
        return [(self.ids[token], self._position(token)) for token in tokens]

    def _whole_tokens(self, first: int, at_least: int) -> str:
        """The text from a token on, up to the first boundary between tokens that is that many characters away."""
        after = self.token_at(self._position(first) + at_least)
        return self._text[self._offset(first) : self._offset(after)]

    def _position(self, token: int) -> int:
        return self._start - len(self._head) + self._offset(token)

    def _offset(self, token: int) -> int:
        start, _ = self._encoding.token_to_chars(token) or (len(self._text), 0)
        return start
