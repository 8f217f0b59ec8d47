"""A decode step's experts. With the doorbell the host takes no part, so the whole step can be one CUDA graph."""

import numpy as np
import torch
from torch import Tensor

from cpu_experts.kernels.job import MOST_GUESSES
from gpu_attention.experts.doorbell import EXPIRED, POSTED, TICKET, Doorbell, Fetches
from gpu_attention.experts.router import Router, Routing
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import FEW_TOKENS
from ktlite.experts.decode_reads import DecodeReads
from ktlite.experts.guessing import Guesser
from ktlite.experts.host import HostExperts
from ktlite.experts.slots import Slots
from ktlite.family.batch import Batch

_DEADLINE_MS = 2000
_EPOCH = 1 << 20  # tickets jump by this much after a failure, so that no late answer matches
_STATE_WORDS = 4


class DecodeExperts:
    def __init__(
        self,
        host: HostExperts,
        slots: Slots,
        kernels: Kernels,
        shares: np.ndarray,
        doorbell: bool,
        reads: DecodeReads | None,
        prefetch: bool,
    ) -> None:
        """`shares` says how many experts to fetch over PCIe, for each size class and number of tokens and of misses."""
        self._host = host
        self._slots = slots
        self._kernels = kernels
        self.doorbell = doorbell
        self._reads = reads
        shape = host.shape
        mailbox = host.mailbox
        device = slots.table.device
        self._in_burst = False

        # All that the host wants to know of a step, in one piece: the doorbell's state, the guesses and the routing.
        # A layer with a smaller top-k leaves -1 in its last columns.
        per_layer = (FEW_TOKENS, shape.most_choices)
        self._routing_start = _STATE_WORDS + shape.layers * MOST_GUESSES
        words = self._routing_start + 2 * shape.layers * FEW_TOKENS * shape.most_choices
        self.record = torch.full((words,), -1, dtype=torch.int32, device=device)
        self.record[:_STATE_WORDS] = 0
        self._experts, self._places = self.record[self._routing_start :].view(2, shape.layers, *per_layer)
        self._weights = torch.zeros(per_layer, device=device)

        self._bell = Doorbell(
            state=self.record[:3],
            request=torch.from_numpy(mailbox.request) if doorbell else None,
            done=torch.from_numpy(mailbox.done) if doorbell else None,
            tokens=torch.from_numpy(mailbox.tokens),
            experts=torch.from_numpy(mailbox.experts),
            weights=torch.from_numpy(mailbox.weights),
            x=torch.from_numpy(mailbox.x),
            answers=torch.from_numpy(mailbox.out),
            deadline_ms=_DEADLINE_MS,
        )
        self._orders = torch.zeros(1 + slots.staging_count, dtype=torch.int32, device=device)
        self._fetches = [
            [Fetches(row, self._orders, own.staging.start) for row in rows]
            for own, rows in zip(slots.classes, torch.tensor(shares, device=device), strict=True)
        ]
        self._fetching = bool(shares.any())
        self._live_homes = host.table.view(shape.layers, -1)
        self._homes = self._live_homes.to(device, copy=True)
        self._regions = [torch.tensor(each, device=device) for each in host.regions]
        self.guesser: Guesser | None = None
        if prefetch and doorbell and not slots.holds_all:  # without the doorbell, the pools sleep between layers
            guesses = self.record[_STATE_WORDS : self._routing_start].view(shape.layers, MOST_GUESSES)
            self.guesser = Guesser(host, slots, kernels, self._homes, guesses)

    def start(self, layer: int, x: Tensor, logits: Tensor, router: Router, batch: Batch) -> None:
        tokens = len(x)
        rows = slice(batch.first_row, batch.first_row + tokens)
        routing = Routing(self._experts[layer, rows], self._places[layer, rows], self._weights[:tokens])
        top_k = self._host.shape.top_k_of(layer)
        chosen = routing if top_k == routing.experts.shape[1] else Routing(*(each[:, :top_k] for each in routing))
        self._kernels.route(logits, router, batch.ids, batch.lanes, self._slots.table[layer], chosen)
        self._x = x
        self._routing = routing
        self._size_class = self._host.shape.class_of_layer[layer]
        self._submitted = False
        if self._slots.holds_all:
            return
        fetches = self._fetches[self._size_class][tokens - 1]
        if self.guesser:
            fetches = self.guesser.with_guesses(layer, fetches)
        if self._reads:
            # The host may change them at any time, and the kernel's threads must all see the same.
            self._kernels.copy_words(self._live_homes[layer], self._homes[layer])
        places = self._kernels.post_misses(x, routing, self._homes[layer], fetches, self._bell)
        self._routing = routing._replace(places=places)
        if self.guesser:
            self.guesser.guess(layer + 1, x, batch)  # only now, so that the pools need not wait for it
        if not self.doorbell and self._bell.state[POSTED].item():
            if self._reads and not self._reads.resolve():
                self._bell.state[POSTED] = 0
                self._bell.state[EXPIRED] = 1
                return
            self._host.pools.submit(tokens)
            self._submitted = True

    def finish(self, out: Tensor) -> None:
        kernels = self._kernels
        own = self._slots.classes[self._size_class]
        if self._fetching:
            kernels.fetch_experts(self._host.memory, self._regions[self._size_class], self._orders, own.staging_memory)
        kernels.mix_experts(self._x, self._routing.places, self._routing.weights, own.weights, out)
        if self._submitted:
            self._host.pools.wait()
        if not self._slots.holds_all:
            kernels.collect_answers(self._bell, out)

    def begin_burst(self) -> None:
        """From here the pools spin on the doorbell."""
        if self.doorbell and not self._in_burst and not self._slots.holds_all:
            self._host.pools.open_burst()
            self._in_burst = True

    def end_burst(self) -> None:
        if self._in_burst:
            self._host.pools.close_burst()
            self._in_burst = False

    def read(self, record: np.ndarray, tokens: int) -> tuple[np.ndarray, np.ndarray] | None:
        """A step's experts and places, each [layers, tokens, k], or None if a pool or a read failed it."""
        if record[EXPIRED]:
            return None
        experts, places = record[self._routing_start :].reshape(2, *self._experts.shape)[:, :, :tokens]
        return experts, places

    def judge_guesses(self, record: np.ndarray, experts: np.ndarray, places: np.ndarray) -> None:
        """Of a step that guessed, with what `read` gave for it."""
        if self.guesser:
            guesses = record[_STATE_WORDS : self._routing_start].reshape(-1, MOST_GUESSES)
            self.guesser.judge(guesses, experts, places)

    def recover(self) -> None:
        """Steps that are still queued run first, and count for nothing. Then raises any `ExpertReadError`."""
        self.record.cpu()
        self._host.pools.revive()
        self.end_burst()
        self._bell.state[TICKET] += _EPOCH
        self._bell.state[EXPIRED] = 0
        if self._reads:
            self._reads.reset()
