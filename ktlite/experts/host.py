"""The host's side of the experts: the store, the pools that compute from it, and the mailbox between us and them."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cpu_experts.layout import ExpertLayout
from cpu_experts.pool.mailbox import Mailbox
from cpu_experts.pool.pools import Pools
from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier
from cpu_experts.topology import PoolSpec
from ktlite.checkpoint.progress import progress
from ktlite.family.contract import ExpertShape

log = logging.getLogger(__name__)

ExpertReader = Callable[[int, int], list[tuple[np.ndarray, np.ndarray]]]

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags
_MOST_LOADERS = 32  # each holds an expert while it loads, and more would not make a disk faster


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
        gpu_only: Sequence[int] = (),
    ) -> None:
        """The pools start now, and compile or load their kernels while the store is filled.

        The `gpu_only` experts get no place in the store. They belong in the device's first slots, in this order.
        """
        self.shape, self.tier, self._gpu_only = shape, tier, list(gpu_only)
        self.pinned = self.mailbox_pinned = False  # a kernel may touch only what is pinned; `pinned` means both
        self._stored = np.setdiff1d(np.arange(shape.count), self._gpu_only).tolist()
        with ExitStack() as resources:
            layout = ExpertLayout(shape.hidden, widths, shape.limit)
            self.store = ExpertStore(layout, len(self._stored), [spec.node for spec in specs], huge_pages)
            resources.callback(self.store.close)
            self.mailbox = Mailbox(shape.hidden, shape.top_k, len(specs), mailbox_tokens)
            resources.callback(self.mailbox.close)
            self.pools = Pools(self.store, self.mailbox, specs, tier, folder, in_process)
            resources.callback(self.pools.close)
            self._resources = resources.pop_all()
        self.homes = np.full(shape.count, -1, np.int32)  # each expert's place in the store, or -1
        self.homes[self._stored] = np.arange(len(self._stored))
        self.memory = torch.from_numpy(self.store.memory)
        self.regions = list(zip(self.store.region_starts, layout.slice_bytes, strict=True))

    def fill(self, read_expert: ExpertReader, threads: int) -> None:
        with progress("Loading experts", len(self._stored) * self.shape.expert_bytes) as advance:
            self._load(self.store, self._stored, read_expert, threads, advance)
        if (share := self.store.misplaced_share()) > 0.01:
            log.warning(
                "%.0f%% of the experts are not on their pool's NUMA node, and are read more slowly", 100 * share
            )

    def fill_gpu_only(self, read_expert: ExpertReader, threads: int, slots: Tensor) -> None:
        """A few at a time, through a small store that cuts them into slices."""
        if not self._gpu_only:
            return
        layout, batch = self.store.layout, min(threads, _MOST_LOADERS)
        with (
            closing(ExpertStore(layout, batch, [None] * len(layout.widths), huge_pages=False)) as passage,
            progress("Loading GPU-only experts", len(self._gpu_only) * layout.expert_bytes) as advance,
        ):
            for first in range(0, len(self._gpu_only), batch):
                experts = self._gpu_only[first : first + batch]
                self._load(passage, experts, read_expert, threads, advance)
                for place in range(len(experts)):
                    for part, target in enumerate(slots[first + place].split(layout.slice_bytes)):
                        target.copy_(torch.from_numpy(passage.slice(place, part)))

    def pin(self) -> None:
        """Let the GPU reach the mailbox and the store directly, as far as the system allows."""
        if refusal := self._register(self.mailbox.memory):
            cost = "Decode will run without CUDA graphs, several times more slowly, and uploads will be slow too"
        else:
            self.mailbox_pinned = True
            refusal = self._register(self.store.memory)
            cost = "Decode will leave all misses to the pools, and long prompts' uploads will be several times slower"
        self.pinned = not refusal
        if refusal:
            log.warning("Cannot pin the experts in memory (%s). %s. Raise `ulimit -l`, or free RAM.", refusal, cost)

    def upload(self, expert: int, slot: Tensor) -> None:
        """Queue the copy on the current stream."""
        home, first = int(self.homes[expert]), 0
        for start, size in self.regions:
            source = start + home * size
            slot[first : first + size].copy_(self.memory[source : source + size], non_blocking=True)
            first += size

    def close(self) -> None:
        self._resources.close()

    def _load(
        self,
        store: ExpertStore,
        experts: list[int],
        read_expert: ExpertReader,
        threads: int,
        advance: Callable[[int], None],
    ) -> None:
        def load(place: int) -> None:
            store.write(place, *read_expert(*divmod(experts[place], self.shape.per_layer)))

        workers = ThreadPoolExecutor(min(threads, _MOST_LOADERS), "loader")
        try:
            for _ in workers.map(load, range(len(experts))):
                advance(self.shape.expert_bytes)
        finally:
            workers.shutdown(cancel_futures=True)

    def _register(self, memory: np.ndarray) -> str | None:
        """Returns CUDA's reason if it refuses."""
        runtime, device = torch.cuda.cudart(), torch.cuda.current_device()

        def register() -> int:
            torch.cuda.set_device(device)
            return runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE_AND_MAPPED)

        # CUDA keeps a refusal as its thread's last error, for which torch would blame the next kernel.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(register).result()
        if int(error):
            return runtime.cudaGetErrorString(error)
        self._resources.callback(runtime.cudaHostUnregister, memory.ctypes.data)
        self._resources.callback(torch.cuda.synchronize, device)
        return None
