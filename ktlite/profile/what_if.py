"""The latest routing, replayed with other numbers of slots, and with more RAM."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ktlite.experts.placement import Quota
from ktlite.experts.replay import Replay, disk_shares, replay
from ktlite.profile.format import MoreRam, Replayed, Setup, WhatIf

_USUAL_ERROR = 0.03  # of a replay's hit rate
_BISECTIONS = 7
_MORE_RAM = [gigabytes << 30 for gigabytes in (16, 32, 64, 128)]


class Window(NamedTuple):
    experts: np.ndarray  # [tokens, layers, k]
    widths: list[int]  # tokens in each step
    drafting: list[np.ndarray]  # the draft head's experts before each step
    misses: int
    distinct_misses: int  # an expert that several tokens of a step miss is read once
    promotions: int
    disk_hits: int


def what_if(window: Window, setup: Setup, usage: np.ndarray) -> WhatIf:
    """`usage` is what was known before the window, of a draft head's layers too."""
    tokens, layers, _ = window.experts.shape
    steps = np.split(window.experts, np.cumsum(window.widths)[:-1])
    trace = [step.swapaxes(0, 1).reshape(layers, -1) for step in steps]
    distinct = window.distinct_misses / window.misses if window.misses else 1
    hit_rate = 1 - window.misses / window.experts.size

    @cache
    def run(gpu_experts: int, dynamic: bool, copies_per_step: float) -> Replay:
        quotas = [Quota(each.layers, each.slots[gpu_experts]) for each in setup.size_classes]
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

    by_slots, more_ram = _with_more_memory(trace, setup, usage, window.disk_hits / window.experts.size)

    def replayed(gpu_experts: int, dynamic: bool) -> Replayed:
        result = run(gpu_experts, dynamic, copies_per_step)
        misses = np.ceil((1 - result.hits) * result.choices[:, None] * distinct - 0.5).astype(int)
        counts = np.bincount(misses.reshape(-1)).tolist()
        return Replayed(
            gpu_experts=gpu_experts,
            dynamic=dynamic,
            hit_rate=result.hit_rate,
            misses=counts,
            disk_share=by_slots.get(gpu_experts, 0.0),
        )

    replays = [replayed(gpu_experts, setup.dynamic) for gpu_experts in sorted(setup.slots)]
    if not setup.dynamic:
        replays.append(replayed(setup.gpu_experts, dynamic=True))
    return WhatIf(routed=tokens, hit_rate=hit_rate, replays=replays, more_ram=more_ram)


def _with_more_memory(
    trace: list[np.ndarray], setup: Setup, usage: np.ndarray, disk_share: float
) -> tuple[dict[int, float], list[MoreRam]]:
    """The drive's share for each value of --gpu-experts, and with more RAM. Now it really is `disk_share`."""
    if not setup.disk_bytes:
        return {}, []
    classes = setup.size_classes
    now = np.array([each.on_disk for each in classes])
    slots = {value: np.array([each.slots[value] for each in classes]) for value in setup.slots}
    sizes = sorted({min(size, setup.disk_bytes) for size in (*_MORE_RAM, setup.disk_bytes // 2, setup.disk_bytes)})
    cases = [now, *(now + slots[setup.gpu_experts] - each for each in slots.values())]
    cases += [now * (1 - size / setup.disk_bytes) for size in sizes]
    quotas = [Quota(each.layers, 0) for each in classes]
    replayed, *shares = disk_shares(trace, quotas, setup.promotion, usage, np.array(cases)).tolist()
    # A replay knows nothing of what prompts have read, so it only says by how much the share would change.
    shares = [min(share * disk_share / replayed, 1.0) if replayed else share for share in shares]
    more_ram = [
        MoreRam(more_bytes=size, disk_share=share) for size, share in zip(sizes, shares[len(slots) :], strict=True)
    ]
    return dict(zip(slots, shares, strict=False)), more_ram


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
