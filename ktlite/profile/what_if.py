"""The latest routing, replayed with other numbers of slots."""

from typing import NamedTuple

import numpy as np

from ktlite.experts.placement import replay
from ktlite.profile.format import Replayed, Setup, WhatIf


class Window(NamedTuple):
    experts: np.ndarray  # [tokens, layers, k]
    steps: int
    misses: int
    distinct_misses: int  # an expert that several tokens of a step miss is read once


def what_if(window: Window, setup: Setup, usage: np.ndarray, draft_share: float) -> WhatIf:
    """`usage` is what was known before the window. A draft head's experts hold `draft_share` of the slots."""
    tokens, layers, top_k = window.experts.shape
    width = round(tokens / window.steps)  # a replay's steps are all alike
    steps = window.experts[: tokens - tokens % width].reshape(-1, width, layers, top_k)
    trace = steps.swapaxes(1, 2).reshape(-1, layers, width * top_k)
    distinct = window.distinct_misses / window.misses if window.misses else 1

    def replayed(gpu_experts: int, dynamic: bool) -> Replayed:
        holds_all = gpu_experts == usage.shape[1]
        slots = usage.size if holds_all else min(round(setup.slots[gpu_experts] * (1 - draft_share)), usage.size)
        result = replay(trace, slots, setup.promotion, usage, dynamic=dynamic, fixed=min(setup.gpu_only, slots))
        misses = np.ceil((1 - result.hits) * width * top_k * distinct - 0.5).astype(int)
        counts = np.bincount(misses.reshape(-1)).tolist()
        return Replayed(gpu_experts=gpu_experts, dynamic=dynamic, hit_rate=result.hit_rate, misses=counts)

    replays = [replayed(gpu_experts, setup.dynamic) for gpu_experts in sorted(setup.slots)]
    if not setup.dynamic:
        replays.append(replayed(setup.gpu_experts, dynamic=True))
    return WhatIf(routed=tokens, hit_rate=1 - window.misses / window.experts.size, replays=replays)
