"""Start-up: from a config and a checkpoint to an engine. Whatever can be refused is refused before a weight is read."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ktlite.checkpoint import Checkpoint
from ktlite.checkpoint.served import ServedFiles
from ktlite.config import Config
from ktlite.engine.cache import PrefixCache, Tiers
from ktlite.engine.cache.adoption import adopt_entries
from ktlite.engine.cache.entry_file import digest_identity
from ktlite.engine.engine import Engine
from ktlite.engine.expert_tiers import open_experts
from ktlite.engine.identity import Identity, identify
from ktlite.engine.loading import RunnerLoader
from ktlite.engine.machine import choose_device, confined_to, read_machine
from ktlite.engine.precompile.compilers import Compilers
from ktlite.engine.precompile.dry_run import compile_ahead
from ktlite.engine.profiling import EarlierUsage, first_profile
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.experts.host import HostExperts
from ktlite.experts.pinning import PinnedMemory, allocate_pinned
from ktlite.experts.placement import Placement
from ktlite.family.chat.constraint import Constraints
from ktlite.family.contract import Architecture, Numerics
from ktlite.family.state import State
from ktlite.messages import Ready
from ktlite.models import check_config, family_module, open_model
from ktlite.plan import Plan, make_plan
from ktlite.plan.device import DeviceSizes
from ktlite.plan.kv_cache import choose_numerics
from ktlite.plan.machine import CUDA_RUNTIME, GB
from ktlite.plan.summary import log_plan

log = logging.getLogger(__name__)


def describe_model(checkpoint: Checkpoint, config: Config) -> Architecture:
    check_config(checkpoint)
    return family_module(checkpoint.config, "model").describe(checkpoint, config.speculate)


@contextmanager
def open_engine(config: Config, path: Path, sockets: Path, numerics: Numerics | None = None) -> Iterator[Engine]:
    """`path` is the checkpoint's, and `sockets` is a private folder. `numerics` overrides the precision's."""
    checkpoint = open_model(path, draft=config.draft)
    architecture = describe_model(checkpoint, config)
    numerics = numerics or choose_numerics(architecture, config)
    device = choose_device(config.device)
    machine = read_machine(config, device)
    plan = make_plan(architecture, numerics, config, machine)
    earlier = EarlierUsage.read(config, architecture)

    with ExitStack() as resources, torch.no_grad():
        embedding = None
        if machine.gpu and "embedding" in plan.host.parts:
            # Before the experts, which take all that the system will pin.
            embedding = _pin_embedding(plan.host.parts["embedding"], resources)
            if embedding is None:
                machine = replace(machine, gpu=replace(machine.gpu, reads_ram=False))
                plan = make_plan(architecture, numerics, config, machine)
        log_plan(architecture, config, machine, plan)
        checkpoint.check_downloads(plan.tables.unread_files)
        identity = identify(checkpoint, numerics, architecture.conversion)

        if machine.gpu and config.gpu_memory is not None:
            resources.enter_context(_held_to(machine.gpu.memory, device))
        files = resources.enter_context(closing(ServedFiles(checkpoint.weight_files)))
        spare_ram = plan.host.budget - plan.host.total + plan.host.cache_ram  # the prefix cache's is not yet in use
        compilers = resources.enter_context(closing(Compilers(sockets, spare_ram)))
        loader = RunnerLoader(checkpoint, files, architecture, numerics, config, plan, embedding)

        def before_filling(host: HostExperts, placement: Placement) -> None:
            if _runs_triton(device):
                compile_ahead(compilers, loader.run_dry, host, placement, plan.device.staging_slots, device)

        opening = open_experts(files, architecture, config, plan, earlier, device, sockets, before_filling)
        runner = loader.load(resources.enter_context(opening), compilers)

        needs_snapshots = runner.state.snapshots.shape[1] > 0
        tiers = _cache_tiers(runner.state, config, plan, identity)
        snapshot_cost = architecture.state_layout(numerics).snapshot_cost
        cache = PrefixCache(plan.device.pages, plan.device.snapshots, needs_snapshots, tiers, snapshot_cost)
        resources.enter_context(closing(cache))
        if machine.gpu and runner.images:  # last, since it is only slower if the system refuses
            resources.enter_context(closing(PinnedMemory(runner.images.encoder.weights.memory)))
        if machine.gpu:
            resources.enter_context(confined_to(plan.cores.spare))
        sizes = DeviceSizes(architecture, numerics, config, machine.gpu, plan.cores.widths)
        can_see = runner.images is not None
        files.is_serving = True
        yield Engine(
            runner,
            Scheduler(cache, runner, config.max_num_seqs, needs_snapshots),
            Constraints(checkpoint, architecture.vocab_size),
            Ready(max_model_len=plan.device.max_model_len, vocab_size=architecture.vocab_size, can_see=can_see),
            plan.device.chunk,
            config.prefix_cache,
            partial(first_profile, earlier, config, machine, plan, sizes, runner),
        )


def _pin_embedding(size: int, resources: ExitStack) -> np.ndarray | None:
    """Memory that the GPU's kernels can read, and that outlasts a sleep. None if the system refuses it."""
    pinned = allocate_pinned(size)
    if pinned.readable_by_kernels:
        return resources.enter_context(closing(pinned)).memory
    pinned.close()
    log.warning("Cannot pin the embedding in RAM, so it takes %.1f GB of the GPU's memory. Free some RAM.", size / GB)
    return None


def _runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def _held_to(budget: int, device: torch.device) -> Iterator[None]:
    """At this limit the allocator gives its cached blocks back, as it would on a card that is full."""
    torch.cuda.set_per_process_memory_fraction((budget - CUDA_RUNTIME) / torch.cuda.mem_get_info(device)[1], device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def _cache_tiers(state: State, config: Config, plan: Plan, identity: Identity) -> Tiers:
    folder = Path(config.cache_dir).expanduser() if config.cache_dir else None
    if folder and identity.former:
        sizes = state.pages.shape[1], state.snapshots.shape[1]
        former = digest_identity(identity.former, *sizes)
        adopt_entries(folder, former, digest_identity(identity.current, *sizes), identity.files_changed_ns)
    folder_bytes = int(config.cache_dir_size * GB)
    return Tiers(state.pages, state.snapshots, plan.host.cache_ram, folder, folder_bytes, identity.current)
