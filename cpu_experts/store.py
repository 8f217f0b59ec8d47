"""The one host copy of the experts, which the pools compute from and the GPU uploads from."""

import errno
import logging
import mmap
import os
import threading
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from cpu_experts import linux
from cpu_experts.layout import BLOCK, ExpertLayout

logger = logging.getLogger(__name__)

Matrix = tuple[np.ndarray, np.ndarray]  # uint8 codes [rows, columns / 2] and scales [rows, columns / 32]

_EXTENT = 8 * linux.HUGE_PAGE  # memory is allocated in pieces of this size, by the first writer that needs one
_SAMPLES = 1024  # pages of each region whose node is checked


class ExpertStore:
    """One region for each slice, on that slice's node. Slice s of expert n is at region_starts[s] + n * its size."""

    def __init__(self, layout: ExpertLayout, count: int, nodes: Sequence[int | None], huge_pages: bool = True) -> None:
        if len(nodes) != len(layout.widths):
            raise ValueError(f"experts in {len(layout.widths)} slices need as many NUMA nodes, not {tuple(nodes)}")
        if count < 0:
            raise ValueError(f"a store cannot hold {count} experts")
        self.layout, self.count, self.nodes = layout, count, tuple(nodes)
        self.huge_pages = huge_pages  # turns false if the system gives none
        sizes = [linux.round_up(max(count, 1) * size, linux.HUGE_PAGE) for size in layout.slice_bytes]
        self.region_starts = tuple(accumulate(sizes[:-1], initial=0))
        self.descriptor = linux.create_shared("ktlite-experts", sum(sizes))
        self.memory = linux.map_shared(self.descriptor)
        extents = linux.round_up(sum(sizes), _EXTENT) // _EXTENT
        self._locks = [threading.Lock() for _ in range(extents)]
        self._allocated = [False] * extents
        self._bind(sizes)
        if huge_pages:
            linux.advise(self.memory, linux.MADV_HUGEPAGE)

    def region(self, part: int) -> np.ndarray:
        """One slice of every expert."""
        return self.memory[self.region_starts[part] :][: self.count * self.layout.slice_bytes[part]]

    def slice(self, expert: int, part: int) -> np.ndarray:
        if not 0 <= expert < self.count:
            raise IndexError(f"the store holds {self.count} experts, so there is no expert {expert}")
        size = self.layout.slice_bytes[part]
        return self.region(part)[expert * size :][:size]

    def write(self, expert: int, gate: Matrix, up: Matrix, down: Matrix) -> None:
        """Cut whole matrices into slices. Many threads may write different experts at once."""
        hidden, inter = self.layout.hidden, self.layout.inter
        _check_matrix("gate", gate, inter, hidden)
        _check_matrix("up", up, inter, hidden)
        _check_matrix("down", down, hidden, inter)
        for part, end in enumerate(accumulate(self.layout.widths)):
            start, target = end - self.layout.widths[part], self.slice(expert, part)
            self._allocate(target)
            for gates, ups, downs, per_byte in zip(gate, up, down, (2, BLOCK), strict=True):
                for piece in (gates[start:end], ups[start:end], downs[:, start // per_byte : end // per_byte]):
                    target[: piece.size].reshape(piece.shape)[:] = piece
                    target = target[piece.size :]

    def misplaced_share(self) -> float:
        """Of a sample of the written pages that should be on a node, the share that is on another."""
        misplaced = seen = 0
        for start, size, node in zip(self.region_starts, self.layout.slice_bytes, self.nodes, strict=True):
            if node is None or not _has_other_nodes(node):
                continue
            offsets = np.linspace(0, self.count * size, _SAMPLES, endpoint=False, dtype=np.int64)
            try:
                found = linux.nodes_of(self.memory.ctypes.data + start + offsets // mmap.PAGESIZE * mmap.PAGESIZE)
            except OSError as error:
                logger.warning("cannot check that the experts are on their NUMA nodes: %s", error.strerror)
                return 0.0
            seen += int((found >= 0).sum())
            misplaced += int(((found >= 0) & (found != node)).sum())
        return misplaced / max(seen, 1)

    def close(self) -> None:
        """The memory itself is freed with its last view."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor, self.memory = -1, np.empty(0, np.uint8)

    def _bind(self, sizes: list[int]) -> None:
        refusals = []
        for start, size, node in zip(self.region_starts, sizes, self.nodes, strict=True):
            if node is None:
                continue
            try:
                linux.bind_to_node(self.memory[start : start + size], node)
            except OSError as error:
                hint = " (a container needs CAP_SYS_NICE)" if error.errno == errno.EPERM else ""
                if _has_other_nodes(node):
                    refusals.append(f"node {node}: {error.strerror}{hint}")
        if refusals:
            logger.warning(
                "cannot bind the experts to NUMA %s. Pools will read other nodes' memory, which can halve their speed",
                refusals[0],
            )

    def _allocate(self, target: np.ndarray) -> None:
        """Faulting pages in one by one would take longer than the copy."""
        start = target.ctypes.data - self.memory.ctypes.data
        for index in range(start // _EXTENT, (start + target.size - 1) // _EXTENT + 1):
            with self._locks[index]:
                if not self._allocated[index]:
                    extent = self.memory[index * _EXTENT :][:_EXTENT]
                    if not (self.huge_pages and self._make_huge(extent)):
                        linux.advise(extent, linux.MADV_POPULATE_WRITE)
                    self._allocated[index] = True

    def _make_huge(self, extent: np.ndarray) -> bool:
        """Most systems give shared memory no huge pages on a fault, but do grow one around a page that exists."""
        extent[:: linux.HUGE_PAGE].max()
        if linux.advise(extent, linux.MADV_COLLAPSE):
            return True
        # A failure is usually lasting (an old kernel, fragmented memory), and each try may compact memory in vain.
        if self.huge_pages and not linux.advise(extent, linux.MADV_COLLAPSE):
            self.huge_pages = False
            logger.info("the system gives the experts no huge pages, or too few; the pools lose a little speed")
        return self.huge_pages


def _has_other_nodes(node: int) -> bool:
    return node != 0 or len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) > 1


def _check_matrix(name: str, matrix: Matrix, rows: int, columns: int) -> None:
    for kind, array, per_byte in zip(("codes", "scales"), matrix, (2, BLOCK), strict=True):
        shape = (rows, columns // per_byte)
        if array.dtype != np.uint8 or array.shape != shape:
            raise ValueError(f"an expert's {name} {kind} must be uint8 {shape}, not {array.dtype} {array.shape}")
