"""A prompt's pass through a model that has look-up tables. Their rows are read behind the computing."""

from collections.abc import Generator
from dataclasses import replace

from torch import Tensor

from ktlite.errors import CheckpointError
from ktlite.family.batch import Batch, Tile, Upcoming
from ktlite.family.contract import Model
from ktlite.tables.host import HostLookUp
from ktlite.tables.look_ups import LookUps

_PATIENCE_S = 0.01  # with a disk, before other requests get their turn

Place = tuple[int, int]  # a lane, and a position in it


class Waiting:
    """A pause in which no layer has been done."""


class UnreadRowsError(CheckpointError):
    """Some chunks lacked rows. The others are sound, but their pass gives no result."""

    def __init__(self, by_lane: dict[int, str]) -> None:
        super().__init__(next(iter(by_lane.values())))
        self.by_lane = by_lane


class PromptRows:
    def __init__(self, model: Model, look_ups: LookUps) -> None:
        self._model = model
        self._look_ups = look_ups
        self._read_ahead: dict[Place, HostLookUp] = {}  # at most one, by where its chunk starts

    def forward(
        self, batch: Batch, start: Place, upcoming: tuple[Place, Tile] | None
    ) -> Generator[Waiting | None, None, Tensor]:
        """An early layer may need a table, so a chunk's pass also has the next chunk's rows read."""
        look_up = self._read_ahead.pop(start, None) or self._look_ups.for_prefill()
        batch = replace(batch, look_up=look_up)
        following = self._look_ups.for_prefill(after=look_up)
        if upcoming:
            batch = replace(batch, upcoming=Upcoming(upcoming[1], following))
        try:
            hidden = yield from _paced(self._model.forward(batch), look_up)
            if failures := look_up.failures():
                lanes = batch.lanes.tolist()
                raise UnreadRowsError({lanes[token]: message for token, message in failures.items()})
        except BaseException:
            look_up.cancel()
            following.cancel()
            raise
        if upcoming:
            self._read_ahead = {upcoming[0]: following}
        return hidden


def _paced(layers: Generator[None, None, Tensor], look_up: HostLookUp) -> Generator[Waiting | None, None, Tensor]:
    """Each layer begins only once its rows have been read."""
    layer = 0
    while True:
        while not look_up.is_ready(layer, _PATIENCE_S):
            yield Waiting()
        try:
            next(layers)
        except StopIteration as end:
            return end.value
        layer += 1
        yield None
