"""The experts as the runner sees them: a way to compute them for each kind of batch, and promotion between steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from gpu_attention.kernels import Kernels
from gpu_attention.tokens import FEW_TOKENS
from ktlite.experts.decode import DecodeExperts
from ktlite.experts.decode_reads import DecodeReads
from ktlite.experts.host import HostExperts
from ktlite.experts.prefill import PrefillExperts
from ktlite.experts.slots import Slots
from ktlite.experts.split import LayerPlan, Rates, fetch_shares, plan_layer
from ktlite.experts.upload_ring import UploadRing
from ktlite.family.batch import Batch
from ktlite.family.transfer import Uploader

# In prefill the host waits for the pools, but not for uploads: behind those it can queue the next layer's kernels.
_LAUNCH_S = 2e-3


class HybridExperts:
    def __init__(
        self,
        host: HostExperts,
        slots: Slots,
        reads: DecodeReads | None,
        kernels: Kernels,
        uploader: Uploader,
        rates: Rates,
        *,
        pcie_share: float | None,
        doorbell: bool,
        dynamic: bool,
        spare_scratch: Callable[[int, int], int],
        prefetch: bool,
    ) -> None:
        """`rates` are those of an expert of mean size. `pcie_share` overrides the split that they call for."""
        self.host = host
        self.slots = slots
        self.rates = rates
        self._reads = reads
        self._kernels = kernels
        self._uploader = uploader
        self._pcie_share = pcie_share
        self._dynamic = dynamic
        self._spare_scratch = spare_scratch
        self._is_rehearsal = False
        self.uses = self.hits = 0
        self.disk_hits = 0
        self.disk_seconds = 0.0
        self._unbooked_disk_hits = 0
        self.last_missed = np.zeros((0, 0, 0), bool)  # [layers, tokens, k], of the last decode step that was read
        self.on_step: Callable[[np.ndarray, np.ndarray], None] | None = None  # told the experts, and which missed
        self.on_drafting: Callable[[np.ndarray], None] | None = None  # told the experts, numbered through all layers

        shape = host.shape
        self._main_layers = shape.main_layers
        self._first_of_layer = np.arange(shape.layers)[:, None, None] * shape.per_layer
        self._class_rates = [rates.scaled(each.expert_bytes / shape.mean_bytes) for each in shape.classes]
        shares = np.stack([self.fetch_shares(each) for each in self._class_rates])
        self.decode = DecodeExperts(host, slots, kernels, shares, doorbell, reads, prefetch)
        self._ring = UploadRing(host, slots)

    def fetch_shares(self, rates: Rates) -> np.ndarray:
        """How many of a decode step's misses cross PCIe, for experts that move at these rates."""
        can_fetch = self.host.fetchable or not self.slots.table.is_cuda
        most = self.slots.staging_count if can_fetch else 0
        return fetch_shares(rates, self._pcie_share, FEW_TOKENS, self.host.shape.most_choices, most)

    def for_prefill(self, tokens: int, spare_tokens: int) -> PrefillExperts:
        """For a pass with scratch memory for `spare_tokens` more. What it leaves may hold experts uploaded ahead."""

        def warm(layer: int, experts: np.ndarray, batch: Batch) -> None:
            # How far each token lies from its prompt's end. The placement learns most from the last ones.
            ages = np.concatenate([tile.following + np.arange(len(tile.ids))[::-1] for tile in batch.tiles])
            self.slots.placement.warm(self._first_of_layer[layer] + experts, ages)

        spare_bytes = 0 if self._pcie_share == 0 else self._spare_scratch(tokens, spare_tokens)
        parts = self.host, self.slots, self._ring, self._kernels, self._uploader
        return PrefillExperts(*parts, self._plan_layer, warm, self._is_rehearsal, spare_bytes)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """For start-up's prompts, whose results nobody uses. Each would otherwise read all that RAM lacks."""
        self._is_rehearsal = True
        try:
            yield
        finally:
            self._is_rehearsal = False

    def observe(self, experts: np.ndarray, places: np.ndarray) -> None:
        """Learn from the routing, [layers, tokens, k], of a finished decode step."""
        main = np.s_[: self._main_layers, :, : self.host.shape.top_k]
        used = (self._first_of_layer + experts)[main]
        missed = places[main] < 0
        self.last_missed = missed
        self.uses += used.size
        misses = int(np.count_nonzero(missed))
        self.hits += used.size - misses
        if self._reads:
            self._book_waits(self._reads, misses)
        if self.on_step:
            self.on_step(experts[main], missed)
        self.slots.placement.observe(used.reshape(-1))

    def observe_drafting(self, experts: np.ndarray) -> None:
        """The same for a pass of the draft head."""
        top_k = self.host.shape.top_k_of(self._main_layers)
        used = (self._first_of_layer + experts)[self._main_layers :, :, :top_k].reshape(-1)
        self.slots.placement.count(used)
        if self.on_drafting:
            self.on_drafting(used)

    def promote(self) -> None:
        """This can take the host a millisecond, so the device should have a step queued."""
        if self._dynamic:
            self.slots.promote()

    def _book_waits(self, reads: DecodeReads, misses: int) -> None:
        """Some are of the next step, which is running. They wait for its misses, so that no tier's count ever falls."""
        while reads.waits:
            choices, seconds = reads.waits.popleft()
            self._unbooked_disk_hits += choices
            self.disk_seconds += seconds
        booked = min(self._unbooked_disk_hits, misses)
        self._unbooked_disk_hits -= booked
        self.disk_hits += booked

    def _plan_layer(self, layer: int, counts: np.ndarray, is_resident: np.ndarray, under_way: int) -> LayerPlan:
        shape = self.host.shape
        rates = replace(self._class_rates[shape.class_of_layer[layer]], lead=_LAUNCH_S)
        # With nowhere to upload to, the mailbox has room for a whole chunk.
        pool_pairs = self.host.mailbox.capacity * (1 if self.slots.staging_count else shape.top_k)
        return plan_layer(counts, is_resident, rates, self._pcie_share, pool_pairs, under_way)
