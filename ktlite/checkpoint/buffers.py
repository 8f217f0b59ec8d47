"""Memory to read large tensors into."""

import mmap
import weakref

import numpy as np


class Buffers:
    """Hands out the same memory again, once nothing refers to the array that had it.

    It takes no huge pages. numpy would ask for them, and once the experts have filled RAM the kernel spends minutes on
    compacting it.
    """

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._holder: weakref.ref[np.ndarray] | None = None

    def take(self, size: int) -> np.ndarray:
        is_held = self._holder is not None and self._holder() is not None
        if self._memory is None or is_held or len(self._memory) < size:
            # Faulting small pages in one by one would take longer than the read.
            self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        buffer = np.frombuffer(self._memory, np.uint8, size)
        self._holder = weakref.ref(buffer)
        return buffer
