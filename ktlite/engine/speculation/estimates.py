"""What the drafting policy learns from the steps that have run. Plain numbers."""

from collections import deque
from statistics import median

TIMED_STEPS = 8  # the latest plain steps, which say how long one takes now
_FITTED_STEPS = 64  # those that the price of a miss is fitted to
_DECAY = 0.95


class PlainStepTime:
    """A plain step's seconds, as a line in its misses. Medians keep a stalled step from bending it."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, float]] = deque(maxlen=_FITTED_STEPS)  # misses, seconds
        self._line: tuple[float, float] | None = None  # seconds without misses, and for each

    @property
    def is_known(self) -> bool:
        return len(self._steps) >= TIMED_STEPS

    def add(self, misses: float, seconds: float) -> None:
        self._steps.append((misses, seconds))
        self._line = None

    def seconds_with(self, misses: float) -> float:
        self._line = self._line or self._fit()
        base, price = self._line
        return base + price * misses

    def _fit(self) -> tuple[float, float]:
        price = self._price_of_a_miss()
        latest = list(self._steps)[-TIMED_STEPS:]
        return median(seconds - price * misses for misses, seconds in latest), price

    def _price_of_a_miss(self) -> float:
        """The slope between the half of the steps that missed least and the half that missed most."""
        steps = sorted(self._steps, key=lambda step: step[0])
        half = len(steps) // 2
        few, quick = map(median, zip(*steps[:half], strict=True))
        many, slow = map(median, zip(*steps[half:], strict=True))
        if many == few or slow <= quick:
            return 0
        # However noisy the steps were, their misses cannot have taken all of their time.
        return min((slow - quick) / (many - few), *(seconds / (misses + 1) for misses, seconds in steps))


class RunningRatio:
    """Of two sums that forget. The first guess weighs as much as one observation."""

    def __init__(self, guess: float) -> None:
        self._numerator = guess
        self._denominator = 1.0
        self.value = guess

    def add(self, numerator: float, denominator: float = 1) -> None:
        self._numerator = _DECAY * self._numerator + numerator
        self._denominator = _DECAY * self._denominator + denominator
        self.value = self._numerator / self._denominator


class DraftedStepCost:
    """In plain steps: the draft pass, one for the check, and more for the drafts that it checks."""

    _SHARING = 0.75  # a check's cost grows with this power of its drafts, because tokens share weights and experts

    def __init__(self) -> None:
        self._drafting = RunningRatio(0)
        self._first_draft = RunningRatio(0)

    def add(self, drafts: float, drafting: float, checking: float) -> None:
        self._drafting.add(drafting)
        if drafts:
            self._first_draft.add(checking - 1, drafts**self._SHARING)

    def with_drafts(self, drafts: float) -> float:
        return self._drafting.value + 1 + max(self._first_draft.value, 0) * drafts**self._SHARING
