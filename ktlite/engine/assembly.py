"""Start-up: from a config and a checkpoint to an engine. Whatever can be refused is refused before a weight is read."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from cpu_experts.topology import read_topology
from gpu_attention.tokens import FEW_TOKENS
from ktlite.cache import PrefixCache, Tiers
from ktlite.checkpoint.checkpoint import Checkpoint
from ktlite.config import Config
from ktlite.engine.engine import Engine
from ktlite.engine.loading import load_runner
from ktlite.engine.machine import Cores, choose_cores, choose_device, choose_tier
from ktlite.engine.plan import GB, MemoryPlan, plan_memory
from ktlite.errors import ConfigError
from ktlite.experts.host import HostExperts
from ktlite.experts.placement import Placement
from ktlite.experts.slots import Slots
from ktlite.layers.family import PRECISIONS, Architecture, Numerics
from ktlite.messages import Ready
from ktlite.models import family_module
from ktlite.scheduler.scheduler import Scheduler
from ktlite.text.constraint import Constraints

log = logging.getLogger(__name__)

_MAILBOX_TOKENS = 2048  # on a GPU, the most choices of one layer of prefill that the pools take
_STATE_VERSION = 1  # of the bytes in pages and snapshots; a cache folder from another version is a miss


@contextmanager
def open_engine(config: Config, folder: Path, sockets: Path, numerics: Numerics | None = None) -> Iterator[Engine]:
    """`folder` holds the checkpoint, and `sockets` is a private folder. `numerics` overrides the precision's."""
    numerics = numerics or PRECISIONS[config.precision]
    checkpoint = Checkpoint(folder)
    architecture: Architecture = family_module(checkpoint.config, "model").describe(checkpoint)
    shape, device, topology = architecture.experts, choose_device(config.device), read_topology()
    on_gpu = device.type == "cuda"
    cores = choose_cores(config, topology, shape.inter, device)
    spare_ram = topology.available_memory - shape.count * shape.expert_bytes
    if spare_ram < 0:
        raise ConfigError(
            f"The experts need {shape.count * shape.expert_bytes / GB:.1f} GB of RAM, "
            f"and {topology.available_memory / GB:.1f} GB is available."
        )
    plan = plan_memory(architecture, numerics, config, _claim_gpu(device, config) if on_gpu else spare_ram, on_gpu)

    with ExitStack() as resources, torch.no_grad():
        mailbox_tokens = _MAILBOX_TOKENS if on_gpu else max(plan.chunk, FEW_TOKENS)
        options = {"huge_pages": config.huge_pages, "in_process": config.in_process}
        host = HostExperts(shape, cores.widths, cores.pools, choose_tier(config), mailbox_tokens, sockets, **options)
        resources.enter_context(closing(host))
        _announce(architecture, config, device, plan, cores, host)
        host.fill(architecture.read_expert, len(os.sched_getaffinity(0)))
        if on_gpu:
            host.pin()
            resources.callback(torch.cuda.synchronize)  # before the store is unpinned
        placement = Placement(shape.layers, shape.per_layer, plan.hot_slots, config.promotion)
        slots = Slots(host, placement, plan.staging_slots, device)
        runner = load_runner(checkpoint, architecture, numerics, config, plan, host, slots)

        state = runner.state
        ram = min(spare_ram // 4, 16 * GB) * on_gpu if config.cache_ram == "auto" else int(config.cache_ram * GB)
        identity = f"{_STATE_VERSION} {checkpoint.identity()} {numerics}"
        cache_dir = Path(config.cache_dir).expanduser() if config.cache_dir else None
        tiers = Tiers(state.pages, state.snapshots, ram, cache_dir, int(config.cache_dir_size * GB), identity)
        needs_snapshots = state.snapshots.shape[1] > 0
        cache = resources.enter_context(closing(PrefixCache(plan.pages, plan.snapshots, needs_snapshots, tiers)))
        if on_gpu and cores.spare:
            resources.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores.spare)
        yield Engine(
            runner,
            Scheduler(cache, runner, config.max_num_seqs, needs_snapshots),
            Constraints(folder, architecture.vocab_size),
            Ready(max_model_len=plan.max_model_len, vocab_size=architecture.vocab_size),
            plan.chunk,
            config.prefix_cache,
        )


def _claim_gpu(device: torch.device, config: Config) -> int:
    """Make it this thread's device, and give the bytes that we may use of it."""
    torch.cuda.set_device(device)
    free, total = torch.cuda.mem_get_info(device)
    if config.gpu_memory is None:
        return free
    torch.cuda.set_per_process_memory_fraction(min(config.gpu_memory * GB / total, 1), device)
    return min(free, int(config.gpu_memory * GB))


def _announce(
    architecture: Architecture, config: Config, device: torch.device, plan: MemoryPlan, cores: Cores, host: HostExperts
) -> None:
    shape = architecture.experts
    log.info(
        "%s: %d layers of %d experts, in %s precision",
        architecture.name,
        shape.layers,
        shape.per_layer,
        config.precision,
    )
    for notice in architecture.notices:
        log.warning(notice)
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU device"
    parts = ", ".join(f"{part} {size / GB:.2f} GB" for part, size in plan.parts.items() if size)
    log.info("On %s: %s", name, parts)
    log.info(
        "%d of %d experts are hot; the context is %d tokens, prefilled %d at a time",
        *(plan.hot_slots, shape.count, plan.max_model_len, plan.chunk),
    )
    for number, (pool, width) in enumerate(zip(cores.pools, cores.widths, strict=True)):
        log.info(
            "Pool %d on NUMA node %s: %d threads with %s kernels, and %d of every expert's %d channels (%.2f GB)",
            *(number, pool.node or 0, len(pool.cpus), host.tier, width, shape.inter),
            shape.count * host.store.layout.slice_bytes[number] / GB,
        )
