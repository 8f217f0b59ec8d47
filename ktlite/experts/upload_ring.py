"""The staging slots, as prefill uses them."""

import numpy as np
import torch

from ktlite.experts.host import HostExperts
from ktlite.experts.slots import ClassSlots, Slots


class UploadRing:
    """The staging slots in two halves: a group of experts is copied into one while the other is computed from.

    The halves lie elsewhere for each size class. That is safe, since each upload waits for all earlier work.
    """

    def __init__(self, host: HostExperts, slots: Slots) -> None:
        self._host = host
        self._slots = slots
        self._streams = torch.get_device_module(slots.table.device)
        self.copying = self._streams.Stream()
        self.group_size = max(slots.staging_count // 2, 1)
        self._free = [self._streams.Event() for _ in range(2)]
        self._filled = [self._streams.Event() for _ in range(2)]

    def slots(self, own: ClassSlots, count: int) -> np.ndarray:
        """Where the first `count` uploads of a layer go."""
        return own.staging.start + np.arange(count) % (2 * self.group_size)

    def upload(self, layer: int, group: int, experts: np.ndarray) -> None:
        """Some of the layer's experts overwrite the group's half, once the work queued so far is done."""
        own = self._slots.of_layer(layer)
        first = own.staging.start + group % 2 * self.group_size
        self._free[group % 2].record()
        with self._streams.stream(self.copying):
            self._free[group % 2].wait()
            for slot, expert in enumerate(experts.tolist(), first):
                self._host.upload(layer * self._host.shape.per_layer + expert, own.weights.memory[slot])
            self._filled[group % 2].record()

    def await_upload(self, group: int) -> None:
        self._filled[group % 2].wait()
