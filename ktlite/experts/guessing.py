"""Guessing a layer's misses from the input of the layer before, so that they can be read while RAM would be idle.

A guess only moves bytes. It never changes which experts a token uses, and never evicts one.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpu_attention.experts.doorbell import Fetches
from gpu_attention.experts.guesses import Guesses
from gpu_attention.experts.router import Routing
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import FEW_TOKENS
from ktlite.experts.host import HostExperts
from ktlite.experts.slots import Slots
from ktlite.family.batch import Batch

_POOLED_GUESSES = 2  # the pools have neither the time nor the caches for more
_LEAST_USEFUL = 0.2  # guesses a layer, below which making them costs more than they save
_TRIAL_STEPS = 32
_PAUSE_STEPS = 256


class GuessPolicy:
    """Steps guess for as long as enough of the guesses turn out to be misses. Otherwise they pause, and try again."""

    def __init__(self) -> None:
        self._pause = 0  # steps left
        self._trial: list[float] = []

    def next_step_guesses(self) -> bool:
        if self._pause:
            self._pause -= 1
            return False
        return True

    def observe(self, useful: float) -> None:
        """A step's useful guesses for each layer."""
        self._trial.append(useful)
        if len(self._trial) == _TRIAL_STEPS:
            if sum(self._trial) < _LEAST_USEFUL * _TRIAL_STEPS:
                self._pause = _PAUSE_STEPS
            self._trial.clear()


class Guesser:
    def __init__(self, host: HostExperts, slots: Slots, kernels: Kernels, homes: Tensor, record: Tensor) -> None:
        """`homes` is the device's copy, by layer. `record` is int32 [layers, MOST_GUESSES], and starts as -1."""
        self._shape = host.shape
        self._slots = slots
        self._kernels = kernels
        self._homes = homes
        self.policy = GuessPolicy()
        self.useful = 0  # guesses so far that named a miss
        self._guessed_layer: int | None = None
        for_pools = torch.from_numpy(host.mailbox.guesses)
        self._guesses = [Guesses(row, for_pools, _POOLED_GUESSES) for row in record]
        experts, places, weights = record.new_zeros(3, FEW_TOKENS, host.shape.top_k)
        self._routing = Routing(experts, places, weights.view(torch.float32))

    def guess(self, layer: int, x: Tensor, batch: Batch) -> None:
        """From the input of the layer before, if the batch knows this layer's gate.

        With short RAM the homes may be a step old. The pools then read the wrong expert, which does no harm.
        """
        self._guessed_layer = None
        if layer >= self._shape.main_layers or layer not in batch.gates:
            return
        kernels = self._kernels
        matrix, router = batch.gates[layer]
        routing = Routing(*(each[: len(x)] for each in self._routing))
        logits = kernels.linear(x, matrix, torch.float32)
        kernels.route(logits, router, batch.ids, batch.lanes, self._slots.table[layer], routing)
        kernels.post_guesses(routing, self._homes[layer], self._guesses[layer])
        self._guessed_layer = layer

    def with_guesses(self, layer: int, fetches: Fetches) -> Fetches:
        if layer != self._guessed_layer:
            return fetches
        return replace(fetches, guessed=self._guesses[layer].experts)

    def judge(self, record: np.ndarray, experts: np.ndarray, places: np.ndarray) -> None:
        """From a step's guesses, and its routing [layers, tokens, k]."""
        guessed_layers = np.s_[1 : self._shape.main_layers]
        guesses = record[guessed_layers]
        missed = np.where(places < 0, experts, -1)[guessed_layers]
        is_useful = (guesses >= 0) & (missed[..., None] == guesses[:, None, None]).any((1, 2))
        useful = int(np.count_nonzero(is_useful))
        self.useful += useful
        self.policy.observe(useful / max(len(guesses), 1))
