"""The shared memory through which tokens reach the pools and their answers come back."""

import math
import mmap
import os

import numpy as np

from cpu_experts import linux
from cpu_experts.kernels.job import MOST_GUESSES

ABSENT = -2  # in place of a place, ABSENT - e names an expert e that is not in the store. -1 is no expert at all

_ALIGNMENT = 128  # CPUs fetch cache lines in pairs


class Mailbox:
    """Pool p writes out[p, t] for every t below the token count: its slice of the token's weighted experts, summed.

    During a burst the sender writes the payload, then any new value to `request`, and waits until done[p, 0] equals
    it for every pool. The answer is NaN if an expert or the token count is out of range, or if the experts are of
    several size classes.

    A request that names absent experts is not answered. The pools write its ticket to `stalled`, wake whoever sleeps
    on that word, and wait until someone has put places there instead.

    `guesses` are places that the next request may name, the likeliest first, or -1. They may change at any time, and
    change no answer: during a burst, idle pools read those experts into their caches.

    `occupants` has the number of the expert in each place. The pools add a token's experts up in that order, so that
    the rounding of an answer does not depend on which places they happen to have.
    """

    def __init__(
        self, hidden: int, top_k: int, pools: int, capacity: int, places: int, descriptor: int | None = None
    ) -> None:
        """`descriptor` attaches to another process's mailbox of the same sizes."""
        if min(hidden, top_k, pools, capacity) < 1:
            raise ValueError(f"a mailbox needs positive sizes, not {hidden=}, {top_k=}, {pools=}, {capacity=}")
        self.hidden = hidden
        self.top_k = top_k
        self.pools = pools
        self.capacity = capacity
        choices = (capacity, top_k)
        signals = [(1,), (1,), (1,), (pools, _ALIGNMENT // 4), (MOST_GUESSES,)]
        shapes = [*signals, choices, choices, (capacity, hidden), (pools, capacity, hidden), (places,)]
        starts = np.cumsum([0, *(linux.round_up(4 * math.prod(shape), _ALIGNMENT) for shape in shapes)])
        is_new = descriptor is None
        if descriptor is None:
            descriptor = linux.create_shared("ktlite-mailbox", linux.round_up(int(starts[-1]), mmap.PAGESIZE))
        self.descriptor = descriptor
        self.memory = linux.map_shared(descriptor)
        self.request, self.tokens, self.stalled, self.done, self.guesses, self.experts, weights, x, out, occupants = (
            np.ndarray(shape, np.int32, self.memory, start) for shape, start in zip(shapes, starts, strict=False)
        )
        self.weights, self.x, self.out = (words.view(np.float32) for words in (weights, x, out))
        self.occupants = occupants
        if is_new:
            self.guesses[:] = -1
            self.occupants[:] = np.arange(places)

    def close(self) -> None:
        """The memory itself is freed with its last view."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1
