"""Tokenizes a prompt segment by segment, so that an agent's next turn pays only for its new text."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from itertools import groupby

from ktlite.family.chat.chat_format import Segment
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.frontend.bounded_cache import BoundedCache
from ktlite.server.backend import ContextOverflow

CACHE_BYTES = 128 << 20  # about ten million tokens with their text

_SLICE = 1 << 16
_SUSPECT_CHARACTERS_PER_TOKEN = 10


class PieceEncoder:
    def __init__(self, tokenizer: Tokenizer, cache_bytes: int = CACHE_BYTES) -> None:
        self._tokenizer = tokenizer
        self._cache: BoundedCache[str, Sequence[int]] = BoundedCache(cache_bytes)

    def encode(self, segments: Iterable[Segment]) -> list[int]:
        merged = _merge_texts(segments)
        known = {segment: self._cache.get(segment) for segment in merged if isinstance(segment, str)}
        new = [text for text, ids in known.items() if ids is None]
        for text, ids in zip(new, self._tokenizer.encode_plain(new), strict=True):
            known[text] = packed = array("i", ids)
            self._cache.add(text, packed, sys.getsizeof(text) + sys.getsizeof(packed))
        tokens: list[int] = []
        for segment in merged:
            if isinstance(segment, int):
                tokens.append(segment)
            else:
                tokens += (known[segment] or ()) if isinstance(segment, str) else segment
        return tokens


def refuse_huge(tokenizer: Tokenizer, segments: Iterable[Segment], max_model_len: int) -> None:
    """Refuses text that is far too long from a sample of it, since counting all would take seconds and gigabytes.

    The count in the error is then an estimate. A prompt that passes here may still be too long.
    """
    texts = [segment for segment in segments if isinstance(segment, str)]
    if sum(map(len, texts)) <= max(_SUSPECT_CHARACTERS_PER_TOKEN * max_model_len, 4 * _SLICE):
        return
    text = "".join(texts)
    count = 0
    for end in range(_SLICE, len(text), _SLICE):
        count += len(tokenizer.encode_plain([text[end - _SLICE : end]])[0])
        if count > 1.25 * max_model_len:  # far more than the joins and cuts can have added
            raise ContextOverflow(count * len(text) // end, max_model_len)


def _merge_texts(segments: Iterable[Segment]) -> list[Segment]:
    merged: list[Segment] = []
    for are_texts, run in groupby(segments, lambda segment: isinstance(segment, str)):
        if are_texts:
            merged.append("".join(map(str, run)))
        else:
            merged += run
    return merged
