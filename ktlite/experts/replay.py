"""What the engine's promotion would make of a recorded routing."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ktlite.config import Promotion
from ktlite.experts.placement import Placement, Quota, Swap


@dataclass(frozen=True)
class Replay:
    hits: np.ndarray  # [steps, layers]: the share of each layer's choices that were resident
    choices: np.ndarray  # [steps]: how many each layer made
    uploads: np.ndarray  # [steps]: how many were decided while each step ran

    @property
    def hit_rate(self) -> float:
        return float(np.average(self.hits.mean(1), weights=self.choices))

    @property
    def uploads_per_step(self) -> float:
        return float(self.uploads.mean())


def replay(
    trace: np.ndarray | Sequence[np.ndarray],
    quotas: Sequence[Quota],
    settings: Promotion,
    usage: np.ndarray,
    *,
    drafting: Sequence[np.ndarray] = (),
    dynamic: bool = True,
    copies_per_step: float = math.inf,
) -> Replay:
    """What the engine would make of a `trace` of steps [layers, choices], starting from `usage` [layers, experts].

    A draft head's layers come last in `usage`, and `drafting` has its experts before each step, numbered through all
    layers. The engine sees step n's routing while step n + 1 runs. A victim is gone from n + 2, and its slot serves the
    newcomer from n + 3, or from n + 2 if a draft pass comes before that and gives the copy time. Copies beyond
    `copies_per_step` wait for their turn, with their slots empty.
    """
    per_layer = usage.shape[1]
    placement = Placement(quotas, per_layer, settings, usage)
    resident = placement.slot_of >= 0
    first_of_layer = per_layer * np.arange(len(trace[0]))[:, None]
    hits = np.zeros((len(trace), len(first_of_layer)))
    uploads = np.zeros(len(trace), np.int32)
    copying = deque[Swap]()
    room = 0.0  # for copies in this step

    def finish_copies() -> None:
        nonlocal room
        while copying and room >= 1:
            resident[copying.popleft().newcomer] = True
            room -= 1

    for step, experts in enumerate(trace):
        room = copies_per_step + (room if room < 1 else 0)  # a copy under way goes on, but idle time is lost
        if drafting and len(drafting[step]):
            placement.count(drafting[step])
            finish_copies()
        decided = placement.swap([swap.newcomer for swap in copying]) if dynamic and step else []
        used = first_of_layer + experts
        hits[step] = resident[used].mean(1)
        finish_copies()
        resident[[swap.victim for swap in decided]] = False
        copying.extend(decided)
        placement.observe(used.reshape(-1))
        uploads[step] = len(decided)
    return Replay(hits, np.array([experts.shape[1] for experts in trace]), uploads)


def disk_shares(
    trace: Sequence[np.ndarray], quotas: Sequence[Quota], settings: Promotion, usage: np.ndarray, on_disk: np.ndarray
) -> np.ndarray:
    """The share of the choices that come from the files, for each row of `on_disk` [cases, size classes].

    RAM gives up its lowest scores, so the experts that are only in the files are about the lowest of all.
    """
    per_layer = usage.shape[1]
    placement = Placement(quotas, per_layer, settings, usage)
    scores = placement.scores.reshape(-1, per_layer)
    layers = len(trace[0])
    from_disk = np.zeros(len(on_disk))
    for experts in trace:
        for quota, absent in zip(quotas, on_disk.T, strict=True):
            own = [layer for layer in quota.layers if layer < layers]
            rising = np.sort(scores[list(quota.layers)], axis=None)
            chosen = np.take_along_axis(scores[own], experts[own], 1).reshape(-1)
            below, up_to = (np.searchsorted(rising, chosen, side) for side in ("left", "right"))
            from_disk += ((absent[:, None] - below) / (up_to - below)).clip(0, 1).sum(1)  # equal scores share the risk
        placement.observe((per_layer * np.arange(layers)[:, None] + experts).reshape(-1))
    return from_disk / sum(experts.size for experts in trace)
