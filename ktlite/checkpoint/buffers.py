"""Memory to read large tensors into."""

import mmap
import threading
import weakref

import numpy as np

from cpu_experts import linux


class Buffers:
    """Hands out the same memory again, once nothing refers to the array that had it. Threads may share one.

    A direct read into `huge_pages` is quicker, since the drive is given a few long runs of memory. They are only for
    a few experts' worth: once RAM is full, the kernel spends minutes on compacting it for more.
    """

    def __init__(self, huge_pages: bool = False) -> None:
        self._allocate = _huge_pages if huge_pages else _small_pages
        self._lock = threading.Lock()
        self._blocks: list[tuple[memoryview, weakref.ref[np.ndarray]]] = []  # each with the array that last had it

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            self._blocks.sort(key=lambda block: len(block[0]))
            free = [index for index, (_, holder) in enumerate(self._blocks) if holder() is None]
            fitting = [index for index in free if len(self._blocks[index][0]) >= size]
            if fitting:
                memory, _ = self._blocks.pop(fitting[0])
            else:
                if free:
                    del self._blocks[free[-1]]  # so there are never more than were held at once
                memory = self._allocate(size)
            buffer = np.frombuffer(memory, np.uint8, size)
            self._blocks.append((memory, weakref.ref(buffer)))
        return buffer


def _small_pages(size: int) -> memoryview:
    """Faulting them in one by one would take longer than the read."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def _huge_pages(size: int) -> memoryview:
    """As many as fit whole, if the system gives them."""
    memory = linux.map_private(size)
    linux.advise(memory, linux.MADV_HUGEPAGE)
    return memory.data
