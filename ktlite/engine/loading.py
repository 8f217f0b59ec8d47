"""Loading the dense weights, measuring the machine, and warming the kernels up."""

import logging
import os
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from cpu_experts.crew import Crew
from cpu_experts.local import LocalExperts
from gpu_attention.experts.doorbell import collect_answers_twin, post_misses_twin
from gpu_attention.kernels import Kernels
from gpu_attention.tokens import pages_for
from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.progress import progress
from ktlite.checkpoint.served import ServedFiles
from ktlite.checkpoint.stored import reads_reusing_memory, reads_through
from ktlite.config import Config
from ktlite.engine.compiling import compiling
from ktlite.engine.cpu_graphs import CpuGraphs, Replayable
from ktlite.engine.expert_tiers import ExpertTiers
from ktlite.engine.machine import confined_to
from ktlite.engine.precompile.compilers import Compilers
from ktlite.engine.runner.kernel_checker import KernelChecker
from ktlite.engine.runner.runner import Runner
from ktlite.engine.runner.self_check import check_kernels
from ktlite.experts.calibration import measure_rates
from ktlite.experts.host import HostExperts
from ktlite.experts.hybrid import HybridExperts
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


@dataclass(frozen=True)
class RunnerLoader:
    checkpoint: Checkpoint
    files: ServedFiles
    architecture: Architecture
    numerics: Numerics
    config: Config
    plan: Plan
    embedding: np.ndarray | None  # pinned RAM for it, unless it goes to the device

    def load(self, tiers: ExpertTiers, compilers: Compilers) -> Runner:
        host, slots, _, read_into_slots = tiers
        config = self.config
        on_gpu = slots.table.is_cuda
        log.info("Speculative decoding: %s", self._speculate)
        crew = None if on_gpu else Crew(host.pools.threads)
        checker = KernelChecker(_choose_kernels(host, slots, crew), config.debug_numerics)
        state = self._new_state(slots.table.device)
        model = self._load_model(checker, state)
        with waiting("Compiling the expert pools' kernels"):
            host.pools.wait_ready()
        compilers.wait()  # or they would spoil the measured rates
        rates = _rates(host, slots) if on_gpu else Rates(upload=1e9, pool_read=1, pool_pair=1)
        decode_graphs = self._has_doorbell(tiers) and not config.debug_numerics
        all_cores = sorted(os.sched_getaffinity(0))

        def reload(runner: Runner) -> None:
            """After a sleep. The pools are idle, so their cores can help."""
            with confined_to(all_cores), waiting("Waking"):
                state.clear()
                slots.fill_from_store()
                runner.load(self._load_model(checker, state))
                read_into_slots()
                if on_gpu:
                    _capture_graphs(runner, decode_graphs)
                    torch.cuda.synchronize()  # promotion's streams do not wait for the slots' uploads

        runner = self._assemble(model, state, tiers, checker.kernels, rates, self.plan.tables.in_ram, reload)
        with runner.experts.rehearsal():
            if on_gpu:
                torch.cuda.empty_cache()
                with compiling("Compiling kernels"):
                    runner.warm_up()
            with compiling("Checking the kernels"):
                check_kernels(runner, checker, self.numerics.activations)
        if on_gpu:
            _capture_graphs(runner, decode_graphs)
            if not decode_graphs:
                log.warning(
                    "Decode will be several times slower: CUDA graphs need the doorbell and no --debug-numerics"
                )
        elif crew and slots.holds_all and isinstance(model, Replayable) and not config.debug_numerics:
            model.forward = CpuGraphs(model, crew, runner.experts.decode).forward  # type: ignore[method-assign]
        return runner

    def run_dry(self, tiers: ExpertTiers) -> None:
        """Call the kernels' launchers as `load` will. It reads no weights, measures nothing and compares nothing."""
        device = tiers.slots.table.device
        checker = KernelChecker(Kernels.triton(), debug_numerics=False, is_dry=True)
        state = self._new_state(device)
        with reads_through(self.files):  # an image encoder is read now, and kept
            model = self.architecture.load(BlankWeights(self.checkpoint, device), checker.kernels, state, self.numerics)
        rates = Rates(1, 1, 1)  # some misses are then fetched, so that kernel is reached too
        runner = self._assemble(model, state, tiers, checker.kernels, rates, (), reload=lambda _: None)
        runner.images = None  # the encoder has no kernels of ours
        with runner.experts.rehearsal():
            runner.warm_up()
            check_kernels(runner, checker, self.numerics.activations)

    @property
    def _speculate(self) -> str:
        return self.architecture.draft_head or ("off" if self.config.speculate == "off" else "lookup")

    def _has_doorbell(self, tiers: ExpertTiers) -> bool:
        if tiers.slots.table.is_cuda:
            return tiers.host.mailbox_pinned and self.config.dispatch != "zmq"
        return self.config.dispatch == "doorbell"

    def _new_state(self, device: torch.device) -> State:
        plan = self.plan.device
        layout = self.architecture.state_layout(self.numerics)
        lanes = self.config.max_num_seqs + 1  # with the one for padding
        return State(layout, plan.pages, plan.snapshots, lanes, pages_for(plan.max_model_len), device)

    def _load_model(self, checker: KernelChecker, state: State) -> Model:
        size = self.architecture.footprint(self.numerics).weights
        memory = reads_reusing_memory() if state.pages.is_cuda else nullcontext()  # a CPU keeps what it has read
        with progress("Loading dense weights", size) as advance, reads_through(self.files), memory:
            weights = WeightReader(self.checkpoint, state.pages.device, advance, self.embedding)
            model = self.architecture.load(weights, checker.kernels, state, self.numerics)
        checker.count_layers(model)
        return model

    def _assemble(
        self,
        model: Model,
        state: State,
        tiers: ExpertTiers,
        kernels: Kernels,
        rates: Rates,
        tables_in_ram: Collection[str],
        reload: Callable[[Runner], None],
    ) -> Runner:
        config = self.config
        uploader = Uploader(tiers.slots.table.device, kernels)
        doorbell = self._has_doorbell(tiers)
        experts = HybridExperts(
            tiers.host,
            tiers.slots,
            tiers.reads,
            kernels,
            uploader,
            rates,
            pcie_share=None if config.pcie_share == "auto" else config.pcie_share,
            doorbell=doorbell,
            dynamic=config.placement == "dynamic",
            spare_scratch=self.plan.device.scratch.spare,
            prefetch=config.prefetch == "auto",
        )
        look_ups = None
        if tables := tables_of(self.architecture):
            reader = TableReader(tables, tables_in_ram, self.checkpoint.checksums)
            with confined_to(self.plan.cores.spare):  # which the doorbell's thread inherits, so it takes no pool's core
                look_ups = LookUps(reader, kernels, uploader, doorbell)
        return Runner(
            model,
            state,
            experts,
            kernels,
            uploader,
            look_ups,
            vocabulary=self.architecture.vocab_size,
            max_sequences=config.max_num_seqs,
            tile_tokens=min(self.plan.device.chunk, TILE_TOKENS),
            speculate=self._speculate,
            reload=reload,
        )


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


def _rates(host: HostExperts, slots: Slots) -> Rates:
    if not slots.staging_count:
        return Rates(1, 1, 1)  # every expert is resident, so nothing is ever split
    rates = measure_rates(host, slots.classes[host.commonest_class].staging_memory)
    size = host.shape.mean_bytes / 1e9
    log.info(
        "Measured: the pools read %.0f GB/s and PCIe %.0f GB/s, each %.2f times slower when both run",
        *(size / rates.pool_read, size / rates.upload, rates.contention),
    )
    return rates
