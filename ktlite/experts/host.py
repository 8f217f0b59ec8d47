"""The host's side of the experts: the store, the pools that compute from it, and the mailbox between us and them."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cpu_experts.layout import ExpertLayout
from cpu_experts.mailbox import Mailbox
from cpu_experts.pools import Pools
from cpu_experts.store import ExpertStore
from cpu_experts.tiers import Tier
from cpu_experts.topology import PoolSpec
from ktlite.checkpoint.progress import progress
from ktlite.layers.family import ExpertShape

log = logging.getLogger(__name__)

ExpertReader = Callable[[int, int], list[tuple[np.ndarray, np.ndarray]]]

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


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
    ) -> None:
        """The pools start now, and compile or load their kernels while the store is filled."""
        self.shape, self.tier = shape, tier
        self.pinned = False
        with ExitStack() as resources:
            layout = ExpertLayout(shape.hidden, widths, shape.limit)
            self.store = ExpertStore(layout, shape.count, [spec.node for spec in specs], huge_pages)
            resources.callback(self.store.close)
            self.mailbox = Mailbox(shape.hidden, shape.top_k, len(specs), mailbox_tokens)
            resources.callback(self.mailbox.close)
            self.pools = Pools(self.store, self.mailbox, specs, tier, folder, in_process)
            resources.callback(self.pools.close)
            self._resources = resources.pop_all()
        self.homes = np.arange(shape.count, dtype=np.int32)  # each expert's place in the store
        self.memory = torch.from_numpy(self.store.memory)
        self.regions = list(zip(self.store.region_starts, layout.slice_bytes, strict=True))

    def fill(self, read_expert: ExpertReader, threads: int) -> None:
        def load(expert: int) -> None:
            self.store.write(int(self.homes[expert]), *read_expert(*divmod(expert, self.shape.per_layer)))

        workers = ThreadPoolExecutor(threads, "loader")
        try:
            with progress("Loading experts", self.shape.count * self.shape.expert_bytes) as advance:
                for _ in workers.map(load, range(self.shape.count)):
                    advance(self.shape.expert_bytes)
        finally:
            workers.shutdown(cancel_futures=True)
        if (share := self.store.misplaced_share()) > 0.01:
            log.warning(
                "%.0f%% of the experts are not on their pool's NUMA node, and are read more slowly", 100 * share
            )

    def pin(self) -> None:
        """Let the GPU reach the store and the mailbox directly."""
        runtime = torch.cuda.cudart()
        for memory in (self.mailbox.memory, self.store.memory):
            error = runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE_AND_MAPPED)
            if int(error):
                log.warning(
                    "Cannot pin the experts in memory (%s). Uploads will run at about a fifth of PCIe's speed, and "
                    "decode will run without CUDA graphs at about a third of its own. Raise `ulimit -l` or free RAM.",
                    runtime.cudaGetErrorString(error),
                )
                return
            self._resources.callback(runtime.cudaHostUnregister, memory.ctypes.data)
        self.pinned = True

    def upload(self, expert: int, slot: Tensor) -> None:
        """Queue the copy on the current stream."""
        home, first = int(self.homes[expert]), 0
        for start, size in self.regions:
            source = start + home * size
            slot[first : first + size].copy_(self.memory[source : source + size], non_blocking=True)
            first += size

    def close(self) -> None:
        self._resources.close()
