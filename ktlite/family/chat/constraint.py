"""Holds sampling to an llguidance grammar."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.chat.tokenizer import Tokenizer


def _limits() -> LLParserLimits:
    # Verbose errors quote the reply so far, and errors are logged.
    return LLParserLimits(verbose_errors=False)


def grammar_error(grammar: str) -> str:
    """Why a grammar cannot be enforced, or nothing if it can."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_limits())
    return _first_line(messages[0]) if failed else ""


class Constraint:
    """One reply's place in its grammar. Both methods raise ValueError once the grammar cannot go on."""

    def __init__(self, matcher: LLMatcher, stop_tokens: Iterable[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._stop_tokens = frozenset(stop_tokens)
        self._vocab_size = vocab_size
        self._mask = np.zeros((1, vocab_size // 32 + 1), np.int32)  # with room for llguidance's own end token
        self._check()

    def fill_mask(self, out: NDArray[np.int32]) -> None:
        """Sets bit `t % 32` of `out[t // 32]` if token `t` may come next."""
        fill_next_token_bitmask(self._matcher, self._mask)
        self._check()
        bits = self._mask[0].view(np.uint32)
        _set_bit(bits, self._vocab_size, False)
        may_end = self._matcher.is_accepting()
        for token in self._stop_tokens:
            _set_bit(bits, token, may_end)
        out[:] = self._mask[0, : len(out)]

    def accept(self, token: int) -> None:
        if token not in self._stop_tokens:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"The reply's grammar cannot be followed: {_first_line(self._matcher.get_error())}")


class Constraints:
    """Starts constraints for one checkpoint. The first start indexes the vocabulary, which takes a second or two."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size

    def start(self, grammar: str, stop_tokens: Iterable[int]) -> Constraint:
        matcher = LLMatcher(self._index, grammar, log_level=0, limits=_limits())
        return Constraint(matcher, stop_tokens, self._vocab_size)

    @cached_property
    def _index(self) -> LLTokenizer:
        try:
            library = self._checkpoint.tokenizer()
        except CheckpointError as error:
            raise ValueError(f"A grammar needs the checkpoint's tokenizer: {error}") from None
        if library is None:
            raise ValueError("A grammar needs a tokenizer, and the checkpoint has none")
        return LLTokenizer(TokenizerWrapper(_Vocabulary(Tokenizer(library), self._vocab_size)))


class _Vocabulary:
    """Our tokenizer as llguidance wants it, so that a control token matches only where a grammar names its id.

    Requests differ in their stop tokens, so llguidance gets an end token of its own, just past the vocabulary.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*map(tokenizer.token_bytes, range(size)), b"<end of grammar>"]
        self.eos_token_id = size
        self.special_token_ids = [*(token for token in tokenizer.controls.values() if token < size), size]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("expected text")  # llguidance probes with bytes, and passes text if they are refused
        return self._tokenizer.encode_plain([text])[0]


def _set_bit(bits: NDArray[np.uint32], index: int, value: bool) -> None:
    word, bit = divmod(index, 32)
    if value:
        bits[word] |= np.uint32(1 << bit)
    else:
        bits[word] &= ~np.uint32(1 << bit)


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:300]
