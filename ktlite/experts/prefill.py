"""A prefill chunk's experts: in place, uploaded for one layer, or in the pools, all at the same time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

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
from ktlite.family.batch import Batch
from ktlite.family.transfer import Download, Uploader

_READ_AHEAD_FROM = 32  # choices for each expert, on average. With so many, hardly any expert goes unchosen

# Of a layer, its experts' counts, which of them need no further upload, and how many uploads are under way.
Planner = Callable[[int, np.ndarray, np.ndarray, int], LayerPlan]
Observer = Callable[[int, np.ndarray, Batch], None]  # of a layer, its experts [T, k], and their tokens


class UploadRing:
    """The staging slots in two halves: a group of experts is copied into one while the other is computed from.

    The halves lie elsewhere for each size class. That is safe, since a layer releases a half before it first uses it.
    """

    def __init__(self, host: HostExperts, slots: Slots) -> None:
        self._host = host
        self._streams = torch.get_device_module(slots.table.device)
        self.copying = self._streams.Stream()
        self.group_size = max(slots.staging_count // 2, 1)
        self._free = [self._streams.Event() for _ in range(2)]
        self._filled = [self._streams.Event() for _ in range(2)]

    def slots(self, own: ClassSlots, count: int) -> np.ndarray:
        """Where the first `count` uploads of a layer go."""
        return own.staging.start + np.arange(count) % (2 * self.group_size)

    def release(self, group: int) -> None:
        """The group's half may be overwritten once the work queued so far is done."""
        self._free[group % 2].record()

    def upload(self, own: ClassSlots, group: int, experts: np.ndarray) -> None:
        first = own.staging.start + group % 2 * self.group_size
        with self._streams.stream(self.copying):
            self._free[group % 2].wait()
            for slot, expert in enumerate(experts.tolist(), first):
                self._host.upload(expert, own.weights.memory[slot])
            self._filled[group % 2].record()

    def await_upload(self, group: int) -> None:
        self._filled[group % 2].wait()


@dataclass(frozen=True)
class _LayerWork:
    """One layer's, between `start` and `finish`."""

    layer: int
    slots: ClassSlots
    x: Tensor
    weights: Tensor
    experts: np.ndarray  # [T, k]
    counts: np.ndarray
    slot_of: np.ndarray  # among the hot and staging slots, or among those of `UploadsAhead`
    hot: np.ndarray  # the chosen experts that are in hot slots
    ahead: np.ndarray  # and those that were uploaded ahead
    groups: list[np.ndarray]  # of uploads, numbered across layers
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
        spare_bytes: int = 0,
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
        choices = torch.empty(3, len(x), shape.top_k, dtype=torch.int32, device=x.device)
        routing = Routing(choices[0], choices[1], choices[2].view(torch.float32))
        self._route(logits, router, batch, self._slots.table[layer], routing)
        experts, places, weights = Download(choices).start().wait()[0]
        if self._is_rehearsal:
            experts = self._with_stand_ins(layer, experts, places)

        # A promotion may end during routing. An expert that any token found in a slot is there for all of them.
        slot_of = np.full(shape.per_layer, -1, np.int32)
        slot_of[experts[places >= 0]] = places[places >= 0]
        counts = np.bincount(experts.reshape(-1), minlength=shape.per_layer)
        is_hot = slot_of >= 0
        if self._slots.ram:
            self._bring_into_ram(self._slots.ram, layer, np.flatnonzero((counts > 0) & ~is_hot), experts)
        if self._ahead:
            slot_of = np.where(is_hot, slot_of, self._ahead.slot_of(layer))
        plan = self._planner(layer, counts, slot_of >= 0, self._ahead.under_way if self._ahead else 0)
        slot_of[plan.uploaded] = ring.slots(own, len(plan.uploaded))

        uploads = layer * shape.per_layer + plan.uploaded
        groups = [uploads[first : first + ring.group_size] for first in range(0, len(uploads), ring.group_size)]
        for group, members in enumerate(groups[:2]):
            ring.release(group)
            ring.upload(own, group, members)
        cold = np.where(slot_of[experts] < 0, self._host.homes[layer * shape.per_layer + experts], -1)
        pooled_tokens = self._submit(x, cold, weights.view(np.float32)) if len(plan.pooled) else None
        hot = plan.resident[is_hot[plan.resident]]
        ahead = plan.resident[~is_hot[plan.resident]]
        self._work = _LayerWork(
            layer, own, x, routing.weights.clone(), experts, counts, slot_of, hot, ahead, groups, pooled_tokens
        )
        self._observer(layer, experts, batch)

    def finish(self, out: Tensor) -> None:
        work = self._work
        del self._work
        if len(work.hot) or len(work.ahead) or work.groups:
            self._compute_on_device(work, out)
        if self._ahead and self._next_layer_needs_most(work.layer, work.experts):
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

    def _next_layer_needs_most(self, layer: int, experts: np.ndarray) -> bool:
        """Whether it is likely to choose nearly all of its experts, judging by this layer's choices."""
        shape = self._host.shape
        return experts.size >= _READ_AHEAD_FROM * shape.per_layer and layer + 1 < shape.main_layers

    def _route(self, logits: Tensor, router: Router, batch: Batch, slot_of: Tensor, out: Routing) -> None:
        self._kernels.route(logits, router, batch.ids, batch.lanes, slot_of, out)
        if router.image_bias is None:
            return
        for rows in batch.image_rows():
            for_images = replace(router, bias=router.image_bias)
            own_out = Routing(*(each[rows] for each in out))
            self._kernels.route(logits[rows], for_images, batch.ids[rows], batch.lanes[rows], slot_of, own_out)

    def _with_stand_ins(self, layer: int, experts: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Experts in RAM take the choices of those that are only in the files."""
        homes = self._host.homes.reshape(self._host.shape.layers, -1)[layer]
        in_ram = np.flatnonzero(homes >= 0)
        if not len(in_ram):
            return experts
        return np.where((places < 0) & (homes[experts] < 0), in_ram[experts % len(in_ram)], experts)

    def _bring_into_ram(self, ram: Ram, layer: int, cold: np.ndarray, experts: np.ndarray) -> None:
        """A long chunk then has the next layer read, while this one and the next one's attention are computed."""
        shape = self._host.shape
        if self._reads_ahead:
            ram.stop_reading_ahead()
        ram.require(layer * shape.per_layer + cold)
        self._reads_ahead = self._next_layer_needs_most(layer, experts) and not self._is_rehearsal
        if self._reads_ahead:
            ram.read_ahead(layer + 1)

    def _submit(self, x: Tensor, cold: np.ndarray, weights: np.ndarray) -> Tensor:
        """Send the pools those tokens that have a cold expert."""
        mailbox = self._host.mailbox
        tokens = np.flatnonzero((cold != -1).any(1))
        on_device = self._uploader.integers(tokens)
        top_k = cold.shape[1]
        mailbox.experts[: len(tokens), :top_k] = cold[tokens]
        mailbox.experts[: len(tokens), top_k:] = -1
        mailbox.weights[: len(tokens), :top_k] = weights[tokens]
        torch.from_numpy(mailbox.x[: len(tokens)]).copy_(x.index_select(0, on_device).float())
        self._host.pools.submit(len(tokens))
        return on_device

    def _compute_on_device(self, work: _LayerWork, out: Tensor) -> None:
        ring = self._ring
        uploader = self._uploader
        # The hot experts make one call, those uploaded ahead a second, and each group of uploads another.
        calls = [work.hot, work.ahead, *(group % len(work.counts) for group in work.groups)]
        order = np.concatenate(calls)
        rank = np.full(len(work.counts), len(order), np.int16)
        rank[order] = np.arange(len(order))
        pair_ranks = rank[work.experts]
        pairs = uploader.integers(np.argsort(pair_ranks, axis=None, kind="stable"))
        outputs = work.x.new_empty(work.experts.size, work.x.shape[1])

        tables = [pair_blocks(work.slot_of[experts], work.counts[experts]) for experts in calls]
        all_blocks = uploader.integers(np.concatenate(tables)).split([len(table) for table in tables])
        all_pairs = pairs.tensor_split(np.cumsum([work.counts[experts].sum() for experts in calls]).tolist())

        def compute(call: int, slots: ExpertSlots) -> None:
            self._kernels.grouped_experts(work.x, all_pairs[call], all_blocks[call], work.weights, slots, outputs)

        if len(work.hot):
            compute(0, work.slots.weights)
        if self._ahead and len(work.ahead):
            with self._ahead.reading() as slots:
                compute(1, slots)
        for group in range(len(work.groups)):
            ring.await_upload(group)
            compute(2 + group, work.slots.weights)
            if group + 2 < len(work.groups):
                ring.release(group)
                ring.upload(work.slots, group + 2, work.groups[group + 2])
        self._kernels.sum_pairs(outputs, uploader.integers(pair_ranks < len(order)), out)
