"""A decode step's look-up, from inside a CUDA graph.

The step is queued before the host knows its tokens, so the device rings for its rows, and a thread answers.
"""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import cycle
from threading import Thread

import numpy as np
import torch
from torch import Tensor

from gpu_attention.kernels import Kernels
from gpu_attention.tables.rows import EXPIRED, FAULTS, TICKET, RowBell
from gpu_attention.tokens import FEW_TOKENS
from ktlite.family.transfer import Download
from ktlite.tables import native
from ktlite.tables.reader import TableReader

_DEADLINE_MS = 2000


class DoorbellLookUp:
    """Its thread ends when this object is dropped."""

    def __init__(self, reader: TableReader, kernels: Kernels, device: torch.device) -> None:
        self._reader = reader
        self._kernels = kernels
        tables = len(reader.tables)
        per_token = reader.tables[0].rows_per_token
        shared = partial(torch.zeros, pin_memory=device.type == "cuda")
        self._bell = bell = RowBell(
            state=torch.zeros(FAULTS + tables * FEW_TOKENS, dtype=torch.int32, device=device),
            request=shared(2, dtype=torch.int32),
            rows=shared(FEW_TOKENS, tables, per_token, dtype=torch.int64),
            done=shared(tables, dtype=torch.int32),
            records=shared(tables, FEW_TOKENS, per_token, reader.record_bytes, dtype=torch.uint8),
            faults=shared(tables, FEW_TOKENS, per_token, dtype=torch.int32),
            deadline_ms=_DEADLINE_MS,
        )
        self._states = cycle([Download(bell.state) for _ in range(2)])  # two steps may be queued
        mailbox = native.Mailbox(
            request=bell.request.numpy(),
            rows=bell.rows.numpy(),
            done=bell.done.numpy(),
            records=bell.records.flatten(1, 2).numpy(),
            faults=bell.faults.flatten(1).numpy(),
            held=np.full((tables, FEW_TOKENS * per_token), -1),
        )
        self._signals = signals = np.zeros(2, np.int32)
        arguments = reader.new_queue(), reader.planes, mailbox
        # Compiled here, because the thread would miss its first deadline.
        closed = np.ones_like(signals)
        native.answer_doorbell(closed, *arguments)
        native.signal(closed, 0)
        thread = Thread(target=_answer, args=(reader, signals, *arguments), name="rows", daemon=True)
        thread.start()
        weakref.finalize(self, _close, signals, thread)

    def start(self, rows: Tensor) -> None:
        self._kernels.post_rows(rows, self._bell)

    def take(self, table: int, first: int, count: int, dtype: torch.dtype) -> Tensor:
        width = self._reader.tables[table].width
        return self._kernels.collect_rows(self._bell, table, first + count, width, dtype)[first:]

    def begin_step(self) -> None:
        """From here the thread spins, until the step has rung."""
        native.signal(self._signals, 1)

    def end_step(self) -> Callable[[], dict[int, str] | None]:
        """What it returns waits for the step, and gives its tokens' failures, or None if the rows came too late."""
        return partial(self._read, next(self._states).start())

    def recover(self) -> None:
        """After late rows. Steps that are still queued run first, without ringing, and count for nothing."""
        ticket = int(self._bell.state[TICKET])
        self._bell.state[EXPIRED] = 0
        native.signal(self._signals, ticket - int(self._signals[native.EXPECTED_TICKET]))

    def _read(self, download: Download) -> dict[int, str] | None:
        (state,) = download.wait()
        return None if state[EXPIRED] else self._reader.failures(state[FAULTS:].reshape(-1, FEW_TOKENS))


def _answer(reader: TableReader, *arguments: object) -> None:
    """Holding `reader` keeps open what the thread reads from."""
    native.answer_doorbell(*arguments)


def _close(signals: np.ndarray, thread: Thread) -> None:
    """The thread frees tensors as it ends, which aborts the process if Python is exiting meanwhile."""
    signals[native.CLOSED] = 1
    native.signal(signals, 1)
    thread.join(_DEADLINE_MS / 1000)  # a disk may hang
