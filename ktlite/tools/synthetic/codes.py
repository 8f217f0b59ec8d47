"""Each token's identity code, and the weights that make a draft head count by it, wrongly at a set rate."""

import math

import numpy as np

from ktlite.family.synthetic import Sizes, identity_size

# Two of a code's signs are not random: one is always +1, and one is +1 if the draft after this token is to be wrong.
_ALWAYS = 0
_MISLEADS = 1
_MARKOV_GAIN = 64  # the table alone must decide, since most of DSpark's inputs are a placeholder token


class Codes:
    """Random signs, so that a code's product with itself far exceeds that with any other."""

    def __init__(self, sizes: Sizes, draft_accuracy: float, rng: np.random.Generator) -> None:
        self._hidden = sizes.hidden
        self._accuracy = draft_accuracy
        self._size = identity_size(self._hidden)
        self._signs = rng.integers(0, 2, (sizes.vocabulary, self._size), np.int8)
        self._signs[:, _ALWAYS] = 1
        self._signs[:, _MISLEADS] = rng.random(sizes.vocabulary) >= draft_accuracy
        self._signs += self._signs - 1  # from 0 and 1 to -1 and +1, in place

    def rows(self, tokens: np.ndarray, filler: float) -> np.ndarray:
        """[tokens, hidden], with the codes in the last channels."""
        rows = np.full((len(tokens), self._hidden), filler, np.float32)
        rows[:, -self._size :] = self._signs[tokens]
        return rows

    def mtp_projection(self, columns: int) -> np.ndarray:
        """It passes an embedding on, and adds twice another token's code to one that misleads."""
        matrix = np.eye(self._hidden, columns, dtype=np.float32)
        first = self._hidden - self._size
        matrix[first:, [first + _ALWAYS, first + _MISLEADS]] = self._signs[0, :, None]
        return matrix

    def markov_in(self, tokens: np.ndarray, rank: int) -> np.ndarray:
        """A wrong draft skips a token, so that it and those after it choose other experts, as real ones would."""
        coded = np.where(self._signs[tokens, _MISLEADS] > 0, tokens + 1, tokens)
        return self._signs[coded % len(self._signs), :rank].astype(np.float32)

    def markov_out(self, tokens: np.ndarray, rank: int) -> np.ndarray:
        return self._signs[tokens - 1, :rank].astype(np.float32) * _MARKOV_GAIN

    def confidence(self, columns: int) -> np.ndarray:
        """The true log-odds for every draft alike, so that it does not give away which are wrong."""
        accuracy = min(max(self._accuracy, 1e-4), 1 - 1e-4)
        weights = np.zeros(columns, np.float32)
        weights[self._hidden + _ALWAYS] = math.log(accuracy / (1 - accuracy))
        return weights
