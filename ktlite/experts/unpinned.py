"""Promoting experts from a store that the system would not pin, without holding up the steps."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ktlite.experts.host import HostExperts


class UnpinnedCopier:
    """CUDA's own copy from such memory blocks its caller, and slows other threads' calls too.

    So a thread copies each expert into a pinned buffer, from which the GPU takes it by itself.
    """

    def __init__(self, host: HostExperts, device: torch.device) -> None:
        self._host = host
        size = max(each.expert_bytes for each in host.shape.classes)
        self._buffer = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._buffer_read = torch.get_device_module(device).Event()
        self._thread = ThreadPoolExecutor(1, "promotion")
        self._submitted: deque[Future[None]] = deque()

    def submit(self, work: Callable[[], None]) -> Future[None]:
        """Runs it on the thread. Raises what earlier work has raised."""
        while self._submitted and self._submitted[0].done():
            self._submitted.popleft().result()
        self._submitted.append(self._thread.submit(work))
        return self._submitted[-1]

    def upload(self, expert: int, slot: Tensor) -> None:
        """As `HostExperts.upload`, for submitted work."""
        store = self._host.store
        staged = self._buffer[: len(slot)]
        self._buffer_read.synchronize()
        slices = [store.slice(int(self._host.homes[expert]), part) for part in range(len(store.nodes))]
        np.concatenate(slices, out=staged.numpy())
        slot.copy_(staged, non_blocking=True)
        self._buffer_read.record()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
