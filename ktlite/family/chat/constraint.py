"""Holds sampling to an llguidance grammar."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from functools import cached_property, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from ktlite.checkpoint import Checkpoint
from ktlite.errors import CheckpointError
from ktlite.family.chat.tokenizer import Tokenizer

STACK_BYTES = 64 << 20  # for a thread that compiles grammars, which llguidance does by recursion

# The work that one token's mask may take. A grammar that has passed its trial stays far below it.
_ITEMS_IN_ROW = 500_000
_ITEMS_IN_STEP = 5_000_000
_LEXER_FUEL_IN_STEP = 6_400_000

_LEXER_STATES = 250_000  # beside one for each byte of the reply so far, which a counting pattern needs to follow it
# Only a mask refills the lexer's fuel, so following a whole reply is paid from the fuel for compiling.
_FUEL_TO_FOLLOW = 1 << 40
_TOKENS_TO_CATCH_UP = 16  # for a spare matcher in one step: at most about 2 ms

# An ambiguous grammar gets slower with every token, and all streams wait for its masks. So a reply may use this much
# processor time for a token on average, and save up for a few costly ones.
_SECONDS_PER_TOKEN = 0.05
_MOST_SAVED_SECONDS = 2.0

_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): ")  # which is ours, and tells the client nothing


class GrammarError(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The reply's grammar cannot be followed: {cause}")
        self.cause = cause


class _Spare:
    """A reply's next matcher. It follows the reply step by step, since all streams would wait for a whole replay."""

    def __init__(self, compiler: Executor, new_matcher: Callable[[Sequence[int]], LLMatcher]) -> None:
        self._compiler = compiler
        self._new_matcher = new_matcher
        self._compiled = compiler.submit(new_matcher, ())
        self._followed = 0  # tokens

    def follow(self, tokens: Sequence[int]) -> None:
        if self._compiled.done():
            unseen = list(tokens[self._followed : self._followed + _TOKENS_TO_CATCH_UP])
            self._compiled.result().consume_tokens(unseen)
            self._followed += len(unseen)

    def take(self, tokens: Sequence[int]) -> LLMatcher:
        """It has consumed all the tokens, and another takes its place."""
        matcher = self._compiled.result()
        self._compiled = self._compiler.submit(self._new_matcher, tuple(tokens))
        matcher.consume_tokens(list(tokens[self._followed :]))
        self._followed = 0
        return matcher


class Constraint:
    """One reply's place in its grammar. Its steps raise `GrammarError` once the grammar cannot go on."""

    def __init__(
        self,
        matcher: LLMatcher,
        new_matcher: Callable[[Sequence[int]], LLMatcher],
        stop_tokens: Iterable[int],
        vocab_size: int,
    ) -> None:
        """`new_matcher` makes another at the grammar's start, with room to follow the given tokens."""
        self._new_matcher = new_matcher
        self._matcher = matcher
        self._spare: _Spare | None = None
        self._stop_tokens = frozenset(stop_tokens)
        self._vocab_size = vocab_size
        self._mask = np.zeros((1, vocab_size // 32 + 1), np.int32)  # with room for llguidance's own end token
        self._accepted: list[int] = []
        self._renewed_at = 0  # how many were accepted when the matcher was last replaced
        self._saved_seconds = _MOST_SAVED_SECONDS
        self._check()

    def keep_spare(self, compiler: Executor) -> None:
        """From now on `compiler` has the next matcher ready, so that the caller of the other methods compiles none."""
        self._spare = _Spare(compiler, self._new_matcher)

    def fill_mask(self, out: NDArray[np.int32]) -> None:
        """Sets bit `t % 32` of `out[t // 32]` if token `t` may come next."""
        self._saved_seconds = min(self._saved_seconds + _SECONDS_PER_TOKEN, _MOST_SAVED_SECONDS)
        if self._saved_seconds < 0:
            raise GrammarError("it is so ambiguous that each token takes too long")
        started = time.thread_time()
        self._run(lambda matcher: fill_next_token_bitmask(matcher, self._mask))
        self._saved_seconds -= time.thread_time() - started
        bits = self._mask[0].view(np.uint32)
        _set_bit(bits, self._vocab_size, False)
        may_end = self._matcher.is_accepting()
        for token in self._stop_tokens:
            _set_bit(bits, token, may_end)
        out[:] = self._mask[0, : len(out)]

    def accept(self, token: int) -> None:
        if token not in self._stop_tokens:
            self._run(lambda matcher: matcher.consume_token(token))
            self._accepted.append(token)
            if self._spare:
                self._spare.follow(self._accepted)

    def _run(self, step: Callable[[LLMatcher], object]) -> None:
        step(self._matcher)
        # A lexer keeps the states of every token that it has tried, so a long reply under a counting pattern can fill
        # its table. Copies of a matcher share that table, but a new one that only follows the reply has room.
        # If the table fills while a token is consumed, the error blames the token, so any error gets the second try.
        if self._matcher.is_error():
            self._renew_matcher()
            step(self._matcher)
        self._check()

    def _renew_matcher(self) -> None:
        """A long reply takes more time to follow than can be saved up, so all tokens since the last time pay for it."""
        started = time.thread_time()
        if self._spare:
            self._matcher = self._spare.take(self._accepted)
        else:
            self._matcher = self._new_matcher(self._accepted)
            self._matcher.consume_tokens(self._accepted)
        earned = _SECONDS_PER_TOKEN * (len(self._accepted) - self._renewed_at)
        self._saved_seconds += min(time.thread_time() - started, earned)
        self._renewed_at = len(self._accepted)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(_cause(self._matcher.get_error()))


class Constraints:
    """Starts constraints for one checkpoint. The first start indexes the vocabulary, which takes a second or two."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, share_of_limits: float = 1.0) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._limits = partial(
            LLParserLimits,
            max_items_in_row=int(_ITEMS_IN_ROW * share_of_limits),
            step_max_items=int(_ITEMS_IN_STEP * share_of_limits),
            step_lexer_fuel=int(_LEXER_FUEL_IN_STEP * share_of_limits),
            max_lexer_states=_LEXER_STATES,
            verbose_errors=False,  # they quote the reply so far, and errors are logged
        )

    def start(self, grammar: str, stop_tokens: Iterable[int]) -> Constraint:
        matcher = LLMatcher(self._index, grammar, log_level=0, limits=self._limits())
        return Constraint(matcher, partial(self._new_matcher, grammar), stop_tokens, self._vocab_size)

    def _new_matcher(self, grammar: str, tokens: Sequence[int]) -> LLMatcher:
        """For a grammar that has compiled within the usual fuel."""
        states = _LEXER_STATES + len(self._index.decode_bytes(list(tokens)))
        limits = self._limits(max_lexer_states=states, initial_lexer_fuel=_FUEL_TO_FOLLOW)
        return LLMatcher(self._index, grammar, log_level=0, limits=limits)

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


def _cause(message: str) -> str:
    """Without the lines that quote the grammar. A regex's error has its cause after those."""
    first, *rest = _PLACE_IN_GRAMMAR.sub("", message).split("\n")
    if first == "NoExtensionBias":
        return "it reaches a point from which no text can go on"
    details = [line.removeprefix("error: ")[:150] for line in rest if line.startswith("error: ")]
    return " ".join([first[:200], *details[:1]])
