"""The experts as the runner sees them: a way to compute them for each kind of batch, and promotion between steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gpu_attention.kernels import Kernels
from gpu_attention.tokens import FEW_TOKENS
from ktlite.experts.decode import DecodeExperts
from ktlite.experts.host import HostExperts
from ktlite.experts.prefill import PrefillExperts, UploadRing
from ktlite.experts.slots import Slots
from ktlite.experts.split import Rates, fetch_shares, plan_layer
from ktlite.family.transfer import Uploader

# In prefill the host waits for the pools, but not for uploads: behind those it can queue the next layer's kernels.
_LAUNCH_S = 2e-3


class HybridExperts:
    def __init__(
        self,
        host: HostExperts,
        slots: Slots,
        kernels: Kernels,
        uploader: Uploader,
        rates: Rates,
        *,
        pcie_share: float | None,
        doorbell: bool,
        dynamic: bool,
    ) -> None:
        """`pcie_share` overrides the split that the rates call for."""
        self.host, self.slots, self.rates = host, slots, rates
        self._kernels, self._uploader, self._dynamic = kernels, uploader, dynamic
        self.uses = self.hits = 0
        self.last_missed = np.zeros((0, 0, 0), bool)  # [layers, tokens, k], of the last decode step that was read
        self.on_step: Callable[[np.ndarray, np.ndarray], None] | None = None  # told the experts, and which missed
        self.on_drafting: Callable[[np.ndarray], None] | None = None  # told the experts, numbered through all layers
        shape = host.shape
        self._main_layers = shape.layers - shape.draft_layers
        self._first_of_layer = np.arange(shape.layers)[:, None, None] * shape.per_layer
        reachable = host.pinned or not slots.table.is_cuda  # a kernel can fetch only from pinned memory
        self.fetches = fetch_shares(rates, pcie_share, FEW_TOKENS, shape.top_k, len(slots.staging) * reachable)
        self.decode = DecodeExperts(host, slots, kernels, self.fetches, doorbell)
        self._ring = UploadRing(host, slots)
        # With nowhere to upload to, the mailbox has room for a whole chunk.
        pool_pairs = host.mailbox.capacity * (1 if slots.staging else shape.top_k)
        self._planner = partial(
            plan_layer, rates=replace(rates, lead=_LAUNCH_S), forced_share=pcie_share, pool_capacity=pool_pairs
        )

    def for_prefill(self, ages: np.ndarray) -> PrefillExperts:
        """`ages` counts, for each token, the tokens between it and its prompt's end."""

        def warm(layer: int, experts: np.ndarray) -> None:
            self.slots.placement.warm(self._first_of_layer[layer] + experts, ages)

        return PrefillExperts(self.host, self.slots, self._ring, self._kernels, self._uploader, self._planner, warm)

    def observe(self, experts: np.ndarray, places: np.ndarray) -> None:
        """Learn from the routing, [layers, tokens, k], of a finished decode step."""
        layers = slice(self._main_layers)
        used, missed = (self._first_of_layer + experts)[layers], places[layers] < 0
        self.last_missed = missed
        self.uses += used.size
        self.hits += used.size - int(np.count_nonzero(missed))
        if self.on_step:
            self.on_step(experts[layers], missed)
        self.slots.placement.observe(used.reshape(-1))

    def observe_drafting(self, experts: np.ndarray) -> None:
        """The same for a pass of the draft head."""
        used = (self._first_of_layer + experts)[self._main_layers :].reshape(-1)
        self.slots.placement.count(used)
        if self.on_drafting:
            self.on_drafting(used)

    def promote(self) -> None:
        """This can take the host a millisecond, so the device should have a step queued."""
        if self._dynamic:
            self.slots.promote()
