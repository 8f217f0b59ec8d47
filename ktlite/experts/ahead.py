"""Uploading some of a layer's cold experts during its attention, when PCIe would be idle in prefill."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpu_attention.experts.products import ExpertSlots
from ktlite.experts.host import HostExperts
from ktlite.experts.slots import Slots

# Of a layer's cold experts. A long chunk uploads about twice as many, so few of these would have suited the pools.
_SHARE_AHEAD = 0.25


class UploadsAhead:
    """Slots for one forward pass, which hold one layer's experts at a time.

    They are the pass's own memory, so the decode steps and other passes between two layers cannot overwrite them.
    Every expert must have a place in the store, since only then does no place change during a copy.
    """

    def __init__(self, host: HostExperts, slots: Slots, copying: Any, most_bytes: int) -> None:
        """`copying` is the stream of the other uploads."""
        self._host = host
        self._slots = slots
        self._copying = copying
        device = slots.table.device
        self._streams = torch.get_device_module(device)
        useful_bytes = int(_SHARE_AHEAD * host.shape.per_layer) * max(each.expert_bytes for each in host.shape.classes)
        self._memory = torch.empty(min(most_bytes, useful_bytes), dtype=torch.uint8, device=device)
        if self._memory.is_cuda:
            self._memory.record_stream(copying)  # a pass may be dropped while its copies run
        self._free = self._streams.Event()
        self._free.record()
        self._layer = 0
        self._experts = np.zeros(0, np.int64)  # of that layer, in the order of their slots
        self._arrivals: list[Any] = []  # an event for each

    @property
    def under_way(self) -> int:
        """How many experts have yet to arrive."""
        return sum(not arrival.query() for arrival in self._arrivals)

    def start(self, layer: int) -> None:
        """Queue the copies of the cold experts with the highest scores, in place of the last layer's."""
        placement = self._slots.placement
        per_layer = self._host.shape.per_layer
        first = layer * per_layer
        memory = self._weights(layer).memory
        cold = np.flatnonzero(placement.slot_of[first : first + per_layer] < 0)
        count = min(int(_SHARE_AHEAD * len(cold)), len(memory))
        self._layer = layer
        self._experts = cold[np.argsort(-placement.scores[first + cold], kind="stable")[:count]]
        self._arrivals = [self._streams.Event() for _ in range(count)]
        with self._streams.stream(self._copying):
            self._free.wait()
            for slot, expert in enumerate(self._experts.tolist()):
                self._host.upload(first + expert, memory[slot])
                self._arrivals[slot].record()

    def slot_of(self, layer: int) -> np.ndarray:
        """For each of the layer's experts, its slot here or -1."""
        slots = np.full(self._host.shape.per_layer, -1, np.int32)
        if layer == self._layer:
            slots[self._experts] = np.arange(len(self._experts))
        return slots

    @contextmanager
    def reading(self) -> Iterator[ExpertSlots]:
        """The work that is queued inside runs after this layer's copies, and before the next one's."""
        self._arrivals[-1].wait()
        yield self._weights(self._layer)
        self._free.record()

    def _weights(self, layer: int) -> ExpertSlots:
        hot = self._slots.of_layer(layer).weights
        size = hot.memory.shape[1]
        count = len(self._memory) // size
        return replace(hot, memory=self._memory[: count * size].view(count, size))
