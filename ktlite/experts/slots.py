"""The device's expert slots, and the swaps that keep the hot experts in them."""

from collections import deque
from typing import Any

import torch

from gpu_attention.experts.products import ExpertSlots
from ktlite.experts.host import HostExperts
from ktlite.experts.placement import Placement


class Slots:
    """One pool for all layers: the placement's slots, and then `staging` more, which hold an expert for one layer."""

    def __init__(self, host: HostExperts, placement: Placement, staging: int, device: torch.device) -> None:
        self._host, self.placement = host, placement
        self._streams = torch.get_device_module(device)
        self._promoting = self._streams.Stream()
        self._filling: deque[tuple[int, Any]] = deque()  # slots, each with the event that ends its copy
        self.promotions = 0
        self.staging = range(len(placement.occupants), len(placement.occupants) + staging)

        layout = host.store.layout
        memory = torch.empty(self.staging.stop, layout.expert_bytes, dtype=torch.uint8, device=device)
        self.weights = ExpertSlots(memory, layout.hidden, layout.widths, layout.limit)
        for slot in range(placement.fixed, len(placement.occupants)):  # `host.fill_gpu_only` fills the others
            host.upload(int(placement.occupants[slot]), memory[slot])
        self._slot_of = torch.tensor(placement.slot_of, device=device)
        self.table = self._slot_of.view(host.shape.layers, -1)

    @property
    def holds_all(self) -> bool:
        return self.staging.start == self._host.shape.count

    def promote(self) -> None:
        """Start the swaps that the scores call for. No step waits for them.

        The victims are unmapped behind the steps already queued, which may still read them. The copies wait for that
        point on a stream of their own, and each maps its expert as it ends.
        """
        while self._filling and self._filling[0][1].query():
            self._filling.popleft()
        swaps = self.placement.swap([slot for slot, _ in self._filling])
        if not swaps:
            return
        for swap in swaps:
            self._slot_of[swap.victim].fill_(-1)
        unmapped = self._streams.Event()
        unmapped.record()
        with self._streams.stream(self._promoting):
            unmapped.wait()
            for swap in swaps:
                self._host.upload(swap.newcomer, self.weights.memory[swap.slot])
                self._slot_of[swap.newcomer].fill_(swap.slot)
                mapped = self._streams.Event()
                mapped.record()
                self._filling.append((swap.slot, mapped))
        self.promotions += len(swaps)
