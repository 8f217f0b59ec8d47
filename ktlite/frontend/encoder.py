"""Tokenizes a prompt segment by segment, so that an agent's next turn pays only for its new text."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

from ktlite.family.chat.chat_format import Segment
from ktlite.family.chat.tokenizer import Tokenizer
from ktlite.family.chat.windows import WINDOW
from ktlite.frontend.bounded_cache import BoundedCache
from ktlite.server.backend import ContextOverflow

CACHE_BYTES = 128 << 20  # about ten million tokens with their text

_BATCH = 1024  # segments

# A short text's entry is many times its own size, so one prompt adds only so many. Its next turn adds more.
_SHORT_CHARACTERS = 256
_SHORT_TEXTS_PER_PROMPT = 4096

_SAMPLE_CHARACTERS = 1 << 16
_SUSPECT_CHARACTERS_PER_TOKEN = 10


class SegmentEncoder:
    def __init__(self, tokenizer: Tokenizer, cache_bytes: int = CACHE_BYTES) -> None:
        self._tokenizer = tokenizer
        self._cache: BoundedCache[str, Sequence[int]] = BoundedCache(cache_bytes)

    def encode(self, segments: Iterable[Segment], at_once: int = WINDOW) -> list[int]:
        """`at_once` is as for `Tokenizer.encode_packed`."""
        tokens = array("i")
        short_texts = 0
        merged = _merge_texts(segments)
        while batch := list(islice(merged, _BATCH)):
            known = {segment: self._cache.get(segment) for segment in batch if isinstance(segment, str)}
            new = [text for text, ids in known.items() if ids is None]
            for text, ids in zip(new, self._tokenizer.encode_packed(new, at_once), strict=True):
                known[text] = ids
                if len(text) < _SHORT_CHARACTERS:
                    short_texts += 1
                    if short_texts > _SHORT_TEXTS_PER_PROMPT:
                        continue
                self._cache.add(text, ids, sys.getsizeof(text) + sys.getsizeof(ids))
            for segment in batch:
                if isinstance(segment, int):
                    tokens.append(segment)
                else:
                    tokens.extend((known[segment] or ()) if isinstance(segment, str) else segment)
        return self._tokenizer.unpack(tokens)


def refuse_huge(tokenizer: Tokenizer, segments: Iterable[Segment], max_model_len: int) -> None:
    """Refuses text that is far too long from a sample of it, since counting all would take many seconds.

    The count in the error is then an estimate. A prompt that passes here may still be too long.
    """
    texts = [segment for segment in segments if isinstance(segment, str)]
    if sum(map(len, texts)) <= max(_SUSPECT_CHARACTERS_PER_TOKEN * max_model_len, 4 * _SAMPLE_CHARACTERS):
        return
    text = "".join(texts)
    count = 0
    for end in range(_SAMPLE_CHARACTERS, len(text), _SAMPLE_CHARACTERS):
        count += len(tokenizer.encode_plain([text[end - _SAMPLE_CHARACTERS : end]])[0])
        if count > 1.25 * max_model_len:  # far more than the joins and cuts can have added
            raise ContextOverflow(count * len(text) // end, max_model_len)


def _merge_texts(segments: Iterable[Segment]) -> Iterator[Segment]:
    for are_texts, run in groupby(segments, lambda segment: isinstance(segment, str)):
        if are_texts:
            yield "".join(map(str, run))
        else:
            yield from run
