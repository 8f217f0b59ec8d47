"""Profiles of runs that are easy to add up by hand, made through the real recorder and ledger."""

import numpy as np
from msgspec.structs import replace

from ktlite.config import Promotion
from ktlite.messages import Status
from ktlite.profile.files import earlier_usage
from ktlite.profile.format import Pool, Profile, Setup, Shape, SizeClass
from ktlite.profile.ledger import Ledger
from ktlite.profile.recorder import Recorder

SHAPE = Shape(family="Made-up", layers=3, table_layers=1, experts=16, top_k=2, expert_bytes=10**7)
SLOTS = {value: 3 * value for value in (0, 4, 8, 16)}
SETUP = Setup(
    model="org/model",
    gpu="A card",
    gpu_experts=4,
    most_gpu_experts=8,
    slots=SLOTS,
    gpu_only=0,
    size_classes=[SizeClass(formats="MXFP4", layers=[0, 1, 2], expert_bytes=10**7, slots=SLOTS, gpu_only=0)],
    dynamic=True,
    promotion=Promotion(),
    speculate="lookup",
    tier="avx2",
    pools=[Pool(node=0, threads=8, slice_bytes=10**7, limit=12e9)],
    pool_seconds=1e-3,
    upload_seconds=2e-3,
    contention=1.5,
    fetches=[0, 0, 1],
)


def blank(shape=SHAPE, **setup):
    return Profile(shape=shape, setup=replace(SETUP, **setup), usage=earlier_usage(None, shape))


def routing(tokens, seed=0):
    """[tokens, layers, k]"""
    scores = np.random.default_rng(seed).random((tokens, SHAPE.layers, SHAPE.experts))
    return scores.argsort()[..., : SHAPE.top_k]


def steps_of(experts, width=1, **status):
    """Experts 0 to 3 of each layer are hot, and a token takes 10 ms."""
    recorder = Recorder()
    for step in experts.reshape(-1, width, *experts.shape[1:]):
        recorder.note_routing(step.swapaxes(0, 1), step.swapaxes(0, 1) >= 4)
    steps = recorder.take(np.tile(np.arange(SHAPE.experts) < 4, SHAPE.layers), Status(**status))
    return replace(steps, tokens=len(experts), decode_seconds=len(experts) / 100)


def recorded(experts=None, width=1, status=None, **setup):
    ledger = Ledger(blank(**setup))
    ledger.add(steps_of(routing(300) if experts is None else experts, width, **status or {}))
    ledger.predict()
    return ledger.profile
