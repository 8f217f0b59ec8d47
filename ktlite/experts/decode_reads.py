"""Decode's misses that are not in RAM either. The pools wait, and so does the GPU, until these have been read."""

import threading
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from cpu_experts import linux
from cpu_experts.pool.mailbox import ABSENT
from gpu_attention.experts.doorbell import READING
from ktlite.experts.host import HostExperts
from ktlite.experts.ram import Ram


class Wait(NamedTuple):
    """One layer's, for the drive."""

    choices: int  # of the experts that it read; 0 in a draft head
    seconds: float


class DecodeReads:
    """A thread that sleeps until a pool finds an absent expert behind the doorbell.

    A request whose expert cannot be read is never answered. So the step expires, and nothing of it is used.
    """

    def __init__(self, host: HostExperts, ram: Ram) -> None:
        self._host = host
        self._ram = ram
        self._serving = threading.Lock()
        self._served = 0  # the last ticket
        self._failure: Exception | None = None
        self._closed = False
        self.waits: deque[Wait] = deque()  # for the scheduler's thread to take
        self._thread = threading.Thread(target=self._serve, name="decode-reads", daemon=True)
        self._thread.start()

    def resolve(self) -> bool:
        """Put places into the mailbox for its absent experts. False if they cannot be read."""
        mailbox = self._host.mailbox
        shape = self._host.shape
        posted = mailbox.experts[: mailbox.tokens[0]]
        is_absent = posted <= ABSENT
        experts = ABSENT - posted[is_absent]
        started = time.perf_counter()
        try:
            read = self._ram.require(np.unique(experts), self._extend_deadline)
        except Exception as error:  # the scheduler's thread raises it
            self._failure = error
            return False
        if read:
            is_main = read[0] < shape.main_layers * shape.per_layer
            choices = sum(expert in read for expert in experts.tolist()) if is_main else 0
            self.waits.append(Wait(choices, time.perf_counter() - started))
        posted[is_absent] = self._host.homes[experts]
        return True

    def reset(self) -> None:
        """Once the burst is closed. From its return no late read can change the mailbox. Raises why one failed."""
        with self._serving:
            self._served = int(self._host.mailbox.stalled[0])
            self._host.mailbox.done[:, READING] = 0
            self.waits.clear()
            failure = self._failure
            self._failure = None
        if failure:
            raise failure

    def close(self) -> None:
        self._closed = True
        while self._thread.is_alive():
            linux.wake_all(self._host.mailbox.stalled)
            self._thread.join(0.01)

    def _serve(self) -> None:
        stalled = self._host.mailbox.stalled
        while not self._closed:
            with self._serving:
                if (ticket := int(stalled[0])) != self._served:
                    self._served = ticket
                    self.resolve()
            linux.sleep_while(stalled, ticket)

    def _extend_deadline(self) -> None:
        self._host.mailbox.done[:, READING] += 1
