"""The KV cache: pages that never change once full, and rings that are overwritten as a sequence grows.

A family describes the fields. To everything else a page or a snapshot is one row of bytes.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ktlite.family.batch import SnapshotOrder

# Rings are this much longer than their readers need, so that two steps of six tokens can be taken back.
RING_SLACK = 12
_ALIGNMENT = 128


@dataclass(frozen=True)
class Field:
    """The rows that each of `layers` has in a page, or in a snapshot."""

    layers: tuple[int, ...]
    rows: int
    dtype: torch.dtype
    row: int  # elements in each

    @property
    def size(self) -> int:
        return len(self.layers) * self.rows * self.row * self.dtype.itemsize


@dataclass(frozen=True)
class Ring(Field):
    """A snapshot keeps its latest `rows` positions, which are all that matter at a page's end."""

    reach: int  # how many positions a reader may need

    @property
    def length(self) -> int:
        return self.reach + RING_SLACK


@dataclass(frozen=True)
class StateLayout:
    paged: Mapping[str, Field]
    rings: Mapping[str, Ring] = field(default_factory=dict)

    @property
    def page_bytes(self) -> int:
        return sum(_aligned(each.size) for each in self.paged.values())

    @property
    def snapshot_bytes(self) -> int:
        return sum(_aligned(each.size) for each in self.rings.values())

    @property
    def lane_bytes(self) -> int:
        return sum(len(ring.layers) * ring.length * ring.row * ring.dtype.itemsize for ring in self.rings.values())


class State:
    def __init__(
        self, layout: StateLayout, pages: int, snapshots: int, lanes: int, pages_per_lane: int, device: torch.device
    ) -> None:
        self._layout = layout
        self.pages = torch.empty(pages, layout.page_bytes, dtype=torch.uint8, device=device)
        self.pages[0] = 0  # padding tokens read it
        self.snapshots = torch.empty(snapshots, layout.snapshot_bytes, dtype=torch.uint8, device=device)
        self.page_table = torch.zeros(lanes, pages_per_lane, dtype=torch.int32, device=device)
        self._paged = dict(_carve(self.pages, layout.paged))
        self._saved = dict(_carve(self.snapshots, layout.rings))
        self._rings = {
            name: torch.zeros(lanes, len(ring.layers), ring.length, ring.row, dtype=ring.dtype, device=device)
            for name, ring in layout.rings.items()
        }

    def paged(self, name: str, layer: int) -> Tensor:
        """[pages, rows, row]"""
        return self._paged[name][:, self._layout.paged[name].layers.index(layer)]

    def ring(self, name: str, layer: int) -> Tensor:
        """[lanes, length, row]"""
        return self._rings[name][:, self._layout.rings[name].layers.index(layer)]

    def save(self, order: SnapshotOrder, layer: int | None = None) -> None:
        """Copy a lane's rings, of one layer or of all, as they stood at most RING_SLACK positions ago."""
        for live, saved in self._ring_parts(order, layer):
            saved.copy_(live)

    def restore(self, order: SnapshotOrder) -> None:
        for live, saved in self._ring_parts(order, None):
            live.copy_(saved)

    def _ring_parts(self, order: SnapshotOrder, layer: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        """A ring's rows beside a snapshot's, before and after the place where the ring wraps."""
        for name, saved_rows in self._saved.items():
            ring = self._layout.rings[name]
            if layer is not None and layer not in ring.layers:
                continue
            layers = slice(None) if layer is None else ring.layers.index(layer)
            live = self._rings[name][order.lane, layers]
            saved = saved_rows[order.slot, layers]
            first = (order.position - ring.rows) % ring.length
            before_wrap = min(ring.rows, ring.length - first)
            yield live[..., first : first + before_wrap, :], saved[..., :before_wrap, :]
            yield live[..., : ring.rows - before_wrap, :], saved[..., before_wrap:, :]


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _carve(memory: Tensor, fields: Mapping[str, Field]) -> Iterator[tuple[str, Tensor]]:
    """Views [count, layers, rows, row] into rows of bytes."""
    offset = 0
    for name, each in fields.items():
        if each.size:
            values = memory[:, offset : offset + each.size].view(each.dtype)
            yield name, values.unflatten(1, (len(each.layers), each.rows, each.row))
            offset += _aligned(each.size)
