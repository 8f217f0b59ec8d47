"""The latest routing, replayed with other numbers of slots."""

from typing import NamedTuple

import numpy as np

from ktlite.experts.placement import replay
from ktlite.profile.format import Replayed, Setup, WhatIf


class Window(NamedTuple):
    experts: np.ndarray  # [tokens, layers, k]
    widths: list[int]  # tokens in each step
    drafting: list[np.ndarray]  # the draft head's experts before each step
    misses: int
    distinct_misses: int  # an expert that several tokens of a step miss is read once


def what_if(window: Window, setup: Setup, usage: np.ndarray) -> WhatIf:
    """`usage` is what was known before the window, of a draft head's layers too."""
    tokens, layers, _ = window.experts.shape
    steps = np.split(window.experts, np.cumsum(window.widths)[:-1])
    trace = [step.swapaxes(0, 1).reshape(layers, -1) for step in steps]
    distinct = window.distinct_misses / window.misses if window.misses else 1

    def replayed(gpu_experts: int, dynamic: bool) -> Replayed:
        slots = setup.slots[gpu_experts]
        fixed = min(setup.gpu_only, slots)
        result = replay(trace, slots, setup.promotion, usage, drafting=window.drafting, dynamic=dynamic, fixed=fixed)
        misses = np.ceil((1 - result.hits) * result.choices[:, None] * distinct - 0.5).astype(int)
        counts = np.bincount(misses.reshape(-1)).tolist()
        return Replayed(gpu_experts=gpu_experts, dynamic=dynamic, hit_rate=result.hit_rate, misses=counts)

    replays = [replayed(gpu_experts, setup.dynamic) for gpu_experts in sorted(setup.slots)]
    if not setup.dynamic:
        replays.append(replayed(setup.gpu_experts, dynamic=True))
    return WhatIf(routed=tokens, hit_rate=1 - window.misses / window.experts.size, replays=replays)
