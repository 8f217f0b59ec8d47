"""A look-up that the host drives: a prompt's, and that of a decode step without the doorbell."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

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

    def __init__(self, reader: TableReader, kernels: Kernels, uploader: Uploader) -> None:
        self._reader = reader
        self._kernels = kernels
        self._uploader = uploader
        self._faults = np.zeros((len(reader.tables), 0, 1), np.int32)
        self._pieces: list[list[Future[None]]] = [[] for _ in reader.tables]

    def start(self, rows: Tensor) -> None:
        """A piece is some of the columns, for all tokens: equal n-grams give equal rows in the same column."""
        tokens, tables, per_token = rows.shape
        self._records = small_pages(tables, tokens, per_token, self._reader.record_bytes)
        self._faults = np.zeros((tables, tokens, per_token), np.int32)
        download = Download(rows).start()
        step = max(_PIECE_ROWS // tokens, 1)
        columns = [slice(first, first + step) for first in range(0, per_token, step)]
        threads = ThreadPoolExecutor(_THREADS, "rows")
        self._pieces = [
            [threads.submit(self._read, download, table, each) for each in columns] for table in range(tables)
        ]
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

    def close(self) -> None:
        for pieces in self._pieces:
            for piece in pieces:
                piece.cancel()

    def _read(self, download: Download, table: int, columns: slice) -> None:
        wanted = download.wait()[0][:, table, columns]
        rows, places = np.unique(wanted, return_inverse=True)
        records, faults = self._reader.read(table, rows)
        places = places.reshape(wanted.shape)
        self._records[table, :, columns] = records.take(places, axis=0)
        self._faults[table, :, columns] = faults[places]


class WaitingLookUp(HostLookUp):
    """For decode steps. The host waits for the rows inside each pass, so they are never late."""

    def begin_step(self) -> None:
        pass

    def end_step(self) -> Callable[[], dict[int, str] | None]:
        failures = self.failures()
        return lambda: failures

    def recover(self) -> None:
        pass
