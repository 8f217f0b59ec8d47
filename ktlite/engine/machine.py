"""The device, cores and kernel tier that a config means on this machine."""

import logging
import os
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from cpu_experts.layout import split_width
from cpu_experts.tiers import Tier, best_tier, supported_tiers
from cpu_experts.topology import PoolSpec, Topology, parse_cpu_list, plan_cpus
from ktlite.config import Config, Pool
from ktlite.errors import ConfigError

log = logging.getLogger(__name__)

_RESERVED_CORES = 2  # the scheduler spins while it waits for the GPU, and the server streams


@dataclass(frozen=True)
class Cores:
    pools: tuple[PoolSpec, ...]
    widths: tuple[int, ...]  # of each pool's slice
    spare: tuple[int, ...]


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = "no CUDA device was found" if torch.version.cuda else "this build of torch has no CUDA"
        if name != "auto":
            raise ConfigError(f"--device {name} is impossible: {reason}. Use --device cpu.")
        log.warning("Running on the CPU, because %s. That suits small models; large ones will be very slow.", reason)
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise ConfigError(f"--device {name} is impossible: the last device is cuda:{torch.cuda.device_count() - 1}.")
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not (Path(sysconfig.get_paths()["include"]) / "Python.h").exists():
        raise ConfigError("Triton needs a C compiler and Python.h. On Debian or Ubuntu: apt install gcc python3-dev")
    return torch.device("cuda", index)


def choose_tier(config: Config) -> Tier:
    if config.precision == "reference":
        if config.cpu_tier not in ("auto", "portable"):
            raise ConfigError(
                f"--cpu-tier {config.cpu_tier} rounds activations, so --precision reference cannot use it."
            )
        return Tier("portable")
    if config.cpu_tier == "auto":
        if best_tier() == "portable":
            log.warning("This CPU has no AVX2, so the pools use the portable kernels, which are several times slower.")
        return best_tier()
    if config.cpu_tier not in supported_tiers():
        raise ConfigError(f"This CPU cannot run --cpu-tier {config.cpu_tier}. Use {' or '.join(supported_tiers())}.")
    return Tier(config.cpu_tier)


def choose_cores(config: Config, topology: Topology, inter: int, device: torch.device) -> Cores:
    """Without a GPU the scheduler and the pools mostly take turns, so they share all cores."""
    try:
        if config.pools:
            pools = tuple(_pool_spec(pool, topology) for pool in config.pools)
            taken = {cpu for pool in pools for cpu in pool.cpus}
            cores = [core for node in topology.nodes for core in node.cores]
            spare = tuple(cpu for core in cores if taken.isdisjoint(core.cpus) for cpu in core.cpus)
            shares = [pool.share or len(spec.cpus) for pool, spec in zip(config.pools, pools, strict=True)]
        else:
            plan = plan_cpus(topology, config.cpu_threads, _RESERVED_CORES * (device.type == "cuda"), _node_of(device))
            pools, spare, shares = plan.pools, plan.spare, [len(pool.cpus) for pool in plan.pools]
        return Cores(pools, split_width(inter, shares), spare)
    except ValueError as error:
        raise ConfigError(f"Cannot lay out the expert pools: {error}.") from error


def _pool_spec(pool: Pool, topology: Topology) -> PoolSpec:
    nodes = [node for node in topology.nodes if pool.node in (None, node.id or 0)]
    if not nodes:
        raise ValueError(f"there is no NUMA node {pool.node}")
    cpus = parse_cpu_list(pool.cores) if pool.cores else tuple(core.cpus[0] for node in nodes for core in node.cores)
    return PoolSpec(pool.node, cpus[: pool.threads])


def _node_of(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    try:
        node = int(Path(f"/sys/bus/pci/devices/{address}/numa_node").read_text())
    except OSError:
        return None
    return node if node >= 0 else None
