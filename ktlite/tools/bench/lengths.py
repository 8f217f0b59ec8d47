"""Cutting text to a length in the server's tokens."""

from collections.abc import Callable

from msgspec import Struct

from ktlite.errors import KtliteError
from ktlite.llm.remote import Remote

_MOST_TRIES = 30
_MOST_CHARACTERS_PER_TOKEN = 32  # some tokenizers make one token of any run that they do not know
_ONE_TOKEN = " a"


class _Tokens(Struct):
    tokens: list[int]


class Tokenizer:
    """The server's /tokenize, which the OpenAI API lacks but ktlite, vLLM, SGLang and llama.cpp have."""

    def __init__(self, server: Remote, model: str, field: str) -> None:
        self._server = server
        self._model = model
        self._field = field

    @classmethod
    def find(cls, server: Remote, model: str) -> "Tokenizer | None":
        for field in ("prompt", "content"):  # the second is llama.cpp's name for the text
            tokenizer = cls(server, model, field)
            try:
                if tokenizer.count("two words") > 0:
                    return tokenizer
            except KtliteError:
                continue
        return None

    def count(self, text: str) -> int:
        """Without the tokens that begin every prompt."""
        body = {"model": self._model, self._field: text, "add_special_tokens": False}
        return len(self._server.post("/tokenize", body, _Tokens).tokens)


def cut(text_of: Callable[[int], str], size: int, tokens: int, count: Callable[[str], int]) -> str:
    """A text of exactly `tokens`, unless even `text_of(0)` has more. `size` is a first guess at its characters."""
    too_short = 0
    too_long = _MOST_CHARACTERS_PER_TOKEN * tokens
    for _ in range(_MOST_TRIES):
        if size >= too_long:
            size = (too_short + too_long) // 2
        counted = count(text_of(size))
        if counted == tokens:
            return text_of(size)
        if counted < tokens:
            too_short = size
        else:
            too_long = size
        if too_long - too_short <= 1:
            break
        size = max(round(size * tokens / max(counted, 1)), too_short + 1)
    # No size gives the length, as when one character takes several tokens.
    text = text_of(too_short)
    return text + _ONE_TOKEN * (tokens - count(text))
