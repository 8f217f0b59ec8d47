"""Prompts of a wanted length that no prefix cache has seen. Runs differ only in each prompt's first few tokens."""

import random
import secrets
import sysconfig
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple, Protocol

from ktlite.errors import KtliteError
from ktlite.family.synthetic import FIRST_WORD
from ktlite.tools.bench.lengths import Tokenizer, cut
from ktlite.tools.bench.timing import Timed
from ktlite.tools.synthetic.description import vocabularies

Probe = Callable[[str, int], Timed]  # takes a prompt, and how many tokens to add

_FRESH_WORDS = 3
_FEWEST_FILLER_WORDS = 64
_SAMPLES = 20
_SAMPLE_CHARACTERS = 100
_USUAL_CHARACTERS_PER_TOKEN = 4


class Turns(NamedTuple):
    """The sizes of an agent's conversation, in tokens."""

    context: int  # of the opening prompt
    number: int
    added: int  # by each turn
    reply: int


class Prompts(Protocol):
    kind: str

    def make(self, length: int, new_tokens: int) -> str: ...

    def script(self, turns: Turns) -> list[str]:
        """An agent's opening prompt, and what each turn adds. No reply can be copied from what comes before it."""

    def quote(self, reply: str) -> str:
        """The reply as the next prompt holds it."""

    def check(self, prompt: str, reply: str) -> None:
        """Raises KtliteError if the reply is known to be wrong."""


class Counting:
    """For a synthetic checkpoint. Counting replays its routing, and shows that the engine did the work."""

    kind = "counting"

    def __init__(self, vocabulary: int, overhead: int = 0) -> None:
        """`overhead` is the number of tokens that the server adds to a prompt."""
        self._words = range(FIRST_WORD, vocabulary)
        self._overhead = overhead
        self._random = random.Random(0)

    @classmethod
    def detect(cls, probe: Probe) -> "Counting | None":
        for vocabulary in vocabularies():
            prompt = f" w{vocabulary - 5}"
            reply = probe(prompt, 4)
            counting = cls(vocabulary, (reply.prompt_tokens or 1) - 1)
            if len(reply.text.split()) >= 3 and counting._is_right(prompt, reply.text):
                return counting
        return None

    def make(self, length: int, new_tokens: int) -> str:
        length = max(length - self._overhead, 1)
        last = self._random.randrange(max(len(self._words) - new_tokens, 1))
        fresh = [secrets.choice(self._words) for _ in range(min(_FRESH_WORDS, length - 1))]
        run = [self._words[(last - back) % len(self._words)] for back in reversed(range(length - len(fresh)))]
        return _spell(fresh + run)

    def script(self, turns: Turns) -> list[str]:
        """A run of words is kept for the replies. Each turn counts through the others, and ends on its reply's cue."""
        kept = turns.number * (turns.reply + 1)
        spare = len(self._words) - kept
        if spare < _FEWEST_FILLER_WORDS:
            raise KtliteError(
                f"This checkpoint's {len(self._words)} words are too few for {turns.number} replies of {turns.reply} "
                "that repeat none. Ask for fewer --turns or --new-tokens."
            )
        first = self._random.randrange(spare)
        cues = self._words[first : first + kept : turns.reply + 1]
        others = [*self._words[first + kept :], *self._words[:first]]
        filler = cycle(others)
        length = max(turns.context - self._overhead, 1)
        fresh = [secrets.choice(others) for _ in range(min(_FRESH_WORDS, length))]
        opening = _spell([*fresh, *islice(filler, length - len(fresh))])
        return [opening, *(_spell([*islice(filler, turns.added - 1), cue]) for cue in cues)]

    def quote(self, reply: str) -> str:
        return "".join(f" {word}" for word in reply.split())

    def check(self, prompt: str, reply: str) -> None:
        if not self._is_right(prompt, reply):
            raise KtliteError(f"Wrong output: {prompt[-20:]!r} went on {reply[:80]!r}.")

    def _is_right(self, prompt: str, reply: str) -> bool:
        first = int(prompt.rpartition("w")[2]) + 1
        words = reply.split()[: self._words.stop - first]
        return bool(words) and words == [f"w{first + place}" for place in range(len(words))]


def _spell(tokens: Iterable[int]) -> str:
    return "".join(f" w{token}" for token in tokens)  # in GGUF the space is part of the word


class Prose:
    """Passages of a text, on which a real model routes as on real work. Without a tokenizer, lengths are estimates."""

    kind = "prose"

    def __init__(self, probe: Probe, tokenizer: Tokenizer | None, text: str) -> None:
        self._text = text
        self._tokenizer = tokenizer
        self._random = random.Random(0)
        # The server's own counts give what it adds to every prompt, such as a chat template, and how dense the text is.
        salt = _salt().rstrip()
        sample = " ".join(self._passage(self._anywhere(), _SAMPLE_CHARACTERS) for _ in range(_SAMPLES))
        salted_tokens = probe(salt, 1).prompt_tokens or 0
        if tokenizer:
            self._overhead = max(salted_tokens - tokenizer.count(salt), 0)
            sample_tokens = tokenizer.count(sample)
        else:
            self._overhead = salted_tokens
            sample_tokens = (probe(_salt() + sample, 1).prompt_tokens or 0) - salted_tokens
        self._characters_per_token = len(sample) / sample_tokens if sample_tokens > 0 else _USUAL_CHARACTERS_PER_TOKEN

    def make(self, length: int, new_tokens: int) -> str:
        return self._fitted(_salt(), self._anywhere(), length - self._overhead)

    def script(self, turns: Turns) -> list[str]:
        start = self._anywhere()
        script = [self._fitted(_salt(), start, turns.context - self._overhead)]
        for _ in range(turns.number):
            script.append(self._fitted("\n\n", start + sum(map(len, script)), turns.added))
        if (needed := sum(map(len, script))) > len(self._text):
            raise KtliteError(
                f"The text has {len(self._text):,} characters, and a conversation that repeats none needs {needed:,}. "
                "Give a longer --text, or a shorter --context."
            )
        return script

    def quote(self, reply: str) -> str:
        return reply

    def check(self, prompt: str, reply: str) -> None:
        """Nobody knows what is right."""

    def _fitted(self, opening: str, start: int, tokens: int) -> str:
        def text_of(size: int) -> str:
            return (opening + self._passage(start, size)).rstrip()  # as chat templates do

        tokens = max(tokens, 1)
        size = round(tokens * self._characters_per_token)
        return cut(text_of, size, tokens, self._tokenizer.count) if self._tokenizer else text_of(size)

    def _anywhere(self) -> int:
        return self._random.randrange(len(self._text))

    def _passage(self, start: int, size: int) -> str:
        start %= len(self._text)
        text = self._text * (1 + (start + size) // len(self._text))
        return text[start : start + size]


def _salt() -> str:
    return f"{secrets.randbelow(10**9):09}\n"


def language_reference() -> str:
    return " ".join(word for name in sorted(topics) for word in topics[name].split())


def library_source() -> str:
    """About a million tokens of Python's standard library. The language reference is too short, and repeats itself."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join(module.read_text("utf-8", "replace") for module in modules)
