"""The books of the places, with experts that say who they are."""

from collections import Counter
from concurrent.futures import Future
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from cpu_experts.pool.mailbox import ABSENT
from ktlite.config import Promotion
from ktlite.errors import CheckpointError, ExpertReadError
from ktlite.experts.disk import Disk
from ktlite.experts.placement import Placement, Quota
from ktlite.experts.ram import Ram
from tests.ktlite.experts.shapes import mxfp4_shape

LAYERS = 8
PER_LAYER = 16
SPARE = 3
EAGER = Promotion(half_life=4, margin=0)


class Rig:
    """In place of the host's experts. A place holds its expert's number."""

    def __init__(self, slots, places, usage=None):
        self.shape = mxfp4_shape(LAYERS, PER_LAYER, 2, 32, 32, 10.0)
        self.store = SimpleNamespace(count=places + SPARE, places=[range(places + SPARE)])
        self.placement = Placement([Quota(range(LAYERS), slots, SPARE)], PER_LAYER, EAGER, usage)
        self.contents = np.append(self.placement.first_in_ram(0, places), [-1] * SPARE)
        self.homes = ABSENT - np.arange(self.shape.count)
        self.homes[self.contents[:places]] = np.arange(places)
        self.mailbox = SimpleNamespace(occupants=self.contents.copy())
        self.reads = Counter()
        self.damaged = set()

    def load(self, read_expert, expert, place, copiers=None):
        self.contents[place] = -1
        if expert in self.damaged:
            raise CheckpointError("model.gguf has a hole")
        self.contents[place] = expert
        self.reads[expert] += 1

    def demote(self, swap, place):
        self.contents[place] = swap.victim
        copy = Future()
        copy.set_result(None)
        return copy

    def require(self, experts):
        cold = np.unique(experts[self.placement.slot_of[experts] < 0])
        self.ram.require(cold)
        assert (self.contents[self.homes[cold]] == cold).all()

    def in_ram(self):
        stored = np.flatnonzero(self.homes >= 0)
        assert (self.contents[self.homes[stored]] == stored).all()
        return set(stored.tolist())


@contextmanager
def rigged(*arguments):
    rig = Rig(*arguments)
    with closing(Disk(rig, None, lambda: None)) as disk:
        rig.ram = Ram(rig, rig.placement, disk)
        yield rig


def of_layer(layer):
    return layer * PER_LAYER + np.arange(PER_LAYER)


@pytest.mark.parametrize("places", [PER_LAYER + SPARE, 50, 96, 110])
def test_every_slot_follows_the_routing_and_no_place_holds_the_wrong_expert(places):
    random = np.random.default_rng(places)
    with rigged(32, places) as rig:
        first = rig.placement.occupants[0].copy()
        arriving = []
        for step in range(150):
            for layer in range(LAYERS):
                experts = random.choice(of_layer(layer), 3 if step % 10 else PER_LAYER, replace=False)
                rig.require(experts)
                rig.placement.count(experts)
                if step % 7 == 0 and layer + 1 < LAYERS:
                    rig.ram.read_ahead(layer + 1)
            rig.ram.stop_reading_ahead()
            rig.placement.observe(np.array([], int))
            arriving += [swap.newcomer for swap in rig.ram.swap(arriving, rig.demote)]
            assert set(arriving) <= rig.in_ram()
            for _ in range(random.integers(len(arriving) + 1)):
                rig.ram.settled(arriving.pop(0))
        assert (rig.placement.occupants[0] != first).mean() > 0.8
        assert bool(rig.reads) == (32 + places < LAYERS * PER_LAYER)


def test_a_start_holds_what_was_used_and_a_long_prompt_does_not_flush_it():
    usage = np.zeros((LAYERS, PER_LAYER))
    usage[:, -4:] = [0.01, 0.02, 0.5, 0.6]
    with rigged(16, 48, usage) as rig:
        decodes = {expert for layer in range(LAYERS) for expert in of_layer(layer)[-4:-2].tolist()}
        assert decodes <= rig.in_ram()
        for layer in range(LAYERS):
            rig.ram.stop_reading_ahead()
            rig.require(of_layer(layer))
            if layer + 1 < LAYERS:
                rig.ram.read_ahead(layer + 1)
        assert decodes <= rig.in_ram()
        assert set(rig.reads.values()) == {1}


def test_decode_leaves_what_a_prompt_has_read_ahead():
    with rigged(0, 48) as rig:
        rig.ram.read_ahead(5)
        for layer in (0, 1, 2, 3, 4, 6, 7):
            rig.require(of_layer(layer))
            rig.placement.count(of_layer(layer))
        rig.require(of_layer(5))
        assert max(rig.reads[expert] for expert in of_layer(5)) == 1


def test_a_failed_read_leaves_its_place_empty_and_is_tried_again():
    with rigged(0, PER_LAYER) as rig:
        rig.damaged = {31}
        for _ in range(PER_LAYER + 1):
            with pytest.raises(ExpertReadError, match=r"model\.gguf has a hole"):
                rig.require(of_layer(1))
            assert 31 not in rig.in_ram()
        rig.damaged.clear()
        rig.require(of_layer(1))
