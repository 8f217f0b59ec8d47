"""Which experts have a place in RAM, where it has too few for all of them."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np

from cpu_experts.pool.mailbox import ABSENT
from ktlite.experts.disk import Disk
from ktlite.experts.host import HostExperts
from ktlite.experts.placement import Placement, Swap

_NOBODY = -1
_ALREADY_READ = 1e6  # as a score: more than any expert earns by its uses


class Copy(Protocol):
    def done(self) -> bool: ...

    def result(self) -> None:
        """Waits for its end."""


class _Read(NamedTuple):
    place: int
    future: Future[None]
    is_ahead: bool = False


class _Demotion(NamedTuple):
    place: int
    copy: Copy


class Ram:
    """Keeps `host.homes`, which names a place only once it is filled, and the mailbox's `occupants`.

    A place is emptied in two ways. A promotion whose victim has no copy takes a spare place for it, and gives the
    newcomer's back. And a read from the files takes the place of the expert with the lowest score. Callers ask for
    reads only while nothing uses the experts of any other layer, so no step has to be waited for.

    The scheduler's thread and the one that serves decode's reads may both call it.
    """

    def __init__(self, host: HostExperts, placement: Placement, disk: Disk) -> None:
        self._host = host
        self._placement = placement
        self._disk = disk
        self._lock = threading.Lock()
        self._occupants = host.mailbox.occupants
        self._is_reserved = self._occupants == _NOBODY  # spare, being filled, or being promoted from
        self._spare = [[place for place in places if self._is_reserved[place]] for places in host.store.places]
        self._reads: dict[int, _Read] = {}  # by expert
        self._demotions: dict[int, _Demotion] = {}
        self._owes_a_spare: set[int] = set()  # newcomers whose victims took one
        self._layer_ahead: int | None = None  # whose experts a prefill has read, and has yet to use
        self.reads = 0  # experts that have come from the files

    def require(self, experts: np.ndarray, on_tick: Callable[[], None] | None = None) -> list[int]:
        """Give each of these distinct experts of one layer a place. Returns those that had to come from the files.

        Raises `ExpertReadError`. `on_tick` is called now and then while the drive is slow.
        """
        absent = experts[self._host.homes[experts] < 0].tolist()
        if not absent:
            return []
        while (reads := self._start_reads(absent)) is None:
            with self._lock:
                under_way = [read.future for read in self._reads.values()]
            self._disk.wait(under_way, on_tick)
        self._disk.require(reads.values(), on_tick)
        for expert in absent:
            if demotion := self._demotions.get(expert):
                demotion.copy.result()
        with self._lock:
            self._publish()
        return list(reads)

    def read_ahead(self, layer: int) -> None:
        """Start to read all that a layer lacks, as far as there is room beside the layer before it."""
        shape = self._host.shape
        experts = layer * shape.per_layer + np.arange(shape.layer_counts[layer])
        with self._lock:
            self._layer_ahead = layer
            lacking = experts[(self._host.homes[experts] < 0) & (self._placement.slot_of[experts] < 0)]
            unread = [each for each in lacking.tolist() if each not in self._reads and each not in self._demotions]
            for expert, place in zip(unread, self._victims(len(unread), layer, is_ahead=True), strict=False):
                self._reserve(place)
                self._reads[expert] = _Read(place, self._disk.read_ahead(expert, place), is_ahead=True)

    def stop_reading_ahead(self) -> None:
        """Drop the reads that have not begun, and let what has been read compete by its scores."""
        if self._layer_ahead is None:
            return
        with self._lock:
            self._layer_ahead = None
            for read in self._reads.values():
                if read.is_ahead:
                    read.future.cancel()
            self._publish()

    def swap(self, arriving: Collection[int], demote: Callable[[Swap, int], Copy]) -> list[Swap]:
        """As `Placement.swap`. Each newcomer keeps its place until it is `settled`.

        `demote` starts to copy a victim that has no place from its slot to the one given.
        """
        homes = self._host.homes
        with self._lock:
            self._publish()
            swaps = self._placement.swap(arriving, in_ram=homes >= 0)
            for swap in swaps:
                self._is_reserved[homes[swap.newcomer]] = True
                if homes[swap.victim] < 0:
                    place = self._spare[swap.size_class].pop()
                    self._demotions[swap.victim] = _Demotion(place, demote(swap, place))
                    self._owes_a_spare.add(swap.newcomer)
        return swaps

    def settled(self, newcomer: int) -> None:
        """It is in its slot, and no step that could have found it cold is left on the device."""
        shape = self._host.shape
        with self._lock:
            place = int(self._host.homes[newcomer])
            if newcomer in self._owes_a_spare:
                self._owes_a_spare.remove(newcomer)
                self._reserve(place)
                self._spare[shape.class_of_layer[newcomer // shape.per_layer]].append(place)
            else:
                self._is_reserved[place] = False

    def _start_reads(self, experts: list[int]) -> dict[int, Future[None]] | None:
        """Of those that nothing else will bring. None if too many places are being filled to find room for them."""
        layer = experts[0] // self._host.shape.per_layer
        with self._lock:
            for expert in self._reads.keys() & experts:
                self._reads[expert].future.cancel()  # if it is still queued, behind others that are read ahead
            self._publish()
            wanted = [each for each in experts if self._host.homes[each] < 0 and each not in self._demotions]
            unread = [expert for expert in wanted if expert not in self._reads]
            victims = self._victims(len(unread), layer, is_ahead=False)
            if len(victims) < len(unread):
                return None
            for expert, place in zip(unread, victims, strict=True):
                self._reserve(place)
                self._reads[expert] = _Read(place, self._disk.read(expert, place))
            return {expert: self._reads[expert].future for expert in wanted}

    def _victims(self, count: int, layer: int, is_ahead: bool) -> list[int]:
        """The cheapest places for so many of a layer's experts, or as many as there are.

        What a prompt has read and used has a score of nothing, unless the prompt's end chose it. So each layer's reads
        take the places of the last one's, and leave decode's experts alone.
        """
        shape = self._host.shape
        own = self._host.store.places[shape.class_of_layer[layer]]
        places = own.start + np.flatnonzero(~self._is_reserved[own.start : own.stop])
        occupants = self._occupants[places]
        layers = occupants // shape.per_layer
        costs = self._placement.scores[occupants]
        if is_ahead:
            costs[layers > layer] += 1  # the use that this pass is about to make of them
        if self._layer_ahead is not None:
            costs[layers == self._layer_ahead] += _ALREADY_READ
        costs[self._placement.slot_of[occupants] >= 0] = -1  # only a second copy
        costs[occupants == _NOBODY] = -2
        costs[layers == layer] = np.inf
        if is_ahead:
            costs[layers == layer - 1] = np.inf  # in use
        count = min(count, int(np.count_nonzero(costs < np.inf)))
        return places[np.argpartition(costs, count - 1)[:count]].tolist() if count else []

    def _reserve(self, place: int) -> None:
        if (occupant := self._occupants[place]) != _NOBODY:
            self._host.homes[occupant] = ABSENT - occupant
        self._occupants[place] = _NOBODY
        self._is_reserved[place] = True

    def _publish(self) -> None:
        """Name the places that have been filled. One whose read failed or was cancelled is empty again."""
        for expert, (place, future, _) in list(self._reads.items()):
            if future.done():
                del self._reads[expert]
                self._is_reserved[place] = False
                if not future.cancelled() and future.exception() is None:
                    self._occupy(place, expert)
                    self.reads += 1
        for expert, (place, copy) in list(self._demotions.items()):
            if copy.done():
                copy.result()
                self._occupy(place, expert)
                del self._demotions[expert]

    def _occupy(self, place: int, expert: int) -> None:
        self._occupants[place] = expert
        self._is_reserved[place] = False
        self._host.homes[expert] = place
