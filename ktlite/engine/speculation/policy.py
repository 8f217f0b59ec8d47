"""Whether to draft, and how many drafts to check.

1. A step checks the number of drafts that promises the most tokens a second.
2. What it saved or lost, against plain steps with its misses, goes into a balance.
3. Below zero, drafting pauses for so long that the attempt cost under 2% of the time. Then it tries again.
4. Now and then it pauses for a few steps anyway, to time plain ones again.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from ktlite.engine.speculation.estimates import TIMED_STEPS, DraftedStepCost, PlainStepTime, RunningRatio

# In plain steps:
_FIRST_BALANCE = 3  # what an attempt may lose
_HIGHEST_BALANCE = 40  # enough to ride out bad luck, and the most that is lost when drafts turn bad
_PAUSE_PER_LOSS = 80  # for each that the attempt lost
_STALL = 10  # a step that lost more was held up by something else
# In drafted steps:
_LONGEST_RUN = 512  # between two timings of plain steps
_SETTLING_STEPS = 3
# With drafts, promotion reacts after more tokens, and a head's experts take slots. Plain steps would have had this
# share of the misses, in replays of V4-Flash's routing with 7 to 40% resident.
_PLAIN_MISSES = 0.9


class DraftPolicy:
    def __init__(self, lead_in: int = 0) -> None:
        """After a pause the drafter needs `lead_in` plain steps to catch up."""
        self._lead_in = lead_in
        self._plain_times: dict[int, PlainStepTime] = defaultdict(PlainStepTime)  # by the number of sequences
        self._costs: dict[int, DraftedStepCost] = defaultdict(DraftedStepCost)  # likewise
        self._calibration = RunningRatio(1)  # drafts that were right, over those that the drafter expected to be
        self._choices: deque[tuple[int, int]] = deque(maxlen=_SETTLING_STEPS)  # sequences, width
        self._balance: float = _FIRST_BALANCE
        self._pause = 0  # plain steps before the next drafts
        self._run = 0  # drafted steps since the last pause
        self._run_limit = TIMED_STEPS  # it starts low, because an engine's first steps are its slowest
        self.saved_seconds = 0.0

    @property
    def expects_drafts(self) -> bool:
        """Now, or within the lead-in."""
        return self._pause <= self._lead_in

    def wants_drafts(self, sequences: int) -> bool:
        return not self._pause and self._plain_times[sequences].is_known

    def width(self, confidences: Sequence[Sequence[float]], most_tokens: int) -> int:
        """The most drafts to check for each sequence."""
        sequences = len(confidences)
        chances = [list(accumulate(map(self._chance, each), mul)) for each in confidences]

        def speed(width: int) -> float:
            drafts = [chance for each in chances for chance in each[:width]]
            if sequences + len(drafts) > most_tokens:
                return 0
            return (sequences + sum(drafts)) / self._costs[sequences].with_drafts(len(drafts) / sequences)

        best = max(range(1 + max(map(len, chances))), key=speed)
        self._choices.append((sequences, best))
        return best

    def settled_width(self, sequences: int) -> int | None:
        """The width, if it has stopped changing. The next check then need not wait for its drafts' confidence."""
        if not self._choices:
            return None
        _, width = self._choices[-1]
        return width if self._choices.count((sequences, width)) == _SETTLING_STEPS else None

    def record_plain(self, sequences: int, seconds: float, misses: int) -> None:
        """`misses` counts uses of experts that were not resident."""
        self._plain_times[sequences].add(misses, seconds)
        self._pause = max(self._pause - 1, 0)

    def record_drafts(self, confidences: Sequence[float], outcomes: Sequence[bool]) -> None:
        """Whether each of a sequence's drafts was right, up to the first that was not."""
        for confidence, is_right in zip(confidences, outcomes, strict=False):
            if confidence:
                self._calibration.add(float(is_right), confidence)

    def record_step(
        self, sequences: int, drafts: int, tokens: int, misses: int, drafting_s: float, checking_s: float
    ) -> None:
        """`drafts` and `tokens` count those checked and drawn, of all sequences. `misses` leaves out wrong drafts'."""
        plain_steps = tokens / sequences  # that would have drawn as many
        plain_s = self._plain_times[sequences].seconds_with(_PLAIN_MISSES * misses / plain_steps)
        gain = max(plain_steps - (drafting_s + checking_s) / plain_s, -_STALL)
        if gain > -_STALL:
            self._costs[sequences].add(drafts / sequences, drafting_s / plain_s, checking_s / plain_s)
        self.saved_seconds += gain * plain_s
        self._balance = min(self._balance + gain, _HIGHEST_BALANCE)
        self._run += 1

        if self._balance < 0:
            self._start_pause(self._lead_in + round(_PAUSE_PER_LOSS * (_FIRST_BALANCE - self._balance)))
            self._balance = _FIRST_BALANCE
        elif self._run >= self._run_limit:
            self._start_pause(TIMED_STEPS)
            self._run_limit = min(4 * self._run_limit, _LONGEST_RUN)

    def _start_pause(self, steps: int) -> None:
        self._pause = steps
        self._run = 0
        self._costs.clear()  # or drafts that once looked too dear to check would never be measured again

    def _chance(self, confidence: float) -> float:
        return min(confidence * self._calibration.value, 1)
