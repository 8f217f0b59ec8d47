"""Sleep: the GPU's memory is free for other programs, while the experts and the cached prompts wait in RAM.

The dense weights are dropped. A wake reads them from the files, which the system keeps in RAM if it has room.
"""

import gc
import logging
import time

import torch

from ktlite.engine.engine import Engine
from ktlite.engine.runner.memory import GpuMemory
from ktlite.errors import KtliteError
from ktlite.messages import Output

log = logging.getLogger(__name__)


class Sleeper:
    """Called between two steps. Each order that it gets has one ending, as a request has."""

    def __init__(self, engine: Engine, memory: GpuMemory | None, idle_seconds: float | None) -> None:
        """Without a GPU's `memory` there is nothing to free, and sleep is only a state."""
        self._engine = engine
        self._memory = memory
        self._idle_seconds = idle_seconds
        self._last_busy = time.monotonic()
        self._sleep_orders: list[str] = []  # that wait for the requests in progress
        self._outputs: list[Output] = []
        self.is_asleep = False

    def order_sleep(self, order_id: str) -> None:
        self._sleep_orders.append(order_id)

    def order_wake(self, order_id: str) -> None:
        while self._sleep_orders:
            self._fail(self._sleep_orders.pop(), "The server was woken before its requests had ended.")
        if self.wake_for(order_id):
            self._outputs.append(Output(id=order_id, finish="stop"))

    def wake_for(self, request_id: str) -> bool:
        """If that is impossible, the request fails, and the next one tries again."""
        if self.is_asleep and self._memory and (reason := self._load(self._memory)):
            self._unload(self._memory)
            self._fail(request_id, f"The server is asleep and cannot wake. {reason}")
            return False
        self.is_asleep = False
        self._last_busy = time.monotonic()
        return True

    def sleep_if_due(self, is_busy: bool) -> None:
        if is_busy:
            self._last_busy = time.monotonic()
            return
        has_idled = self._idle_seconds is not None and time.monotonic() - self._last_busy >= self._idle_seconds
        if not self.is_asleep and (self._sleep_orders or has_idled):
            if self._memory:
                self._engine.scheduler.cache.clear_device()
                self._unload(self._memory)
            self.is_asleep = True
            log.info("Asleep until the next request")
        while self._sleep_orders:
            self._outputs.append(Output(id=self._sleep_orders.pop(), finish="stop"))

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    def _unload(self, memory: GpuMemory) -> None:
        self._engine.runner.unload()
        _collect_garbage()  # the graphs and their owners refer to each other
        memory.release()

    def _load(self, memory: GpuMemory) -> str:
        """Why it failed, or nothing. The exception must not get out, since it holds what was loaded so far."""
        started = time.monotonic()
        try:
            memory.take_back()
            self._engine.runner.reload()
        except torch.OutOfMemoryError:
            return "Another program has taken the GPU's memory."
        except KtliteError as error:
            return str(error)
        _collect_garbage()
        log.info("Awake after %.1f s", time.monotonic() - started)
        return ""

    def _fail(self, request_id: str, message: str) -> None:
        log.error("%s: %s", request_id, message)
        self._outputs.append(Output(id=request_id, finish="error", error=message, unavailable=True))


def _collect_garbage() -> None:
    """Also among the objects that the service has frozen. What is left is frozen again, to spare decode."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
