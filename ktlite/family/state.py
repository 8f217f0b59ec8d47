"""What a model remembers of a sequence. A family describes the fields, which are of three kinds.

- Pages never change once they are full.
- Rings hold a lane's latest positions, so a step is taken back by running from an earlier position.
- Running state sums up all earlier positions, is overwritten in place, and cannot be cut back. So it lags: recent
  tokens wait in a ring, and are folded in only once they can no longer be taken back. The engine takes back no more
  than a step and the one before it, each of up to STEP_TOKENS tokens, and never a part of a prompt. A run from
  position 0 must ignore what the lane holds, since nothing clears it.

To everything else a page or a snapshot is one row of bytes.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpu_attention.tokens import STEP_TOKENS
from ktlite.family.batch import SnapshotOrder

# Rings are this much longer than their readers need, so that two steps can be taken back.
RING_SLACK = 2 * STEP_TOKENS
_CHEAP_SNAPSHOT_BYTES = 32 << 20
_ALIGNMENT = 128


@dataclass(frozen=True)
class Field:
    """The rows that each of `layers` has in a page, a snapshot or a lane's running state."""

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
    running: Mapping[str, Field] = field(default_factory=dict)  # a snapshot keeps all of it
    # If not 0, some layers run only on this many tokens before a prompt's end or a snapshot, and leave their rings
    # incomplete elsewhere. So snapshots cost work, and must be planned that far ahead.
    replay_tokens: int = 0

    @property
    def page_bytes(self) -> int:
        return sum(_aligned(each.size) for each in self.paged.values())

    @property
    def snapshot_bytes(self) -> int:
        return sum(_aligned(each.size) for each in (*self.rings.values(), *self.running.values()))

    @property
    def snapshot_cost(self) -> int:
        return snapshot_cost(self.snapshot_bytes)

    @property
    def lane_bytes(self) -> int:
        rings = sum(len(ring.layers) * ring.length * ring.row * ring.dtype.itemsize for ring in self.rings.values())
        return rings + sum(each.size for each in self.running.values())


def snapshot_cost(size: int) -> int:
    """As how many cheap snapshots one of so many bytes counts. It has to save that much more work to be kept."""
    return max(math.ceil(size / _CHEAP_SNAPSHOT_BYTES), 1)


class State:
    def __init__(
        self, layout: StateLayout, pages: int, snapshots: int, lanes: int, pages_per_lane: int, device: torch.device
    ) -> None:
        self._layout = layout
        self.replay_tokens = layout.replay_tokens
        self.pages = torch.empty(pages, layout.page_bytes, dtype=torch.uint8, device=device)
        self.pages[0] = 0  # padding tokens read it
        self.snapshots = torch.empty(snapshots, layout.snapshot_bytes, dtype=torch.uint8, device=device)
        self.page_table = torch.zeros(lanes, pages_per_lane, dtype=torch.int32, device=device)
        self._paged = dict(_carve(self.pages, layout.paged))
        self._saved = dict(_carve(self.snapshots, {**layout.rings, **layout.running}))
        self._rings = {
            name: torch.zeros(lanes, len(ring.layers), ring.length, ring.row, dtype=ring.dtype, device=device)
            for name, ring in layout.rings.items()
        }
        self._running = {
            name: torch.zeros(lanes, len(each.layers), each.rows, each.row, dtype=each.dtype, device=device)
            for name, each in layout.running.items()
        }

    @property
    def tensors(self) -> list[Tensor]:
        """Those that own its memory."""
        return [self.pages, self.snapshots, self.page_table, *self._rings.values(), *self._running.values()]

    def clear(self) -> None:
        """As it was made, whatever its memory holds."""
        for tensor in (self.pages[0], self.page_table, *self._rings.values(), *self._running.values()):
            tensor.zero_()

    def paged(self, name: str, layer: int) -> Tensor:
        """[pages, rows, row]"""
        return self._paged[name][:, self._layout.paged[name].layers.index(layer)]

    def ring(self, name: str, layer: int) -> Tensor:
        """[lanes, length, row]"""
        return self._rings[name][:, self._layout.rings[name].layers.index(layer)]

    def running(self, name: str, layer: int) -> Tensor:
        """[lanes, rows, row]"""
        return self._running[name][:, self._layout.running[name].layers.index(layer)]

    def save(self, order: SnapshotOrder, layer: int | None = None) -> None:
        """Copy a lane, of one layer or of all, as it stood at most RING_SLACK positions ago."""
        for live, saved in self._parts(order, layer):
            saved.copy_(live)

    def restore(self, order: SnapshotOrder) -> None:
        for live, saved in self._parts(order, None):
            live.copy_(saved)

    def _parts(self, order: SnapshotOrder, layer: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        """A lane's rows beside a snapshot's."""
        for name, saved_rows in self._saved.items():
            ring = self._layout.rings.get(name)
            own_layers = (ring or self._layout.running[name]).layers
            if layer is not None and layer not in own_layers:
                continue
            layers = slice(None) if layer is None else own_layers.index(layer)
            saved = saved_rows[order.slot, layers]
            if ring:
                yield from _ring_parts(ring, self._rings[name][order.lane, layers], saved, order.position)
            else:
                yield self._running[name][order.lane, layers], saved


def _ring_parts(ring: Ring, live: Tensor, saved: Tensor, position: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows up to `position`, before and after the place where the ring wraps."""
    first = (position - ring.rows) % ring.length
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
