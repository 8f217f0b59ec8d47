"""One request's reply: what its next draw depends on, and when it ends."""

import hashlib
import secrets
from collections import Counter
from typing import Literal

import numpy as np

from ktlite.engine.runner.sampler import Draw
from ktlite.family.chat.constraint import Constraint
from ktlite.messages import Generate, Logprob


class ReplyState:
    def __init__(self, request: Generate, vocab_size: int, constraint: Constraint | None) -> None:
        self._request = request
        self._vocab_size = vocab_size
        self._constraint = constraint
        sampling = request.sampling
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._counts: Counter[int] = Counter()
        self._length = 0
        self._budget = request.reasoning_budget  # None once the reasoning has ended
        self.prompt_logprobs: list[Logprob] = []

        self._offsets = None  # added to the logits
        self._divisors = None  # the repetition penalty of each token
        if sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty:
            self._offsets = np.zeros(vocab_size, np.float32)
            self._offsets[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        if sampling.repetition_penalty != 1:
            self._divisors = np.ones(vocab_size, np.float32)
            self._divisors[request.prompt] = sampling.repetition_penalty

    def draws(self, lane: int, most: int) -> list[Draw]:
        """For the next token, and for up to `most` in all if they do not depend on the tokens before them."""
        request = self._request
        sampling = request.sampling
        adaptive = (
            self._constraint or self._divisors is not None or sampling.presence_penalty or sampling.frequency_penalty
        )
        if adaptive:
            most = 1
        elif self._budget:  # whether it must be enforced depends on the tokens before its end
            most = max(1, min(most, self._budget.tokens - self._length))
        return [
            Draw(lane, sampling, self._random(place), self._masked_offsets(place), self._divisors, request.logprobs)
            for place in range(self._length, self._length + most)
        ]

    def accept(self, token: int) -> Literal["stop", "length"] | None:
        """Returns why the reply ends with this token, if it does."""
        request = self._request
        sampling = request.sampling
        self._length += 1
        if token in request.stop_tokens:
            return "stop"
        if self._budget and token == self._budget.end_token:
            self._budget = None
        self._counts[token] += 1
        if self._offsets is not None:
            penalty = sampling.frequency_penalty
            if self._counts[token] == 1:
                penalty += sampling.presence_penalty
            self._offsets[token] -= penalty
        if self._divisors is not None:
            self._divisors[token] = sampling.repetition_penalty
        if self._constraint is not None:
            self._constraint.accept(token)
        return "length" if self._length >= request.max_tokens else None

    def _random(self, place: int) -> tuple[float, float]:
        """These depend only on the seed and the place in the reply, so a replayed or drafted step draws the same."""
        digest = hashlib.blake2b(f"{self._seed} {place}".encode(), digest_size=6).digest()
        return int.from_bytes(digest[:3]) / (1 << 24), int.from_bytes(digest[3:]) / (1 << 24)

    def _masked_offsets(self, place: int) -> np.ndarray | None:
        too_early = place < self._request.min_tokens and self._request.stop_tokens
        spent = self._budget if self._budget and place >= self._budget.tokens else None
        if self._constraint is None and not too_early and not spent:
            return self._offsets
        allowed = np.ones(self._vocab_size, bool)
        if self._constraint is not None:
            bits = np.empty(-(-self._vocab_size // 32), np.int32)
            self._constraint.fill_mask(bits)
            allowed = np.unpackbits(bits.view(np.uint8), count=self._vocab_size, bitorder="little").view(bool)
        # A finished grammar allows nothing but a stop, and outranks min_tokens.
        if too_early and np.count_nonzero(allowed) > np.count_nonzero(allowed[self._request.stop_tokens]):
            allowed[self._request.stop_tokens] = False
        # In the middle of a character a grammar does not allow the end, which then comes a token or two later.
        if spent and allowed[spent.end_token]:
            allowed[:] = False
            allowed[spent.end_token] = True
        return np.where(allowed, np.float32(0) if self._offsets is None else self._offsets, np.float32(-np.inf))
