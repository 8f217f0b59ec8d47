"""Start-up: from a config and a checkpoint to an engine. Whatever can be refused is refused before a weight is read."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from ktlite.checkpoint import Checkpoint, open_checkpoint
from ktlite.checkpoint.unfinished import check_finished
from ktlite.config import Config
from ktlite.engine.cache import PrefixCache, Tiers
from ktlite.engine.engine import Engine
from ktlite.engine.loading import load_runner
from ktlite.engine.machine import choose_device, confined_to, read_machine
from ktlite.engine.scheduler.scheduler import Scheduler
from ktlite.engine.survey import Earlier, survey
from ktlite.experts.host import HostExperts
from ktlite.experts.placement import Placement
from ktlite.experts.slots import Slots
from ktlite.family.chat.constraint import Constraints
from ktlite.family.contract import PRECISIONS, Architecture, Numerics
from ktlite.family.state import State
from ktlite.messages import Ready
from ktlite.models import family_module
from ktlite.plan import Plan, make_plan
from ktlite.plan.device import DeviceSizes
from ktlite.plan.machine import CUDA_RUNTIME, GB, Machine

log = logging.getLogger(__name__)

_STATE_VERSION = 1  # of the bytes in pages and snapshots; a cache folder from another version is a miss


def describe_model(checkpoint: Checkpoint, config: Config) -> Architecture:
    return family_module(checkpoint.config, "model").describe(checkpoint, config.speculate)


@contextmanager
def open_engine(config: Config, folder: Path, sockets: Path, numerics: Numerics | None = None) -> Iterator[Engine]:
    """`folder` holds the checkpoint, and `sockets` is a private folder. `numerics` overrides the precision's."""
    numerics = numerics or PRECISIONS[config.precision]
    checkpoint = open_checkpoint(folder)
    architecture, device = describe_model(checkpoint, config), choose_device(config.device)
    machine = read_machine(config, device)
    plan = make_plan(architecture, numerics, config, machine)
    check_finished(checkpoint.tensors)
    earlier = Earlier.read(config, architecture)
    _announce(architecture, config, machine, plan)

    with ExitStack() as resources, torch.no_grad():
        if machine.gpu and config.gpu_memory is not None:
            resources.enter_context(_held_to(machine.gpu.memory, device))
        host, slots = resources.enter_context(_open_experts(architecture, config, plan, earlier, device, sockets))
        runner = load_runner(checkpoint, architecture, numerics, config, plan.device, host, slots)

        needs_snapshots = runner.state.snapshots.shape[1] > 0
        tiers = _cache_tiers(runner.state, config, plan, f"{_STATE_VERSION} {checkpoint.identity()} {numerics}")
        cache = PrefixCache(plan.device.pages, plan.device.snapshots, needs_snapshots, tiers)
        resources.enter_context(closing(cache))
        if machine.gpu:
            resources.enter_context(confined_to(plan.cores.spare))
        sizes = DeviceSizes(architecture, numerics, config, machine.gpu is not None)
        yield Engine(
            runner,
            Scheduler(cache, runner, config.max_num_seqs, needs_snapshots),
            Constraints(checkpoint, architecture.vocab_size),
            Ready(max_model_len=plan.device.max_model_len, vocab_size=architecture.vocab_size),
            plan.device.chunk,
            config.prefix_cache,
            partial(survey, earlier, config, machine, plan, sizes, runner),
        )


@contextmanager
def _held_to(budget: int, device: torch.device) -> Iterator[None]:
    """At this limit the allocator gives its cached blocks back, as it would on a card that is full."""
    torch.cuda.set_per_process_memory_fraction((budget - CUDA_RUNTIME) / torch.cuda.mem_get_info(device)[1], device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


@contextmanager
def _open_experts(
    architecture: Architecture, config: Config, plan: Plan, earlier: Earlier, device: torch.device, sockets: Path
) -> Iterator[tuple[HostExperts, Slots]]:
    shape, threads = architecture.experts, len(os.sched_getaffinity(0))
    usage, fixed = earlier.for_placement(shape.draft_layers), plan.host.gpu_only
    placement = Placement(shape.layers, shape.per_layer, plan.device.hot_slots, config.promotion, usage, fixed)
    host = HostExperts(
        shape,
        plan.cores.widths,
        plan.cores.pools,
        plan.tier,
        plan.mailbox_tokens,
        sockets,
        huge_pages=config.huge_pages,
        in_process=config.in_process,
        gpu_only=placement.occupants[: placement.fixed].tolist(),
    )
    with closing(host):
        host.fill(architecture.read_expert, threads)
        if device.type == "cuda":
            host.pin()
        slots = Slots(host, placement, plan.device.staging_slots, device)
        host.fill_gpu_only(architecture.read_expert, threads, slots.weights.memory)
        yield host, slots


def _cache_tiers(state: State, config: Config, plan: Plan, identity: str) -> Tiers:
    folder = Path(config.cache_dir).expanduser() if config.cache_dir else None
    return Tiers(state.pages, state.snapshots, plan.host.cache_ram, folder, int(config.cache_dir_size * GB), identity)


def _announce(architecture: Architecture, config: Config, machine: Machine, plan: Plan) -> None:
    shape, device = architecture.experts, plan.device
    log.info(
        "%s: %d layers of %d experts, in %s precision",
        *(architecture.name, shape.layers, shape.per_layer, config.precision),
    )
    for notice in plan.notices:
        log.warning(notice)
    for place, parts in (
        (f"On {machine.gpu.name if machine.gpu else 'the CPU device'}", device.parts),
        ("In RAM", plan.host.parts),
    ):
        log.info("%s: %s", place, ", ".join(f"{part} {size / GB:.2f} GB" for part, size in parts.items() if size))
    log.info(
        "%d of %d experts are hot; the context is %d tokens, prefilled %d at a time",
        *(device.hot_slots, shape.count, device.max_model_len, device.chunk),
    )
    for number, (pool, width) in enumerate(zip(plan.cores.pools, plan.cores.widths, strict=True)):
        log.info(
            "Pool %d on NUMA node %s: %d threads with %s kernels, and %d of every expert's %d channels (%.2f GB)",
            *(number, pool.node or 0, len(pool.cpus), plan.tier, width, shape.inter),
            plan.host.parts["experts"] * width / shape.inter / GB,
        )
