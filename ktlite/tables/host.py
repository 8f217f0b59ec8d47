"""A look-up that the host drives: a prompt's, and that of a decode step without the doorbell."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpu_attention.kernels import Kernels
from ktlite.family.transfer import Download, Uploader
from ktlite.tables.reader import TableReader, small_pages

_THREADS = 4  # one submits a few hundred thousand reads a second, which is less than a drive can take
_PIECE_ROWS = 1 << 14  # at least


class HostLookUp:
    """Each pass has its own threads, so that a short prompt never queues behind a long one."""

    def __init__(self, reader: TableReader, kernels: Kernels, uploader: Uploader, after: Self | None = None) -> None:
        """The look-up `after` gets the disk first."""
        self._reader = reader
        self._kernels = kernels
        self._uploader = uploader
        self._after = after
        self._rows: Tensor | None = None
        self._faults = np.zeros((len(reader.tables), 0, 1), np.int32)
        self._pieces: list[list[Future[None]]] = [[] for _ in reader.tables]

    def start(self, rows: Tensor) -> None:
        """A piece is some of the columns, for all tokens: equal n-grams give equal rows in the same column."""
        if self._rows is not None and self._rows.equal(rows):
            return
        self.cancel()
        self._rows = rows
        tokens, tables, per_token = rows.shape
        self._records = records = small_pages(tables, tokens, per_token, self._reader.record_bytes)
        self._faults = faults = np.zeros((tables, tokens, per_token), np.int32)
        download = Download(rows).start()
        earlier = list(chain(*self._after._pieces)) if self._after else []
        self._after = None  # or a long prompt would keep all its chunks' records

        def read(table: int, columns: slice) -> None:
            wait(earlier)
            wanted = download.wait()[0][:, table, columns]
            distinct, places = np.unique(wanted, return_inverse=True)
            places = places.reshape(wanted.shape)
            own_records, own_faults = self._reader.read(table, distinct)
            records[table, :, columns] = own_records.take(places, axis=0)
            faults[table, :, columns] = own_faults[places]

        step = max(_PIECE_ROWS // tokens, 1)
        pieces = [slice(first, first + step) for first in range(0, per_token, step)]
        threads = ThreadPoolExecutor(_THREADS, "rows")
        self._pieces = [[threads.submit(read, table, columns) for columns in pieces] for table in range(tables)]
        threads.shutdown(wait=False)

    def take(self, table: int, first: int, count: int, dtype: torch.dtype) -> Tensor:
        for piece in self._pieces[table]:
            piece.result()
        records = self._records[table, first : first + count]
        on_device = torch.empty(records.shape, dtype=torch.uint8, device=self._uploader.device)
        self._uploader.send(records, on_device)
        return self._kernels.unpack_rows(on_device, self._reader.tables[table].width, dtype)

    def is_ready(self, layer: int, patience_s: float) -> bool:
        """Whether this layer could run without waiting, after up to so long a wait."""
        by_table = zip(self._reader.tables, self._pieces, strict=True)
        return not any(wait(pieces, patience_s).not_done for table, pieces in by_table if table.layer == layer)

    def failures(self) -> dict[int, str]:
        """By token, for the rows that have been read so far."""
        return self._reader.failures(self._faults.max(axis=2))

    def cancel(self) -> None:
        for piece in chain(*self._pieces):
            piece.cancel()


class WaitingLookUp(HostLookUp):
    """For decode steps. The host waits for the rows inside each pass, so they are never late."""

    def begin_step(self) -> None:
        self._rows = None  # so that rows that have failed are tried again

    def end_step(self) -> Callable[[], dict[int, str] | None]:
        failures = self.failures()
        return lambda: failures

    def recover(self) -> None:
        pass
