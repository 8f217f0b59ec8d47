"""One stream's decode under a drafting policy, on modelled step times. Everything random is seeded."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

MOST_DRAFTS = 5


@dataclass(frozen=True)
class Costs:
    """In milliseconds."""

    plain: float  # a step without misses
    miss: float
    first_draft: float  # what checking it adds to a step
    later_draft: float
    drafting: float
    # A draft head's:
    window: int = 0
    upkeep: float = 0  # of its window, in a plain step
    waiting: float = 0  # for its confidence, before the check is queued
    head_misses: float = 0  # of one pass, as a share of one token's
    noise: float = 0.03


# From the figures in docs/performance.md: 12 layers of V4-Flash on an H200, and Granite on a CPU.
LOOKUP = Costs(plain=1.73, miss=0.1, first_draft=0.48, later_draft=0.14, drafting=0.05, waiting=0.12)
HEAD = replace(LOOKUP, drafting=1.0, window=128, upkeep=0.047, head_misses=1)
CPU_LOOKUP = Costs(plain=30, miss=0, first_draft=6, later_draft=5, drafting=0.05, noise=0.15)


class Draft(NamedTuple):
    confidence: float
    is_right: bool


def drafts_with(chances, seed=0, confidence=None):
    """A draft for each token of a reply. Without a `confidence` the drafter knows each one's chance."""
    rng = random.Random(seed)
    return [Draft(confidence or chance, rng.random() < chance) for chance in chances]


def bursty_misses(mean, seed=0):
    """For each token. As in V4-Flash's routing, they double for tens of tokens now and then."""
    rng, misses = random.Random(seed), []
    for _ in range(40):
        level = mean * rng.choice([0.7, 0.8, 0.9, 1.6])
        misses += [max(round(rng.gauss(level, 1.4 * level**0.5)), 0) for _ in range(25)]
    return misses


class Simulation:
    """Calls the policy as `Speculation` does. A draft of None is a token at which look-up finds no match."""

    def __init__(self, policy, costs, misses=(0,), seed=0):
        self.policy = policy
        self.costs = costs
        self.stalls = {}  # tokens -> milliseconds that are added to the time of the first step that starts among them
        self.tokens = 0
        self.spent = 0.0
        self._misses = misses
        self._rng = random.Random(seed)
        self._last_step = None

    def speedup(self, drafts):
        """Of one more reply, over plain decoding with no drafter."""
        first, spent = self.tokens, 0.0
        while (made := self.tokens - first) < len(drafts):
            if drafts[made] and self.policy.wants_drafts(1):
                spent += self._drafted_step([each for each in drafts[made : made + MOST_DRAFTS] if each])
            else:
                spent += self._plain_step()
        plain = sum(self.costs.plain + self.costs.miss * self._missed(token) for token in range(first, self.tokens))
        self.spent += spent
        return plain / spent

    def _plain_step(self):
        costs, misses = self.costs, self._missed(self.tokens)
        took = costs.plain + costs.miss * misses + (costs.upkeep if self.policy.expects_drafts else 0)
        if self._last_step == "plain":  # the first has no step before it to be timed from
            self.policy.record_plain(1, self._measured(took), misses)
        self._last_step = "plain"
        self.tokens += 1
        return took

    def _drafted_step(self, drafts):
        costs, policy = self.costs, self.policy
        confidences, outcomes = map(list, zip(*drafts, strict=True))
        settled = policy.settled_width(1) if costs.window and self._last_step == "drafted" else None
        best = policy.width([confidences], 16)
        width = min(best if settled is None else settled, len(drafts))
        drawn = 1 + min([*outcomes, False].index(False), width)

        # With drafts, promotion reacts later. Rejected drafts miss too, and tokens share some of their misses.
        misses = [self._missed(self.tokens + row) / 0.9 for row in range(1 + width)]
        drafting = costs.drafting + costs.miss * costs.head_misses * misses[0]
        checking = costs.plain + costs.upkeep + costs.miss * sum(misses) * (1 + width) ** -0.125
        if width:
            checking += costs.first_draft + costs.later_draft * (width - 1)
        if settled is None:
            checking += costs.waiting
        policy.record_drafts(confidences, outcomes[:drawn])
        policy.record_step(1, width, drawn, sum(misses[:drawn]), drafting, self._measured(checking))
        self._last_step = "drafted"
        self.tokens += drawn
        return drafting + checking

    def _missed(self, token):
        return self._misses[token % len(self._misses)]

    def _measured(self, milliseconds):
        stalled = next((tokens for tokens in self.stalls if self.tokens in tokens), None)
        return milliseconds * self._rng.gauss(1, self.costs.noise) + self.stalls.pop(stalled, 0)
