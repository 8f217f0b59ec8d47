"""Whether to draft, and how many drafts to check, from what both have cost and gained. Plain numbers."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

_ALLOWANCE = 0.01  # of plain decoding's time, which drafting may lose in finding out whether it pays
_STAKE, _MOST_CREDIT = 3, 10  # in plain steps
_SMOOTHING = 0.15
_BINS, _PRIOR_TRIES, _FORGETTING = 5, 2, 0.98
_GUESSED_EXTRA = 0.1  # what one more token adds to a step whose cost is not yet known


class Policy:
    """Drafting spends a credit of time, to which its gains and a small allowance are paid.

    So however drafts and costs turn out, it loses no more than the allowance over a long reply.
    """

    def __init__(self) -> None:
        self._plain: dict[int, float] = {}  # seconds a step, by sequences
        self._wide: dict[tuple[int, int], float] = {}  # in plain steps, by sequences and width
        self._right, self._tried = [0.0] * _BINS, [0.0] * _BINS  # by the drafter's confidence
        self._credit, self._paused = float(_STAKE), False
        self.saved_seconds = 0.0

    def wants_drafts(self, sequences: int) -> bool:
        return sequences in self._plain and not self._paused

    def width(self, confidences: Sequence[Sequence[float]], most_tokens: int) -> int:
        """The most drafts to check for each sequence: whichever number promises the most tokens a second."""
        chances = [list(accumulate(map(self._chance, each), mul)) for each in confidences]

        def speed(width: int) -> float:
            drafts = [each[:width] for each in chances]
            extra = sum(map(len, drafts))
            if len(drafts) + extra > most_tokens:
                return 0
            cost = self._wide.get((len(drafts), width), 1 + _GUESSED_EXTRA * extra / len(drafts))
            return (len(drafts) + sum(map(sum, drafts))) / cost

        return max(range(1 + max(map(len, chances))), key=speed)

    def record_plain(self, sequences: int, seconds: float) -> None:
        usual = self._plain.get(sequences, seconds)
        # One stalled step must not make drafting look cheap.
        self._plain[sequences] = usual + _SMOOTHING * (min(seconds, 2 * usual) - usual)
        self._pay(_ALLOWANCE)

    def record_drafts(self, confidences: Sequence[float], outcomes: Sequence[bool]) -> None:
        """Whether each of a sequence's drafts was right, up to the first that was not."""
        for confidence, is_right in zip(confidences, outcomes, strict=False):
            index = _bin(confidence)
            self._right[index] = _FORGETTING * self._right[index] + is_right
            self._tried[index] = _FORGETTING * self._tried[index] + 1

    def record_step(self, sequences: int, width: int, tokens: int, drafting_s: float, checking_s: float) -> None:
        plain = self._plain[sequences]
        usual = self._wide.get((sequences, width), checking_s / plain)
        self._wide[sequences, width] = usual + _SMOOTHING * (min(checking_s / plain, 2 * usual) - usual)
        gain = tokens / sequences - (drafting_s + checking_s) / plain
        self.saved_seconds += gain * plain
        self._pay(gain)

    def _chance(self, confidence: float) -> float:
        index = _bin(confidence)
        return (self._right[index] + _PRIOR_TRIES * confidence) / (self._tried[index] + _PRIOR_TRIES)

    def _pay(self, steps: float) -> None:
        self._credit = min(max(self._credit + steps, -_MOST_CREDIT), _MOST_CREDIT)
        self._paused = self._credit < (_STAKE if self._paused else 0)
        if self._paused:
            self._wide.clear()  # the next attempt may meet other hit rates, and should try every width again


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
