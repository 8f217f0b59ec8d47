"""The one host copy of the experts, which the pools compute from and the GPU uploads from."""

import errno
import logging
import mmap
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from cpu_experts import linux
from cpu_experts.formats import Quantized
from cpu_experts.layout import ExpertLayout, matrix_shapes

logger = logging.getLogger(__name__)

_EXTENT = 8 * linux.HUGE_PAGE  # memory is allocated in pieces of this size, by the first writer that needs one
_WORTH_A_THREAD = 512 << 10  # bytes to copy
_SAMPLES = 1024  # pages of each region whose node is checked


class ExpertStore:
    """Room for `counts[c]` experts of each size class c, whose layout is `layouts[c]`.

    A *place* holds one expert, and places are numbered through the classes. Each part of the experts has a region on
    its pool's node, where its slices lie in the order of their places, without padding.
    """

    def __init__(
        self,
        layouts: Sequence[ExpertLayout],
        counts: Sequence[int],
        nodes: Sequence[int | None],
        huge_pages: bool = True,
    ) -> None:
        if len({(layout.hidden, layout.widths) for layout in layouts}) != 1:
            raise ValueError(f"a store needs layouts that share their hidden size and widths, not {tuple(layouts)}")
        if len(nodes) != len(layouts[0].widths):
            raise ValueError(f"experts in {len(layouts[0].widths)} slices need as many NUMA nodes, not {tuple(nodes)}")
        if len(counts) != len(layouts) or min(counts) < 0:
            raise ValueError(f"a store of {len(layouts)} size classes cannot hold {tuple(counts)} experts")
        self.layouts = tuple(layouts)
        self.places = tuple(range(first, end) for first, end in pairwise(accumulate(counts, initial=0)))
        self.count = sum(counts)
        self.nodes = tuple(nodes)
        self.huge_pages = huge_pages  # turns false if the system gives none
        sizes = [linux.round_up(max(self._region_bytes(part), 1), linux.HUGE_PAGE) for part in range(len(nodes))]
        self._region_starts = tuple(accumulate(sizes[:-1], initial=0))
        self.descriptor = linux.create_shared("ktlite-experts", sum(sizes))
        self.memory = linux.map_shared(self.descriptor)
        extents = linux.round_up(sum(sizes), _EXTENT) // _EXTENT
        self._locks = [threading.Lock() for _ in range(extents)]
        self._allocated = [False] * extents
        self._bind(sizes)
        if huge_pages:
            linux.advise(self.memory, linux.MADV_HUGEPAGE)

    def start(self, size_class: int, part: int) -> int:
        """Where in `memory` a class's first slice lies."""
        return self._region_starts[part] + sum(self._class_bytes(part)[:size_class])

    def region(self, part: int) -> np.ndarray:
        """One slice of every expert."""
        return self.memory[self._region_starts[part] :][: self._region_bytes(part)]

    def slice(self, place: int, part: int) -> np.ndarray:
        size_class = self._class_of(place)
        size = self.layouts[size_class].slice_bytes[part]
        index = place - self.places[size_class].start
        return self.memory[self.start(size_class, part) + index * size :][:size]

    def write(
        self, place: int, gate: Quantized, up: Quantized, down: Quantized, copiers: Executor | None = None
    ) -> None:
        """Cut whole matrices into slices. Many threads may write different places at once.

        `copiers` share the work, for a caller who waits for this one expert.
        """
        layout = self.layouts[self._class_of(place)]
        _check_expert(layout, gate, up, down)
        copies = []
        for part, (start, end) in enumerate(pairwise(accumulate(layout.widths, initial=0))):
            pieces = [plane[start:end] for plane in (*gate.planes, *up.planes)]
            pieces += down.cut_columns(start, end)
            target = self.slice(place, part)
            self._allocate(target)
            for piece in pieces:
                own = target[: piece.size].reshape(piece.shape)
                target = target[piece.size :]
                if copiers and piece.size >= _WORTH_A_THREAD:
                    copies.append(copiers.submit(np.copyto, own, piece))
                else:
                    own[:] = piece
        for copy in copies:
            copy.result()

    def allocate_all(self) -> None:
        """The places that have not been written too. Once memory is pinned it can no longer become huge pages."""
        self._allocate(self.memory)

    def misplaced_share(self) -> float:
        """Of a sample of the written pages that should be on a node, the share that is on another."""
        misplaced = 0
        seen = 0
        for part, node in enumerate(self.nodes):
            if node is None or not _has_other_nodes(node):
                continue
            region = self.region(part)
            offsets = np.linspace(0, region.size, _SAMPLES, endpoint=False, dtype=np.int64)
            try:
                found = linux.nodes_of(region.ctypes.data + offsets // mmap.PAGESIZE * mmap.PAGESIZE)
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
            self.descriptor = -1
            self.memory = np.empty(0, np.uint8)

    def _class_of(self, place: int) -> int:
        if not 0 <= place < self.count:
            raise IndexError(f"the store holds {self.count} experts, so there is no place {place}")
        return next(size_class for size_class, places in enumerate(self.places) if place < places.stop)

    def _class_bytes(self, part: int) -> list[int]:
        classes = zip(self.places, self.layouts, strict=True)
        return [len(places) * layout.slice_bytes[part] for places, layout in classes]

    def _region_bytes(self, part: int) -> int:
        return sum(self._class_bytes(part))

    def _bind(self, sizes: list[int]) -> None:
        refusals = []
        for start, size, node in zip(self._region_starts, sizes, self.nodes, strict=True):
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
        if not linux.advise(extent, linux.MADV_COLLAPSE) and self.huge_pages:  # another thread may have said so
            self.huge_pages = False
            logger.info("the system gives the experts no huge pages, or too few; the pools lose a little speed")
        return self.huge_pages


def _has_other_nodes(node: int) -> bool:
    return node != 0 or len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) > 1


def _check_expert(layout: ExpertLayout, *matrices: Quantized) -> None:
    shapes = matrix_shapes(layout.hidden, layout.inter)
    for name, wanted, shape, matrix in zip(layout.formats._fields, layout.formats, shapes, matrices, strict=True):
        if matrix.format is not wanted:
            raise ValueError(f"this expert's {name} must be {wanted}, not {matrix.format}")
        found = [(plane.dtype, plane.shape) for plane in matrix.planes]
        if found != [(np.uint8, each) for each in wanted.plane_shapes(*shape)]:
            planes = ", ".join(f"{dtype} {each}" for dtype, each in found)
            raise ValueError(f"an expert's {name} needs uint8 planes {wanted.plane_shapes(*shape)}, not {planes}")
