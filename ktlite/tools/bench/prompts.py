"""Prompts of a wanted length that no prefix cache has seen. Runs differ only in each prompt's first few tokens."""

import random
import secrets
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Protocol

from ktlite.family.synthetic import FIRST_WORD
from ktlite.tools.bench.timing import Timed
from ktlite.tools.synthetic.description import vocabularies

Probe = Callable[[str, int], Timed]  # takes a prompt, and how many tokens to add

_SAMPLES = 20
_SAMPLE_CHARACTERS = 100
_USUAL_CHARACTERS_PER_TOKEN = 4


class Prompts(Protocol):
    kind: str

    def make(self, length: int, new_tokens: int) -> str: ...

    def is_right(self, prompt: str, reply: str) -> bool: ...


class Counting:
    """For a synthetic checkpoint. Counting replays its routing, and shows that the engine did the work."""

    kind = "counting"

    def __init__(self, vocabulary: int) -> None:
        self._words = range(FIRST_WORD, vocabulary)
        self._random = random.Random(0)

    @classmethod
    def detect(cls, probe: Probe) -> "Counting | None":
        for vocabulary in vocabularies():
            prompt = f" w{vocabulary - 5}"
            counting = cls(vocabulary)
            reply = probe(prompt, 4).text
            if len(reply.split()) >= 3 and counting.is_right(prompt, reply):
                return counting
        return None

    def make(self, length: int, new_tokens: int) -> str:
        last = self._random.randrange(max(len(self._words) - new_tokens, 1))
        fresh = [secrets.choice(self._words) for _ in range(min(3, length - 1))]
        run = [self._words[(last - back) % len(self._words)] for back in reversed(range(length - len(fresh)))]
        return "".join(f" w{token}" for token in fresh + run)  # in GGUF the space is part of the word

    def is_right(self, prompt: str, reply: str) -> bool:
        first = int(prompt.rpartition("w")[2]) + 1
        words = reply.split()[: self._words.stop - first]
        return bool(words) and words == [f"w{first + place}" for place in range(len(words))]


class Prose:
    """Passages of a text, by default Python's language reference. A real model routes on it as on real work."""

    kind = "prose"

    def __init__(self, probe: Probe, text: str | None) -> None:
        self._text = text or " ".join(word for name in sorted(topics) for word in topics[name].split())
        self._random = random.Random(0)
        # The server's own counts give what every prompt costs, and how dense the text is.
        self._overhead = probe(self._passage(0), 1).prompt_tokens or 0
        sample = " ".join(self._passage(_SAMPLE_CHARACTERS).partition("\n")[2] for _ in range(_SAMPLES))
        tokens = (probe(self._passage(0) + sample, 1).prompt_tokens or 0) - self._overhead
        self._characters_per_token = len(sample) / tokens if tokens > 0 else _USUAL_CHARACTERS_PER_TOKEN

    def make(self, length: int, new_tokens: int) -> str:
        return self._passage(round(max(length - self._overhead, 1) * self._characters_per_token))

    def is_right(self, prompt: str, reply: str) -> bool:
        return True  # nobody knows what is

    def _passage(self, size: int) -> str:
        start = self._random.randrange(len(self._text))
        text = self._text * (1 + (start + size) // len(self._text))
        return f"{secrets.randbelow(10**9):09}\n{text[start : start + size]}"
