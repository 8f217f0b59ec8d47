"""A checkpoint's tokenizer, with control tokens kept apart from ordinary text."""

import codecs
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import tokenizers

from ktlite.errors import CheckpointError
from ktlite.family.chat.windows import WINDOW, encode_in_windows

# Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), start=256))
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Tokenizer:
    """Every added token is a control token, flagged special or not: V4 flags neither its turn markers nor `<think>`."""

    def __init__(self, library: tokenizers.Tokenizer) -> None:
        """`library` comes from `Checkpoint.tokenizer`, and is ours from here on."""
        self._full = library
        self._full.no_truncation()
        self._full.no_padding()
        self._plain = tokenizers.Tokenizer(self._full.model)
        self._plain.normalizer = self._full.normalizer
        self._plain.pre_tokenizer = self._full.pre_tokenizer
        self._byte_level = isinstance(self._full.decoder, tokenizers.decoders.ByteLevel)
        added = self._full.get_added_tokens_decoder()
        self._spellings = {token: entry.content for token, entry in added.items()}
        self.controls = {spelling: token for token, spelling in self._spellings.items()}
        vocabulary = self._full.get_vocab()
        self.size = 1 + max(vocabulary.values(), default=0)
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self._ids = list(range(self.size))
        self._before, self._after = _added_around(self._full, min(vocabulary, key=vocabulary.__getitem__, default=""))
        self._full.post_processor = None  # it would add those to every window, and trim the offsets

    def control(self, spelling: str) -> int:
        if spelling not in self.controls:
            raise CheckpointError(f"its tokenizer has no token {spelling}")
        return self.controls[spelling]

    def encode_plain(self, texts: Sequence[str]) -> list[list[int]]:
        """The spelling of a control token stays text, so that no message can forge a turn."""
        return [self.unpack(tokens) for tokens in self.encode_packed(texts)]

    def encode_packed(self, texts: Iterable[str], at_once: int = WINDOW) -> Iterator[Sequence[int]]:
        """As `encode_plain`, in four bytes a token.

        The library gets up to `at_once` characters in one call. More is faster, but takes over 100 bytes for each.
        """
        return _encode(self._plain, texts, at_once)

    def unpack(self, packed: Sequence[int]) -> list[int]:
        """Equal ids share one object and the list never grows, so that it takes 8 bytes a token instead of over 40."""
        if max(packed, default=0) >= self.size:  # a model may sample an id that only pads its vocabulary
            return list(packed)
        tokens = [0] * len(packed)
        for start in range(0, len(packed), WINDOW):
            tokens[start : start + WINDOW] = map(self._ids.__getitem__, packed[start : start + WINDOW])
        return tokens

    def encode_raw(self, text: str, add_special_tokens: bool = True, at_once: int = WINDOW) -> list[int]:
        """For a prompt whose author writes the control tokens."""
        (packed,) = _encode(self._full, [text], at_once)
        if add_special_tokens and (self._before or self._after):
            packed = array("i", chain(self._before, packed, self._after))
        return self.unpack(packed)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._full.decode(list(tokens), skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text. Nothing for an id that only pads the model's vocabulary."""
        if token in self._spellings:
            return self._spellings[token].encode()
        spelling = self._full.id_to_token(token)
        if spelling is None:
            return b""
        if self._byte_level:
            return spelling.translate(_UNPRINTABLE).encode("latin-1", "replace")
        if byte := _BYTE_FALLBACK.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        # Other decoders treat the first token of a text apart, most often by dropping its space.
        return self.decode([token, token])[len(self.decode([token])) :].encode()


class Detokenizer:
    """Turns a stream of tokens into text, holding back an unfinished UTF-8 character.

    Special tokens give no text, and neither does any token of a checkpoint without a tokenizer.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def is_silent(self, token: int) -> bool:
        return not self._bytes(token)

    def push(self, token: int) -> str:
        return self._utf8.decode(self._bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    def _bytes(self, token: int) -> bytes:
        if self._tokenizer is None or token in self._tokenizer.special:
            return b""
        return self._tokenizer.token_bytes(token)


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which JSON allows and which clients leave behind when they truncate a text."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _encode(library: tokenizers.Tokenizer, texts: Iterable[str], at_once: int) -> Iterator[Sequence[int]]:
    batch: list[str] = []
    characters = 0
    for text in map(well_formed, texts):
        if characters + len(text) > at_once:
            yield from _encode_batch(library, batch)
            batch = []
            characters = 0
        if len(text) > at_once:
            yield encode_in_windows(library, text)
        else:
            batch.append(text)
            characters += len(text)
    yield from _encode_batch(library, batch)


def _encode_batch(library: tokenizers.Tokenizer, texts: list[str]) -> list[Sequence[int]]:
    # Only the batch calls release the GIL.
    return [array("i", encoding.ids) for encoding in library.encode_batch_fast(texts, add_special_tokens=False)]


def _added_around(library: tokenizers.Tokenizer, sample: str) -> tuple[list[int], list[int]]:
    """The tokens that the library adds before and after any text, such as BOS."""
    encoding = library.encode(sample)
    own = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])
