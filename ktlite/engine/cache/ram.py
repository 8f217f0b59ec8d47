"""The RAM tier's storage."""

import logging

import torch

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 26


class Ram:
    """Cells the size of a page, allocated a block at a time. A snapshot spans several, so nothing fragments.

    Copies are queued on the current stream, in order, so a cell may be reused as soon as it is freed.
    """

    def __init__(self, cell_bytes: int, limit_bytes: int, device: torch.device) -> None:
        self._cell_bytes = cell_bytes
        self._unallocated_bytes = limit_bytes
        self._device = device
        self._pinned = device.type == "cuda"
        self.cells: list[torch.Tensor] = []
        self.free: list[int] = []

    def has_room(self, size: int) -> bool:
        while len(self.free) * self._cell_bytes < size:
            if not self._grow():
                return False
        return True

    def could_hold(self, size: int) -> bool:
        return size <= len(self.cells) * self._cell_bytes + self._unallocated_bytes

    @torch.inference_mode()
    def store(self, row: torch.Tensor) -> tuple[int, ...]:
        cells = tuple(self.free.pop() for _ in range(0, len(row), self._cell_bytes))
        for host, part in self._pair(cells, row):
            host.copy_(part, non_blocking=True)
        return cells

    @torch.inference_mode()
    def load(self, cells: tuple[int, ...], row: torch.Tensor) -> None:
        for host, part in self._pair(cells, row):
            part.copy_(host, non_blocking=True)

    def read(self, cells: tuple[int, ...], size: int) -> torch.Tensor:
        """A copy that the host may read at once."""
        if self._pinned:
            torch.cuda.current_stream(self._device).synchronize()
        return torch.cat([self.cells[cell] for cell in cells])[:size]

    def _pair(self, cells: tuple[int, ...], row: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if len(row) == self._cell_bytes:
            return [(self.cells[cells[0]], row)]
        parts = row.split(self._cell_bytes)
        return [(self.cells[cell][: len(part)], part) for cell, part in zip(cells, parts, strict=True)]

    def _grow(self) -> bool:
        block_bytes = min(self._unallocated_bytes, max(BLOCK_BYTES, 4 * self._cell_bytes))
        if self._pinned and block_bytes:
            block_bytes = 1 << (block_bytes.bit_length() - 1)  # torch would round up to a power of two
        count = block_bytes // self._cell_bytes
        if not count:
            self._unallocated_bytes = 0
            return False
        try:
            block = torch.empty(count, self._cell_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        except RuntimeError as error:
            size = len(self.cells) * self._cell_bytes / 2**30
            log.warning("The prefix cache's RAM tier stays at %.1f GB, so it will forget sooner: %s", size, error)
            self._unallocated_bytes = 0
            return False
        self._unallocated_bytes -= block_bytes
        self.free.extend(range(len(self.cells), len(self.cells) + count))
        self.cells.extend(block.unbind())
        return True
