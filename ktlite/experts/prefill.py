"""A prefill chunk's experts: in place, uploaded for one layer, or in the pools, all at the same time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from gpu_attention.experts.products import ExpertSlots, pair_blocks
from gpu_attention.experts.router import Router, Routing
from gpu_attention.kernels import Kernels
from ktlite.experts.ahead import UploadsAhead
from ktlite.experts.host import HostExperts
from ktlite.experts.ram import Ram
from ktlite.experts.slots import ClassSlots, Slots
from ktlite.experts.split import LayerPlan
from ktlite.experts.upload_ring import UploadRing
from ktlite.family.batch import Batch
from ktlite.family.transfer import Download, Uploader

_READ_AHEAD_FROM = 32  # choices for each expert, on average. With so many, hardly any expert goes unchosen

# Of a layer, its experts' counts, which of them need no further upload, and how many uploads are under way.
Planner = Callable[[int, np.ndarray, np.ndarray, int], LayerPlan]
Observer = Callable[[int, np.ndarray, Batch], None]  # of a layer, its experts [T, k], and their tokens


@dataclass(frozen=True)
class _LayerWork:
    """One layer's, between `start` and `finish`."""

    layer: int
    slots: ClassSlots
    x: Tensor
    routing: Routing
    counts: np.ndarray  # of each expert's pairs
    slot_of: np.ndarray  # among the hot and staging slots, or among those of `UploadsAhead`; -1 for the pools
    hot: np.ndarray  # the chosen experts that are in hot slots
    ahead: np.ndarray  # and those that were uploaded ahead
    groups: list[np.ndarray]  # of those that pass through the ring
    pooled_tokens: Tensor | None


class PrefillExperts:
    def __init__(
        self,
        host: HostExperts,
        slots: Slots,
        ring: UploadRing,
        kernels: Kernels,
        uploader: Uploader,
        planner: Planner,
        observer: Observer,
        is_rehearsal: bool,
        spare_bytes: int,
    ) -> None:
        """For one forward pass. It may take `spare_bytes` of the device's memory to upload experts ahead."""
        self._host = host
        self._slots = slots
        self._ring = ring
        self._kernels = kernels
        self._uploader = uploader
        self._planner = planner
        self._observer = observer
        self._is_rehearsal = is_rehearsal
        self._reads_ahead = False
        self._ahead = None
        # Only a GPU's store is pinned. Copies from any other would keep the host from queueing attention.
        if spare_bytes and slots.staging_count and host.holds_all and host.store_pinned:
            self._ahead = UploadsAhead(host, slots, ring.copying, spare_bytes)
            self._ahead.start(0)

    def start(self, layer: int, x: Tensor, logits: Tensor, router: Router, batch: Batch) -> None:
        shape = self._host.shape
        ring = self._ring
        own = self._slots.of_layer(layer)
        table = self._slots.table[layer]
        places = table.new_empty(len(x), shape.top_k)
        routing = Routing(torch.empty_like(places), places, torch.empty_like(places, dtype=torch.float32))
        self._route(logits, router, batch, table, routing)
        experts, weights, slot_of = Download(routing.experts, routing.weights, table).start().wait()
        is_hot = slot_of >= 0
        if self._is_rehearsal:
            experts = self._with_stand_ins(layer, experts, is_hot)
            self._uploader.send(experts.astype(np.int32), routing.experts)

        counts = np.bincount(experts.reshape(-1), minlength=shape.per_layer)
        if self._slots.ram:
            self._bring_into_ram(self._slots.ram, layer, np.flatnonzero((counts > 0) & ~is_hot), len(x))
        if self._ahead:
            slot_of = np.where(is_hot, slot_of, self._ahead.slot_of(layer))
        plan = self._planner(layer, counts, slot_of >= 0, self._ahead.under_way if self._ahead else 0)
        slot_of[plan.uploaded] = ring.slots(own, len(plan.uploaded))

        uploads = plan.uploaded
        groups = [uploads[first : first + ring.group_size] for first in range(0, len(uploads), ring.group_size)]
        for group, members in enumerate(groups[:2]):
            ring.upload(layer, group, members)
        pooled_tokens = None
        if len(plan.pooled):
            pooled_tokens = self._submit(x, np.where(slot_of < 0, self._homes(layer), -1).take(experts), weights)
        hot = plan.resident[is_hot[plan.resident]]
        ahead = plan.resident[~is_hot[plan.resident]]
        self._work = _LayerWork(layer, own, x, routing, counts, slot_of, hot, ahead, groups, pooled_tokens)
        self._observer(layer, experts, batch)

    def finish(self, out: Tensor) -> None:
        work = self._work
        del self._work
        if len(work.hot) or len(work.ahead) or work.groups:
            self._compute_on_device(work, out)
        if self._ahead and self._next_layer_needs_most(work.layer, len(work.x)):
            self._ahead.start(work.layer + 1)
        if work.pooled_tokens is not None:
            self._host.pools.wait()
            for answer in torch.from_numpy(self._host.mailbox.out[:, : len(work.pooled_tokens)]):
                out.index_add_(0, work.pooled_tokens, self._fetch(answer, out.device))

    def _fetch(self, answer: Tensor, device: torch.device) -> Tensor:
        if not self._ahead:
            return answer.to(device, non_blocking=True)
        # By a kernel, since on the copy engine it would wait behind the next layer's experts.
        fetched = torch.empty_like(answer, device=device)
        self._kernels.copy_words(answer.view(-1).view(torch.int32), fetched.view(-1).view(torch.int32))
        return fetched

    def _next_layer_needs_most(self, layer: int, tokens: int) -> bool:
        """Whether so many tokens are likely to choose nearly all of its experts."""
        shape = self._host.shape
        return tokens * shape.top_k >= _READ_AHEAD_FROM * shape.per_layer and layer + 1 < shape.main_layers

    def _route(self, logits: Tensor, router: Router, batch: Batch, slot_of: Tensor, out: Routing) -> None:
        self._kernels.route(logits, router, batch.ids, batch.lanes, slot_of, out)
        if router.image_bias is None:
            return
        for rows in batch.image_rows():
            for_images = replace(router, bias=router.image_bias)
            own_out = Routing(*(each[rows] for each in out))
            self._kernels.route(logits[rows], for_images, batch.ids[rows], batch.lanes[rows], slot_of, own_out)

    def _homes(self, layer: int) -> np.ndarray:
        return self._host.homes.reshape(self._host.shape.layers, -1)[layer]

    def _with_stand_ins(self, layer: int, experts: np.ndarray, is_hot: np.ndarray) -> np.ndarray:
        """Experts in RAM take the choices of those that are only in the files."""
        homes = self._homes(layer)
        in_ram = np.flatnonzero(homes >= 0)
        if not len(in_ram):
            return experts
        return np.where((~is_hot & (homes < 0))[experts], in_ram[experts % len(in_ram)], experts)

    def _bring_into_ram(self, ram: Ram, layer: int, cold: np.ndarray, tokens: int) -> None:
        """A long chunk then has the next layer read, while this one and the next one's attention are computed."""
        shape = self._host.shape
        if self._reads_ahead:
            ram.stop_reading_ahead()
        ram.require(layer * shape.per_layer + cold)
        self._reads_ahead = self._next_layer_needs_most(layer, tokens) and not self._is_rehearsal
        if self._reads_ahead:
            ram.read_ahead(layer + 1)

    def _submit(self, x: Tensor, cold: np.ndarray, weights: np.ndarray) -> Tensor:
        """Send the pools those tokens that have a cold expert."""
        mailbox = self._host.mailbox
        top_k = cold.shape[1]
        tokens = np.unique(np.flatnonzero(cold != -1) // top_k)
        on_device = self._uploader.integers(tokens)
        mailbox.experts[: len(tokens), :top_k] = cold[tokens]
        mailbox.experts[: len(tokens), top_k:] = -1
        mailbox.weights[: len(tokens), :top_k] = weights[tokens]
        torch.from_numpy(mailbox.x[: len(tokens)]).copy_(x.index_select(0, on_device).float())
        self._host.pools.submit(len(tokens))
        return on_device

    def _compute_on_device(self, work: _LayerWork, out: Tensor) -> None:
        ring = self._ring
        experts = work.routing.experts
        pairs = experts.view(-1).argsort(stable=True).int()  # the host would keep the device waiting for milliseconds
        outputs = work.x.new_empty(len(pairs), work.x.shape[1])
        calls = _blocks_by_call(work)
        ahead, first, *groups = self._uploader.integers(np.concatenate(calls)).split([len(each) for each in calls])

        def compute(blocks: Tensor, slots: ExpertSlots) -> None:
            self._kernels.grouped_experts(work.x, pairs, blocks, work.routing.weights, slots, outputs)

        if len(first):
            compute(first, work.slots.weights)
        if self._ahead and len(ahead):
            with self._ahead.reading() as slots:
                compute(ahead, slots)
        for group, blocks in enumerate(groups):
            ring.await_upload(group)
            compute(blocks, work.slots.weights)
            if group + 2 < len(groups):
                ring.upload(work.layer, group + 2, work.groups[group + 2])
        self._kernels.sum_pairs(outputs, self._uploader.integers(work.slot_of >= 0)[experts], out)


def _blocks_by_call(work: _LayerWork) -> list[np.ndarray]:
    """Those of the experts that were uploaded ahead, those to compute before any upload has ended, and each group's.

    A share of the hot experts' blocks goes before each group. All in one call, they would hold the uploads up.
    """
    per_layer = len(work.counts)
    blocks = pair_blocks(np.arange(per_layer), work.counts)
    owners = blocks[:, 0].copy()
    blocks[:, 0] = work.slot_of[owners]

    def blocks_of(experts: np.ndarray) -> np.ndarray:
        is_wanted = np.zeros(per_layer, bool)
        is_wanted[experts] = True
        return blocks[is_wanted[owners]]

    first, *shares = np.array_split(blocks_of(work.hot), max(len(work.groups), 1))
    pieces = zip_longest(map(blocks_of, work.groups), shares, fillvalue=blocks[:0])
    return [blocks_of(work.ahead), first, *map(np.concatenate, pieces)]
