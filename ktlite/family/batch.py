"""One forward pass's input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpu_attention.attention.kv_cache import RopeLags
from gpu_attention.dense.linear import AnyMatrix
from gpu_attention.experts.router import Router
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import Tokens
from ktlite.family.tables import LookUp
from ktlite.messages import Span


class SnapshotOrder(NamedTuple):
    """A copy between a lane's rings and running state, as at `position`, and a snapshot's slot."""

    lane: int
    position: int
    slot: int


class Origin(NamedTuple):
    """Where a tile lies in its prompt, for the host to know."""

    lane: int
    start: int
    spans: Sequence[Span]  # all of the prompt's
    embeddings: Mapping[bytes, Tensor]  # in RAM and by digest, of the spans that the pass reaches

    def overlap(self, span: Span, count: int) -> tuple[slice, slice]:
        """What a span shares with a tile of so many tokens, as rows of the tile and of the span. It may be nothing."""
        offset = span.start - self.start
        first = min(max(offset, 0), count)
        stop = min(max(offset + span.length, 0), count)
        return slice(first, stop), slice(first - offset, stop - offset)


@dataclass(frozen=True)
class Tile:
    """Tokens that pass through attention together. Its size bounds attention's scratch memory."""

    ids: Tensor  # int32 [T]
    tokens: Tokens
    snapshot: SnapshotOrder | None = None  # to be taken at the tile's end
    following: int = 0  # how many tokens of its prompt come after these
    # How many tokens lie between its end and the next position at which the rings, and the output of the token before,
    # are needed. None if every token's output is. See `StateLayout.replay_tokens`.
    until_needed: int | None = None
    origin: Origin | None = None  # None in decode
    rope_lags: RopeLags | None = None  # for a family to set, if pictures move its positions

    def image_rows(self) -> list[slice]:
        """The runs of its tokens that lie in spans."""
        if self.origin is None:
            return []
        overlaps = (self.origin.overlap(span, len(self.ids))[0] for span in self.origin.spans)
        return [rows for rows in overlaps if rows.start < rows.stop]

    def put_images(self, embedded: Tensor) -> None:
        """Overwrite the embeddings [T, ..., D] of its tokens that lie in spans."""
        if self.origin is None:
            return
        for span in self.origin.spans:
            rows, in_span = self.origin.overlap(span, len(self.ids))
            if rows.start < rows.stop:
                embedded[rows].movedim(0, -2).copy_(self.origin.embeddings[span.digest][in_span].to(embedded.device))


class Upcoming(NamedTuple):
    """The tokens that follow a batch in its prompt, and the look-up that their own pass will get."""

    tile: Tile
    look_up: LookUp


class Gate(NamedTuple):
    """How a layer chooses its experts: `matrix` makes the router's logits of the layer's input."""

    matrix: AnyMatrix
    router: Router


class RoutedExperts(Protocol):
    """The experts of every layer, wherever they live. Between the two calls a model does its shared expert."""

    def start(self, layer: int, x: Tensor, logits: Tensor, router: Router, batch: "Batch") -> None: ...

    def finish(self, out: Tensor) -> None:
        """Add the weighted outputs to `out`, float32 [T, D]."""


@dataclass(frozen=True)
class Batch:
    """Experts see all the tiles at once, so that each is read or uploaded only once."""

    tiles: list[Tile]
    ids: Tensor  # int32 [T], of all tiles
    lanes: Tensor  # int32 [T]
    experts: RoutedExperts
    for_drafts: bool = True  # whether a draft head takes these tokens into its window
    first_row: int = 0  # in the record of the routing, where a draft head passes its experts several times
    look_up: LookUp | None = None  # for a model that has look-up tables
    upcoming: Upcoming | None = None  # whose rows it may order too
    # Filled by `start_experts`. A pass that is given an earlier pass's can guess a layer ahead.
    gates: dict[int, Gate] = field(default_factory=dict)

    def start_experts(self, layer: int, x: Tensor, gate: Gate, kernels: Kernels) -> None:
        """Route `x` by the layer's gate, and set the chosen experts to work."""
        self.gates[layer] = gate
        self.experts.start(layer, x, kernels.linear(x, gate.matrix, torch.float32), gate.router, self)

    def image_rows(self) -> Iterator[slice]:
        first = 0
        for tile in self.tiles:
            yield from (slice(first + rows.start, first + rows.stop) for rows in tile.image_rows())
            first += len(tile.ids)

    def join(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(self.tiles) == 1 else torch.cat(parts)

    def split(self, whole: Tensor) -> list[Tensor]:
        if len(self.tiles) == 1:
            return [whole]
        return list(whole.split([len(tile.ids) for tile in self.tiles]))
