"""The device's expert slots, and the swaps that keep the hot experts in them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_attention.experts.products import ExpertSlots
from ktlite.experts.host import HostExperts
from ktlite.experts.placement import Placement, Swap
from ktlite.experts.ram import Copy, Ram
from ktlite.experts.unpinned import UnpinnedCopier


@dataclass(frozen=True)
class ClassSlots:
    """The slots' memory as one size class sees it: cut into slots of its size, from its first hot one on."""

    weights: ExpertSlots
    staging: range  # the slots between the hot ones and these are other classes' memory

    @property
    def staging_memory(self) -> Tensor:
        return self.weights.memory[self.staging.start :]


class _QueuedCopy(NamedTuple):
    end: Any  # an event

    def done(self) -> bool:
        return self.end.query()

    def result(self) -> None:
        self.end.synchronize()


class Slots:
    """Each size class's hot slots, and `staging` more that all classes share, to hold an expert for one layer."""

    def __init__(
        self, host: HostExperts, placement: Placement, staging: int, device: torch.device, ram: Ram | None
    ) -> None:
        """Without `ram`, every expert has a copy in the store. The slots of those that lack one are left to fill."""
        self._host = host
        self.ram = ram
        self.placement = placement
        self.staging_count = staging
        self.promotions = 0
        self._streams = torch.get_device_module(device)
        self._promoting = self._streams.Stream()
        self._demoting = self._streams.Stream()
        self._arriving: set[int] = set()  # experts whose copies have not been seen to end, or that are settling
        self._copies: deque[tuple[int, Any]] = deque()  # those that are queued, each with the event that ends it
        self._settling: deque[tuple[int, Any]] = deque()  # mapped, each with an event behind the steps queued before
        self._demoted: dict[int, Any] = {}  # by victim, the event that a copy into its slot has to wait for
        self._copier = UnpinnedCopier(host, device) if device.type == "cuda" and not host.store_pinned else None

        hot = [quota.slots for quota in placement.quotas]
        self.holds_all = sum(hot) == host.shape.count
        self.memory = torch.empty(host.shape.slot_bytes(hot, staging), dtype=torch.uint8, device=device)
        self.classes = self._divide(hot)
        self.fill_from_store()
        self._slot_of = torch.tensor(placement.slot_of, device=device)
        self.table = self._slot_of.view(host.shape.layers, -1)

    def of_layer(self, layer: int) -> ClassSlots:
        return self.classes[self._host.shape.class_of_layer[layer]]

    def fill_from_store(self) -> None:
        """Queue the copy of each occupant that has a place."""
        for own, occupants in zip(self.classes, self.placement.occupants, strict=True):
            for slot, expert in enumerate(occupants.tolist()):
                if self._host.homes[expert] >= 0:
                    self._host.upload(expert, own.weights.memory[slot])

    def promote(self) -> None:
        """Start the swaps that the scores call for. No step waits for them.

        The victims are unmapped behind the steps already queued, which may still read them. The copies wait for that
        point on a stream of their own, and each maps its expert as it ends. A victim that RAM lacks is first copied
        down, beside those steps.
        """
        if self.ram:
            self._settle(self.ram)
            swaps = self.ram.swap(self._arriving, self._demote)
        else:
            self._arriving.difference_update(_take_ended(self._copies))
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

    def wait_until_queued(self) -> None:
        """Until every promotion's copies are on the device's streams."""
        if self._copier:
            self._copier.submit(lambda: None).result()

    def close(self) -> None:
        if self._copier:
            self._copier.close()

    def _settle(self, ram: Ram) -> None:
        """A step that was queued before an expert was mapped may still read it from its place."""
        if mapped := _take_ended(self._copies):
            steps_ended = self._streams.Event()
            steps_ended.record()
            self._settling.extend((expert, steps_ended) for expert in mapped)
        for expert in _take_ended(self._settling):
            self._arriving.remove(expert)
            ram.settled(expert)

    def _demote(self, swap: Swap, place: int) -> Copy:
        def queue() -> _QueuedCopy:
            with self._streams.stream(self._demoting):
                self._host.download(swap.size_class, self.classes[swap.size_class].weights.memory[swap.slot], place)
                copy = _QueuedCopy(self._streams.Event())
                copy.end.record()
            self._demoted[swap.victim] = copy.end
            return copy

        return self._copier.submit(lambda: queue().result()) if self._copier else queue()

    def _copy(self, swaps: list[Swap], unmapped: Any, upload: Callable[[int, Tensor], None]) -> None:
        with self._streams.stream(self._promoting):
            unmapped.wait()
            for swap in swaps:
                if demoted := self._demoted.pop(swap.victim, None):
                    demoted.wait()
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


def _take_ended(queue: deque[tuple[int, Any]]) -> list[int]:
    """From experts with events, which come to pass in their order."""
    experts = []
    while queue and queue[0][1].query():
        experts.append(queue.popleft()[0])
    return experts
