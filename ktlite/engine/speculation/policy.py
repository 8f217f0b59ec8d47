"""Whether to draft, and how many drafts to check, from what both have cost and gained. Plain numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

_ALLOWANCE = 0.01  # of plain decoding's time, which drafting may lose in finding out whether it pays
_STAKE, _FIRST_CREDIT, _MOST_DEBT = 3, 5, 10  # in plain steps
_MOST_CREDIT = 60  # likewise. Where drafts gain little, a spell of bad luck can cost half of this
_MOST_RESERVE, _RESERVE_RATE = 60, 0.02  # the rate and the allowance together keep a pause's cost within 3%
# Misses explain only part of how a plain step's cost changes. So some are timed between runs of drafted steps.
_TIMED_STEPS, _FIRST_RUN, _LONGEST_RUN = 8, 8, 512
_SHARING = 0.75  # a check's cost grows with this power of its drafts, because tokens share weights and experts
_SMOOTHING = 0.15
_PRIOR_VARIANCE, _MOST_FOR_MISSES = 50, 0.9  # both keep a few noisy steps from putting a high price on a miss
# With drafts, promotion reacts after more tokens, and a head's experts take slots. Plain steps would have had this
# share of the misses, in replays of V4-Flash's routing with 7 to 40% resident.
_PLAIN_MISSES = 0.9
_BINS, _PRIOR_TRIES, _FORGETTING = 5, 2, 0.98
_NEARLY, _SETTLING_STEPS = 0.97, 4  # waiting to learn a step's confidences can cost as much as the other 3%
_STALL = 4  # a step that takes this many times longer than expected was held up by something else


@dataclass
class _Plain:
    """For one number of sequences. Misses come in bursts, so a step's seconds are fitted as a line in their number."""

    seconds: float  # of a recent step
    misses: float  # likewise
    covariance: float = 0
    variance: float = _PRIOR_VARIANCE
    owed: int = _TIMED_STEPS  # to be timed before the next drafts
    run: int = _FIRST_RUN
    drafted: int = 0  # steps of the present run

    def seconds_with(self, misses: float) -> float:
        per_miss = min(max(self.covariance / self.variance, 0), _MOST_FOR_MISSES * self.seconds / max(self.misses, 1))
        return self.seconds + per_miss * (misses - self.misses)

    def fit(self, seconds: float, misses: float) -> None:
        self.covariance = _FORGETTING * self.covariance + (seconds - self.seconds) * (misses - self.misses)
        self.variance = max(_FORGETTING * self.variance + (misses - self.misses) ** 2, _PRIOR_VARIANCE)
        self.follow(seconds, misses)

    def follow(self, seconds: float, misses: float) -> None:
        self.seconds, self.misses = _smoothed(self.seconds, seconds), _smoothed(self.misses, misses)


@dataclass
class _Costs:
    """For one number of sequences, in plain steps. A check costs one, and more for its drafts."""

    drafting: float = 0
    # Running means of what the drafts added to a step, and of their load. They begin as a guess that soon fades.
    extra: float = 0.01
    load: float = 0.1

    def of_step(self, drafts: float) -> float:
        return self.drafting + 1 + max(self.extra / self.load, 0) * drafts**_SHARING


class Policy:
    """Drafting spends a credit of time, to which its gains and a small allowance are paid.

    So however drafts and costs turn out, it loses no more than the allowance over a long reply. Gains beyond the credit
    go to a reserve, which pays for earlier attempts after a pause, since drafts that have paid are likely to pay again.
    """

    def __init__(self, lead_in: int = 0) -> None:
        """After a pause the drafter needs `lead_in` plain steps to catch up, which takes half of the allowance."""
        self._allowance = _ALLOWANCE / 2 if lead_in else _ALLOWANCE
        self._resuming_credit = _STAKE + lead_in * self._allowance
        self._plain: dict[int, _Plain] = {}  # by sequences
        self._costs: dict[int, _Costs] = {}  # likewise
        self._right, self._tried = [0.0] * _BINS, [0.0] * _BINS  # by the drafter's confidence
        self._sequences = self._width = 0  # of the last choice
        self._repeats = 0  # choices in a row for which the one before would have done
        self._credit, self._reserve, self._paused = float(_FIRST_CREDIT), 0.0, False
        self.saved_seconds = 0.0

    @property
    def expects_drafts(self) -> bool:
        """Now, or within the lead-in."""
        return not self._paused or self._credit >= _STAKE

    def wants_drafts(self, sequences: int) -> bool:
        return sequences in self._plain and not self._plain[sequences].owed and not self._paused

    def settled_width(self, sequences: int) -> int | None:
        """The last width, if the drafts' confidence has lately made little difference to it."""
        return self._width if self._sequences == sequences and self._repeats >= _SETTLING_STEPS else None

    def width(self, confidences: Sequence[Sequence[float]], most_tokens: int) -> int:
        """The most drafts to check for each sequence: whichever number promises the most tokens a second."""
        chances = [list(accumulate(map(self._chance, each), mul)) for each in confidences]
        sequences, costs = len(chances), self._costs.get(len(chances), _Costs())

        def speed(width: int) -> float:
            drafts = [chance for each in chances for chance in each[:width]]
            fits = sequences + len(drafts) <= most_tokens
            return fits * (sequences + sum(drafts)) / costs.of_step(len(drafts) / sequences)

        best = max(range(1 + max(map(len, chances))), key=speed)
        is_repeat = sequences == self._sequences and speed(self._width) >= _NEARLY * speed(best)
        self._sequences, self._width, self._repeats = sequences, best, is_repeat * (self._repeats + 1)
        return best

    def record_plain(self, sequences: int, seconds: float, misses: int) -> None:
        """`misses` counts uses of experts that were not resident."""
        plain = self._plain.setdefault(sequences, _Plain(seconds, misses))
        # One stalled step must not make drafting look cheap.
        plain.fit(min(seconds, 2 * plain.seconds_with(misses)), misses)
        plain.owed, plain.drafted = max(plain.owed - 1, 0), max(plain.drafted - plain.run // _TIMED_STEPS, 0)
        from_reserve = 0 if self.expects_drafts else min(self._reserve, _RESERVE_RATE)  # a lead-in keeps its length
        self._reserve -= from_reserve
        self._pay(self._allowance + from_reserve)

    def record_drafts(self, confidences: Sequence[float], outcomes: Sequence[bool]) -> None:
        """Whether each of a sequence's drafts was right, up to the first that was not."""
        for confidence, is_right in zip(confidences, outcomes, strict=False):
            index = _bin(confidence)
            self._right[index] = _FORGETTING * self._right[index] + is_right
            self._tried[index] = _FORGETTING * self._tried[index] + 1

    def record_step(
        self, sequences: int, drafts: int, tokens: int, misses: int, drafting_s: float, checking_s: float
    ) -> None:
        """`drafts` and `tokens` count those checked and drawn, of all sequences. `misses` leaves out wrong drafts'."""
        plain = self._plain[sequences]
        plain.drafted += 1
        if plain.drafted >= plain.run:
            plain.owed, plain.run, plain.drafted = _TIMED_STEPS, min(4 * plain.run, _LONGEST_RUN), 0
        steps = tokens / sequences  # that plain decoding would have taken
        plain_s = plain.seconds_with(_PLAIN_MISSES * misses / steps)
        plain.follow(plain.seconds_with(misses / steps), misses / steps)
        drafting, checking = drafting_s / plain.seconds, checking_s / plain.seconds
        costs = self._costs.get(sequences)
        if costs and drafting + checking > _STALL * costs.of_step(drafts / sequences):
            self._record_gain(sequences, -1)  # so that stalls which do come from drafting still end it
            return
        costs = self._costs.setdefault(sequences, _Costs(drafting))
        costs.drafting = _smoothed(costs.drafting, drafting)
        if drafts:
            costs.extra = _smoothed(costs.extra, checking - 1)
            costs.load = _smoothed(costs.load, (drafts / sequences) ** _SHARING)
        self._record_gain(sequences, steps * plain_s / plain.seconds - drafting - checking)

    def record_waste(self, sequences: int) -> None:
        """Drafts were made, and never checked."""
        self._record_gain(sequences, -self._costs.get(sequences, _Costs()).drafting)

    def _record_gain(self, sequences: int, steps: float) -> None:
        self.saved_seconds += steps * self._plain[sequences].seconds
        self._pay(steps)

    def _chance(self, confidence: float) -> float:
        index = _bin(confidence)
        return (self._right[index] + _PRIOR_TRIES * confidence) / (self._tried[index] + _PRIOR_TRIES)

    def _pay(self, steps: float) -> None:
        self._reserve = min(self._reserve + max(self._credit + steps - _MOST_CREDIT, 0), _MOST_RESERVE)
        self._credit = min(max(self._credit + steps, -_MOST_DEBT), _MOST_CREDIT)
        self._paused = self._credit < (self._resuming_credit if self._paused else 0)
        if self._paused:
            self._costs.clear()  # the next attempt may meet other hit rates


def _smoothed(usual: float, latest: float) -> float:
    return usual + _SMOOTHING * (latest - usual)


def _bin(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
