"""The latest routing, replayed with other numbers of slots."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ktlite.experts.placement import Quota
from ktlite.experts.replay import Replay, replay
from ktlite.profile.format import Replayed, Setup, WhatIf

_USUAL_ERROR = 0.03  # of a replay's hit rate
_BISECTIONS = 7


class Window(NamedTuple):
    experts: np.ndarray  # [tokens, layers, k]
    widths: list[int]  # tokens in each step
    drafting: list[np.ndarray]  # the draft head's experts before each step
    misses: int
    distinct_misses: int  # an expert that several tokens of a step miss is read once
    promotions: int


def what_if(window: Window, setup: Setup, usage: np.ndarray) -> WhatIf:
    """`usage` is what was known before the window, of a draft head's layers too."""
    tokens, layers, _ = window.experts.shape
    steps = np.split(window.experts, np.cumsum(window.widths)[:-1])
    trace = [step.swapaxes(0, 1).reshape(layers, -1) for step in steps]
    distinct = window.distinct_misses / window.misses if window.misses else 1
    hit_rate = 1 - window.misses / window.experts.size

    @cache
    def run(gpu_experts: int, dynamic: bool, copies_per_step: float) -> Replay:
        quotas = [Quota(each.layers, each.slots[gpu_experts], each.gpu_only) for each in setup.size_classes]
        return replay(
            trace,
            quotas,
            setup.promotion,
            usage,
            drafting=window.drafting,
            dynamic=dynamic,
            copies_per_step=copies_per_step,
        )

    copies_per_step = _link_capacity(partial(run, setup.gpu_experts, setup.dynamic), hit_rate, window.promotions)

    def replayed(gpu_experts: int, dynamic: bool) -> Replayed:
        result = run(gpu_experts, dynamic, copies_per_step)
        misses = np.ceil((1 - result.hits) * result.choices[:, None] * distinct - 0.5).astype(int)
        counts = np.bincount(misses.reshape(-1)).tolist()
        return Replayed(gpu_experts=gpu_experts, dynamic=dynamic, hit_rate=result.hit_rate, misses=counts)

    replays = [replayed(gpu_experts, setup.dynamic) for gpu_experts in sorted(setup.slots)]
    if not setup.dynamic:
        replays.append(replayed(setup.gpu_experts, dynamic=True))
    return WhatIf(routed=tokens, hit_rate=hit_rate, replays=replays)


def _link_capacity(replay_with: Callable[[float], Replay], hit_rate: float, promotions: int) -> float:
    """The copies a step with which a replay hits as often as the run did.

    There is no limit unless the run both hit and promoted less than its replay, as it does on a slow or busy link.
    """
    unlimited = replay_with(math.inf)
    if unlimited.hit_rate < hit_rate + _USUAL_ERROR or promotions >= unlimited.uploads.sum():
        return math.inf
    low = max(promotions, 1) / len(unlimited.uploads) / 2
    high = float(unlimited.uploads.max())
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if replay_with(middle).hit_rate < hit_rate else (low, middle)
    return math.sqrt(low * high)
