"""The device's expert slots, and the swaps that keep the hot experts in them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpu_attention.experts.products import ExpertSlots
from ktlite.experts.host import HostExperts
from ktlite.experts.placement import Placement, Swap
from ktlite.experts.unpinned import UnpinnedCopier


@dataclass(frozen=True)
class ClassSlots:
    """The slots' memory as one size class sees it: cut into slots of its size, from its first hot one on."""

    weights: ExpertSlots
    staging: range  # the slots between the hot ones and these are other classes' memory

    @property
    def staging_memory(self) -> Tensor:
        return self.weights.memory[self.staging.start :]


class Slots:
    """Each size class's hot slots, and `staging` more that all classes share, to hold an expert for one layer."""

    def __init__(self, host: HostExperts, placement: Placement, staging: int, device: torch.device) -> None:
        """The slots of the placement's fixed experts are left for the caller to fill."""
        self._host = host
        self.placement = placement
        self.staging_count = staging
        self.promotions = 0
        self._streams = torch.get_device_module(device)
        self._promoting = self._streams.Stream()
        self._arriving: set[int] = set()  # experts whose copies have not been seen to end
        self._copies: deque[tuple[int, Any]] = deque()  # those that are queued, each with the event that ends it
        self._copier = UnpinnedCopier(host, device) if device.type == "cuda" and not host.store_pinned else None

        hot = [quota.slots for quota in placement.quotas]
        self.holds_all = sum(hot) == host.shape.count
        self.memory = torch.empty(host.shape.slot_bytes(hot, staging), dtype=torch.uint8, device=device)
        self.classes = self._divide(hot)
        for own, quota, occupants in zip(self.classes, placement.quotas, placement.occupants, strict=True):
            for slot in range(quota.fixed, quota.slots):
                host.upload(int(occupants[slot]), own.weights.memory[slot])
        self._slot_of = torch.tensor(placement.slot_of, device=device)
        self.table = self._slot_of.view(host.shape.layers, -1)

    def of_layer(self, layer: int) -> ClassSlots:
        return self.classes[self._host.shape.class_of_layer[layer]]

    def promote(self) -> None:
        """Start the swaps that the scores call for. No step waits for them.

        The victims are unmapped behind the steps already queued, which may still read them. The copies wait for that
        point on a stream of their own, and each maps its expert as it ends.
        """
        while self._copies and self._copies[0][1].query():
            self._arriving.remove(self._copies.popleft()[0])
        swaps = self.placement.swap(self._arriving)
        if not swaps:
            return
        for swap in swaps:
            self._slot_of[swap.victim].fill_(-1)
            self._arriving.add(swap.newcomer)
        unmapped = self._streams.Event()
        unmapped.record()
        if self._copier:
            self._copier.submit(partial(self._copy, swaps, unmapped, self._copier.upload))
        else:
            self._copy(swaps, unmapped, self._host.upload)
        self.promotions += len(swaps)

    def close(self) -> None:
        if self._copier:
            self._copier.close()

    def _copy(self, swaps: list[Swap], unmapped: Any, upload: Callable[[int, Tensor], None]) -> None:
        with self._streams.stream(self._promoting):
            unmapped.wait()
            for swap in swaps:
                upload(swap.newcomer, self.classes[swap.size_class].weights.memory[swap.slot])
                self._slot_of[swap.newcomer].fill_(swap.slot)
                mapped = self._streams.Event()
                mapped.record()
                self._copies.append((swap.newcomer, mapped))

    def _divide(self, hot: list[int]) -> list[ClassSlots]:
        classes = []
        start = 0
        staging_start = self._host.shape.bytes_of(hot)
        for layout, count in zip(self._host.store.layouts, hot, strict=True):
            size = layout.expert_bytes
            first = -((start - staging_start) // size) if self.staging_count else count
            staging = range(first, first + self.staging_count)
            memory = self.memory[start : start + staging.stop * size].view(staging.stop, size)
            weights = ExpertSlots(memory, layout.hidden, layout.widths, layout.activation, layout.formats)
            classes.append(ClassSlots(weights, staging))
            start += count * size
        return classes
