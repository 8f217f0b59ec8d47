"""The host's side of the experts: the store, the pools that compute from it, and the mailbox between us and them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from cpu_experts.formats import Quantized
from cpu_experts.pool.mailbox import ABSENT, Mailbox
from cpu_experts.pool.pools import Pools
from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier
from cpu_experts.topology import PoolSpec
from ktlite.checkpoint.progress import progress
from ktlite.experts import pinning
from ktlite.family.experts import ExpertShape

log = logging.getLogger(__name__)

ExpertReader = Callable[[int, int], list[Quantized]]  # of a layer, and an expert's number in it

_MOST_LOADERS = 32  # each holds an expert while it loads, and more would not make a disk faster
_SMALL_PINNED_BYTES = 256 << 20  # the buffers through which steps' inputs and results pass


class HostExperts:
    def __init__(
        self,
        shape: ExpertShape,
        widths: tuple[int, ...],
        specs: Sequence[PoolSpec],
        tier: Tier,
        mailbox_tokens: int,
        folder: Path,
        *,
        huge_pages: bool,
        in_process: bool,
        occupants: Sequence[np.ndarray] | None = None,
    ) -> None:
        """The pools start now, and compile or load their kernels while the store is filled.

        `occupants` has each size class's places, with the expert that starts there or -1. By default all have one.
        """
        self.shape = shape.in_slices(widths)
        self.tier = tier
        self.mailbox_pinned = False
        self.store_pinned = False  # all of it, so that no upload blocks its caller
        self.fetchable = False  # whether a kernel can read the store
        self._class_of = shape.class_of_expert()
        if occupants is None:
            occupants = [np.flatnonzero(self._class_of == index) for index in range(len(shape.classes))]
        in_places = np.concatenate(occupants)
        filled = np.flatnonzero(in_places >= 0)
        self.holds_all = len(filled) == shape.count
        self.table = ABSENT - torch.arange(len(self._class_of), dtype=torch.int32)  # `homes`, for kernels
        self.homes[in_places[filled]] = filled

        with ExitStack() as resources:
            nodes = [spec.node for spec in specs]
            self.store = ExpertStore(shape.layouts(widths), [len(each) for each in occupants], nodes, huge_pages)
            resources.callback(self.store.close)
            self.mailbox = Mailbox(shape.hidden, shape.most_choices, len(specs), mailbox_tokens, self.store.count)
            resources.callback(self.mailbox.close)
            self.mailbox.occupants[:] = in_places
            self.pools = Pools(self.store, self.mailbox, specs, tier, folder, in_process)
            resources.callback(self.pools.close)
            self._resources = resources.pop_all()
        self.memory = torch.from_numpy(self.store.memory)
        # For each class and slice, (origin, size): the slice of place p lies at origin + p × size in `memory`.
        self.regions = [
            [
                (self.store.start(index, part) - places.start * size, size)
                for part, size in enumerate(layout.slice_bytes)
            ]
            for index, (layout, places) in enumerate(zip(self.store.layouts, self.store.places, strict=True))
        ]

    @property
    def homes(self) -> np.ndarray:
        """Each expert's place, or the number below -1 by which the mailbox names one that is absent."""
        return self.table.numpy()

    @property
    def commonest_class(self) -> int:
        """The size class with the most experts in the store. The machine's rates are measured on it."""
        return int(np.argmax([len(places) for places in self.store.places]))

    def experts_of(self, size_class: int) -> list[int]:
        """Those that are in the store."""
        return np.flatnonzero((self._class_of == size_class) & (self.homes >= 0)).tolist()

    def fill(self, read_expert: ExpertReader, threads: int) -> None:
        stored = [self.experts_of(size_class) for size_class in range(len(self.shape.classes))]
        total = self.shape.bytes_of([len(experts) for experts in stored])

        def load(expert: int) -> int:
            self.load(read_expert, expert, int(self.homes[expert]))
            return self.shape.classes[self._class_of[expert]].expert_bytes

        with progress("Loading experts", total) as advance:
            _load_all(load, chain(*stored), threads, advance)
        if not self.holds_all:
            self.store.allocate_all()
        if (share := self.store.misplaced_share()) > 0.01:
            log.warning(
                "%.0f%% of the experts are not on their pool's NUMA node, and are read more slowly", 100 * share
            )

    def load(self, read_expert: ExpertReader, expert: int, place: int, copiers: Executor | None = None) -> None:
        """Leaves `homes` as it is."""
        gate, up, down = read_expert(*divmod(expert, self.shape.per_layer))
        self.store.write(place, gate, up, down, copiers)

    def load_into_slots(self, occupants: np.ndarray, read_expert: ExpertReader, threads: int, slots: Tensor) -> None:
        """Those of one class's slots that have no place here. Each passes through a small store, to be sliced."""
        unfilled = np.flatnonzero(self.homes[occupants] < 0).tolist()
        if not unfilled:
            return
        layout = self.store.layouts[self._class_of[occupants[0]]]
        at_once = min(threads, _MOST_LOADERS)
        free_places = SimpleQueue[int]()
        for place in range(at_once):
            free_places.put(place)

        def load(slot: int) -> int:
            place = free_places.get()
            try:
                gate, up, down = read_expert(*divmod(int(occupants[slot]), self.shape.per_layer))
                passage.write(place, gate, up, down)
                for part, target in enumerate(slots[slot].split(layout.slice_bytes)):
                    target.copy_(torch.from_numpy(passage.slice(place, part)))
            finally:
                free_places.put(place)
            return layout.expert_bytes

        with (
            closing(ExpertStore([layout], [at_once], [None] * len(layout.widths), huge_pages=False)) as passage,
            progress("Loading GPU-only experts", len(unfilled) * layout.expert_bytes) as advance,
        ):
            _load_all(load, unfilled, threads, advance)

    def pin(self, cache_ram: int = 0) -> None:
        """Let the GPU reach the mailbox and the store directly. The prefix cache will pin `cache_ram` more bytes."""
        if not self.holds_all:
            self.table = self.table.pin_memory()
        mailbox = self._resources.enter_context(closing(pinning.PinnedMemory(self.mailbox.memory)))
        self.mailbox_pinned = mailbox.readable_by_kernels
        if not self.mailbox_pinned:
            log.warning(
                "Cannot pin any memory (%s). Decode will run without CUDA graphs, several times more slowly, and "
                "uploads will be slow too. Free some RAM.",
                mailbox.refusal,
            )
            return
        store = pinning.PinnedMemory(self.store.memory, headroom=cache_ram + _SMALL_PINNED_BYTES)
        self._resources.callback(store.close)
        self.store_pinned = not store.refusal
        self.fetchable = store.readable_by_kernels
        if store.refusal:
            log.warning(
                "Only %.0f%% of the experts could be pinned in memory (%s). Decode will leave all misses to the pools, "
                "and the other experts' uploads will be several times slower. Free some RAM; WSL2 pins only about "
                "half of what it is given.",
                *(100 * store.size / self.store.memory.nbytes, store.refusal),
            )

    def upload(self, expert: int, slot: Tensor) -> None:
        """Queue the copy on the current stream. What is not pinned is copied before this returns."""
        for in_store, in_slot in self._pieces(self._class_of[expert], int(self.homes[expert]), slot):
            in_slot.copy_(in_store, non_blocking=True)

    def download(self, size_class: int, slot: Tensor, place: int) -> None:
        """The other way."""
        for in_store, in_slot in self._pieces(size_class, place, slot):
            in_store.copy_(in_slot, non_blocking=True)

    def close(self) -> None:
        self._resources.close()

    def _pieces(self, size_class: int, place: int, slot: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The same bytes of a place and of a slot, in runs that do not cross from one pinned piece to the next."""
        if place < 0:
            raise LookupError(f"expert {ABSENT - place} is not in the store")
        written = 0
        for origin, size in self.regions[size_class]:
            start = origin + place * size
            end = start + size
            while start < end:
                count = min(end - start, pinning.PIECE_BYTES - start % pinning.PIECE_BYTES)
                yield self.memory[start : start + count], slot[written : written + count]
                start += count
                written += count


def _load_all(load: Callable[[int], int], items: Iterable[int], threads: int, advance: Callable[[int], None]) -> None:
    """`load` returns the bytes that it has loaded. After a failure, the items that have not begun are dropped."""
    workers = ThreadPoolExecutor(min(threads, _MOST_LOADERS), "loader")
    try:
        for size in workers.map(load, items):
            advance(size)
    finally:
        workers.shutdown(cancel_futures=True)
