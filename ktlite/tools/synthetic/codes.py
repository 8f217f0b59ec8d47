"""Each token's identity code, and the weights that make a draft head count by it, wrongly at a set rate."""

import math

import numpy as np

from ktlite.models.deepseek_v4.config import Config
from ktlite.tools.synthetic.description import identity_size

# Two of a code's signs are not random: one is always +1, and one is +1 if the draft after this token is to be wrong.
_ALWAYS = 0
_MISLEADS = 1
_MARKOV_GAIN = 64  # the table alone must decide, since most of DSpark's inputs are a placeholder token
_FP8 = np.array([0x00, 0x38, 0xB8], np.uint8)  # at the indexes 0, 1 and -1, those values


class Codes:
    """Random signs, so that a code's product with itself far exceeds that with any other."""

    def __init__(self, config: Config, draft_accuracy: float, rng: np.random.Generator) -> None:
        self._hidden = config.hidden_size
        self._rank = config.dspark_markov_rank
        self._accuracy = draft_accuracy
        self._size = identity_size(self._hidden)
        self._signs = rng.integers(0, 2, (config.vocab_size, self._size), np.int8)
        self._signs[:, _ALWAYS] = 1
        self._signs[:, _MISLEADS] = rng.random(config.vocab_size) >= draft_accuracy
        self._signs += self._signs - 1  # from 0 and 1 to -1 and +1, in place

    def rows(self, tokens: np.ndarray) -> np.ndarray:
        """[tokens, hidden], with the codes in the last channels."""
        rows = np.zeros((len(tokens), self._hidden), np.float32)
        rows[:, -self._size :] = self._signs[tokens]
        return rows

    def mtp_projection(self) -> np.ndarray:
        """FP8 bytes. It passes an embedding on, and adds twice another token's code to one that misleads."""
        matrix = np.eye(self._hidden, dtype=np.int8)
        first = self._hidden - self._size
        matrix[first:, [first + _ALWAYS, first + _MISLEADS]] = self._signs[0, :, None]
        return _FP8[matrix]

    def markov_in(self, tokens: np.ndarray) -> np.ndarray:
        """A wrong draft skips a token, so that it and those after it choose other experts, as real ones would."""
        coded = np.where(self._signs[tokens, _MISLEADS] > 0, tokens + 1, tokens)
        return self._signs[coded % len(self._signs), : self._rank].astype(np.float32)

    def markov_out(self, tokens: np.ndarray) -> np.ndarray:
        return self._signs[tokens - 1, : self._rank].astype(np.float32) * _MARKOV_GAIN

    def confidence(self) -> np.ndarray:
        """The true log-odds for every draft alike, so that it does not give away which are wrong."""
        accuracy = min(max(self._accuracy, 1e-4), 1 - 1e-4)
        weights = np.zeros(self._hidden + self._rank, np.float32)
        weights[self._hidden + _ALWAYS] = math.log(accuracy / (1 - accuracy))
        return weights
