"""Filling the experts' tiers at start-up: the store in RAM, and the slots on the device."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cpu_experts import linux
from cpu_experts.formats import Quantized
from ktlite.checkpoint.buffers import Buffers
from ktlite.checkpoint.served import ServedFiles
from ktlite.checkpoint.stored import reads_through, uncached_reads
from ktlite.config import Config
from ktlite.engine.profiling import EarlierUsage
from ktlite.experts.decode_reads import DecodeReads
from ktlite.experts.disk import Disk
from ktlite.experts.host import ExpertReader, HostExperts
from ktlite.experts.placement import Placement, Quota
from ktlite.experts.ram import Ram
from ktlite.experts.slots import Slots
from ktlite.family.contract import Architecture
from ktlite.plan import Plan
from ktlite.waiting import waiting


class ExpertTiers(NamedTuple):
    host: HostExperts
    slots: Slots
    reads: DecodeReads | None  # unless RAM holds every expert
    read_into_slots: Callable[[], None]  # the hot experts that RAM lacks


@contextmanager
def open_experts(
    files: ServedFiles,
    architecture: Architecture,
    config: Config,
    plan: Plan,
    earlier: EarlierUsage,
    device: torch.device,
    sockets: Path,
    before_filling: Callable[[HostExperts, Placement], None],
) -> Iterator[ExpertTiers]:
    shape = architecture.experts
    threads = len(os.sched_getaffinity(0))
    quotas = [
        Quota(each.layers, slots, places.spare if places.kept < each.count else None)
        for each, slots, places in zip(shape.classes, plan.device.class_slots, plan.host.places, strict=True)
    ]
    usage = earlier.for_placement(shape.draft_layers)
    placement = Placement(quotas, shape.per_layer, config.promotion, usage, unused=shape.class_of_expert() < 0)
    host = HostExperts(
        shape,
        plan.cores.widths,
        plan.cores.pools,
        plan.tier,
        plan.mailbox_tokens,
        sockets,
        huge_pages=config.huge_pages,
        in_process=config.in_process,
        occupants=[
            np.append(placement.first_in_ram(size_class, kept), np.full(spare, -1))
            for size_class, (kept, spare) in enumerate(plan.host.places)
        ],
    )

    def new_reader() -> ExpertReader:
        """Its buffers last as long as it does."""
        if host.holds_all:
            return architecture.read_expert
        return partial(_read_uncached, architecture, files, Buffers(huge_pages=True))

    with closing(host), ExitStack() as resources:
        before_filling(host, placement)
        host.fill(new_reader(), threads)
        if device.type == "cuda":
            with waiting("Pinning the experts for the GPU"):
                host.pin(plan.host.cache_ram - plan.host.idle_cache_ram)
        ram = None
        reads = None
        if not host.holds_all:
            files.keep_open()
            ram = Ram(host, placement, resources.enter_context(closing(Disk(host, new_reader(), files.oldest_read))))
            reads = resources.enter_context(closing(DecodeReads(host, ram)))
        slots = resources.enter_context(closing(Slots(host, placement, plan.device.staging_slots, device, ram)))

        def read_into_slots() -> None:
            for occupants, own in zip(placement.occupants, slots.classes, strict=True):
                host.load_into_slots(occupants, new_reader(), threads, own.weights.memory)

        read_into_slots()
        if device.type == "cpu" and host.store.huge_pages:
            _use_huge_pages(slots.memory.numpy())
        yield ExpertTiers(host, slots, reads, read_into_slots)


def _read_uncached(
    architecture: Architecture, files: ServedFiles, buffers: Buffers, layer: int, expert: int
) -> list[Quantized]:
    with uncached_reads(buffers), reads_through(files):
        return architecture.read_expert(layer, expert)


def _use_huge_pages(memory: np.ndarray) -> None:
    """As far as the system gives them. Experts are read a tenth faster from those."""
    aligned = memory[-memory.ctypes.data % linux.HUGE_PAGE :]
    linux.advise(aligned[: len(aligned) // linux.HUGE_PAGE * linux.HUGE_PAGE], linux.MADV_COLLAPSE)
