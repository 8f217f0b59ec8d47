"""Loading the experts and the dense weights, measuring the machine, and warming the kernels up."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cpu_experts import linux
from cpu_experts.crew import Crew
from cpu_experts.formats import Quantized
from cpu_experts.local import LocalExperts
from gpu_attention.experts.doorbell import collect_answers_twin, post_misses_twin
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import pages_for
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.progress import progress
from ktlite.checkpoint.served import ServedFiles
from ktlite.checkpoint.stored import reads_through, uncached_reads
from ktlite.config import Config
from ktlite.engine.compiling import compiling
from ktlite.engine.cpu_graphs import CpuGraphs, Replayable
from ktlite.engine.machine import confined_to
from ktlite.engine.precompile.compilers import Compilers
from ktlite.engine.profiling import EarlierUsage
from ktlite.engine.runner.kernel_checker import KernelChecker
from ktlite.engine.runner.runner import Runner
from ktlite.engine.runner.self_check import check_kernels
from ktlite.experts.calibration import measure_rates
from ktlite.experts.decode_reads import DecodeReads
from ktlite.experts.disk import Disk
from ktlite.experts.host import HostExperts
from ktlite.experts.hybrid import HybridExperts
from ktlite.experts.placement import Placement, Quota
from ktlite.experts.ram import Ram
from ktlite.experts.slots import Slots
from ktlite.experts.split import Rates
from ktlite.experts.without_gpu import with_cpu_kernels
from ktlite.family.blank_weights import BlankWeights
from ktlite.family.contract import Architecture, Model, Numerics
from ktlite.family.state import State
from ktlite.family.tables import tables_of
from ktlite.family.transfer import Uploader
from ktlite.family.weights import WeightReader
from ktlite.plan import TILE_TOKENS, Plan
from ktlite.tables.look_ups import LookUps
from ktlite.tables.reader import TableReader
from ktlite.waiting import waiting

log = logging.getLogger(__name__)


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
    read_expert = architecture.read_expert if host.holds_all else partial(_read_uncached, architecture, files)
    with closing(host), ExitStack() as resources:
        before_filling(host, placement)
        host.fill(read_expert, threads)
        if device.type == "cuda":
            with waiting("Pinning the experts for the GPU"):
                host.pin(plan.host.cache_ram - plan.host.idle_cache_ram)
        ram = None
        reads = None
        if not host.holds_all:
            files.keep_open()
            ram = Ram(host, placement, resources.enter_context(closing(Disk(host, read_expert, files.oldest_read))))
            reads = resources.enter_context(closing(DecodeReads(host, ram)))
        slots = resources.enter_context(closing(Slots(host, placement, plan.device.staging_slots, device, ram)))

        def read_into_slots() -> None:
            for occupants, own in zip(placement.occupants, slots.classes, strict=True):
                host.load_into_slots(occupants, read_expert, threads, own.weights.memory)

        read_into_slots()
        if device.type == "cpu" and host.store.huge_pages:
            _use_huge_pages(slots.memory.numpy())
        yield ExpertTiers(host, slots, reads, read_into_slots)


def _read_uncached(architecture: Architecture, files: ServedFiles, layer: int, expert: int) -> list[Quantized]:
    with uncached_reads(), reads_through(files):
        return architecture.read_expert(layer, expert)


def _use_huge_pages(memory: np.ndarray) -> None:
    """As far as the system gives them. Experts are read a tenth faster from those."""
    aligned = memory[-memory.ctypes.data % linux.HUGE_PAGE :]
    linux.advise(aligned[: len(aligned) // linux.HUGE_PAGE * linux.HUGE_PAGE], linux.MADV_COLLAPSE)


def load_runner(
    checkpoint: Checkpoint,
    files: ServedFiles,
    architecture: Architecture,
    numerics: Numerics,
    config: Config,
    whole_plan: Plan,
    tiers: ExpertTiers,
    compilers: Compilers,
    dry: bool = False,
) -> Runner:
    """A `dry` one reads no weights, measures nothing and compares nothing. It only calls the kernels' launchers."""
    host, slots, reads, read_into_slots = tiers
    plan = whole_plan.device
    device = slots.table.device
    on_gpu = device.type == "cuda"
    speculate = architecture.draft_head or ("off" if config.speculate == "off" else "lookup")
    if not dry:
        log.info("Speculative decoding: %s", speculate)
    crew = None if on_gpu else Crew(host.pools.threads)
    checker = KernelChecker(_choose_kernels(host, slots, crew), config.debug_numerics and not dry, dry)
    kernels = checker.kernels
    layout = architecture.state_layout(numerics)
    lanes = config.max_num_seqs + 1  # with the one for padding
    state = State(layout, plan.pages, plan.snapshots, lanes, pages_for(plan.max_model_len), device)

    def load_model() -> Model:
        if dry:
            with reads_through(files):  # an image encoder is read now, and kept
                return architecture.load(BlankWeights(checkpoint, device), kernels, state, numerics)
        with progress("Loading dense weights", plan.parts["dense weights"]) as advance, reads_through(files):
            model = architecture.load(WeightReader(checkpoint, device, advance), kernels, state, numerics)
        checker.count_layers(model)
        return model

    model = load_model()
    with waiting("Compiling the expert pools' kernels"):
        host.pools.wait_ready()
    compilers.wait()  # or they would spoil the measured rates
    uploader = Uploader(device, kernels)
    doorbell = host.mailbox_pinned and config.dispatch != "zmq" if on_gpu else config.dispatch == "doorbell"
    experts = HybridExperts(
        host,
        slots,
        reads,
        kernels,
        uploader,
        _rates(host, slots, dry) if on_gpu else Rates(upload=1e9, pool_read=1, pool_pair=1),
        pcie_share=None if config.pcie_share == "auto" else config.pcie_share,
        doorbell=doorbell,
        dynamic=config.placement == "dynamic",
    )
    look_ups = None
    if tables := tables_of(architecture):
        reader = TableReader(tables, () if dry else whole_plan.tables.in_ram, checkpoint.checksums)
        with confined_to(whole_plan.cores.spare):  # which the doorbell's thread inherits, so it takes no pool's core
            look_ups = LookUps(reader, kernels, uploader, doorbell)
    decode_graphs = doorbell and not config.debug_numerics
    all_cores = sorted(os.sched_getaffinity(0))

    def reload(runner: Runner) -> None:
        """After a sleep. The pools are idle, so their cores can help."""
        with confined_to(all_cores), waiting("Waking"):
            state.clear()
            slots.fill_from_store()
            runner.load(load_model())
            read_into_slots()
            if on_gpu:
                _capture_graphs(runner, decode_graphs)
                torch.cuda.synchronize()  # promotion's streams do not wait for the slots' uploads

    runner = Runner(
        model,
        state,
        experts,
        kernels,
        uploader,
        look_ups,
        vocabulary=architecture.vocab_size,
        max_sequences=config.max_num_seqs,
        tile_tokens=min(plan.chunk, TILE_TOKENS),
        speculate=speculate,
        reload=reload,
    )
    with experts.rehearsal():
        if dry:
            runner.images = None  # the encoder has no kernels of ours
            runner.warm_up()
            check_kernels(runner, checker, numerics.activations)
            return runner
        if on_gpu:
            torch.cuda.empty_cache()
            with compiling("Compiling kernels"):
                runner.warm_up()
        with compiling("Checking the kernels"):
            check_kernels(runner, checker, numerics.activations)
    if on_gpu:
        _capture_graphs(runner, decode_graphs)
        if not decode_graphs:
            log.warning("Decode will be several times slower: CUDA graphs need the doorbell, and no --debug-numerics")
    elif crew and slots.holds_all and isinstance(model, Replayable) and not config.debug_numerics:
        model.forward = CpuGraphs(model, crew, experts.decode).forward  # type: ignore[method-assign]
    return runner


def _capture_graphs(runner: Runner, for_decode: bool) -> None:
    torch.cuda.empty_cache()
    runner.sampler.capture()
    if for_decode:
        with waiting("Capturing CUDA graphs"):
            runner.decoder.warm_up(capture=True)


def _choose_kernels(host: HostExperts, slots: Slots, crew: Crew | None) -> Kernels:
    """The CPU's on `crew`, or without one the GPU's."""
    if crew is None and not host.mailbox_pinned:
        return Kernels.triton().replacing(post_misses=post_misses_twin, collect_answers=collect_answers_twin)
    if crew is None:
        return Kernels.triton()
    local = {
        tuple(layout.formats): LocalExperts(own.weights.memory.numpy(), layout, host.tier, crew)
        for layout, own in zip(host.store.layouts, slots.classes, strict=True)
    }
    return with_cpu_kernels(Kernels.twins(), crew, host.tier, local)


def _rates(host: HostExperts, slots: Slots, dry: bool) -> Rates:
    if dry:
        return Rates(1, 1, 1)  # some misses are then fetched, so that kernel is reached too
    if not slots.staging_count:
        return Rates(1, 1, 1)  # every expert is resident, so nothing is ever split
    rates = measure_rates(host, slots.classes[host.commonest_class].staging_memory)
    size = host.shape.mean_bytes / 1e9
    log.info(
        "Measured: the pools read %.0f GB/s and PCIe %.0f GB/s, each %.2f times slower when both run",
        *(size / rates.pool_read, size / rates.upload, rates.contention),
    )
    return rates
