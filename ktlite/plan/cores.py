"""The pools that a config means on a machine: their nodes, cores, kernels and slices."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from cpu_experts.layout import split_width
from cpu_experts.tiers import Tier
from cpu_experts.topology import Node, PoolSpec, Topology, parse_cpu_list, plan_cpus
from ktlite.config import Config, Pool
from ktlite.errors import ConfigError
from ktlite.family.experts import ExpertShape
from ktlite.plan.machine import Machine

NODE_FILL = 0.95  # the most of a node's free memory that experts may take

_GPU_TILE = 128
_RESERVED_CORES = 2  # the scheduler spins while it waits for the GPU, and the server streams


@dataclass(frozen=True)
class Cores:
    pools: tuple[PoolSpec, ...]
    widths: tuple[int, ...]  # of each pool's slice
    spare: tuple[int, ...]  # for the scheduler, on the GPU's node if that has enough
    notices: tuple[str, ...]


def choose_tier(config: Config, machine: Machine) -> Tier:
    if config.precision == "reference":
        if config.cpu_tier not in ("auto", "portable"):
            raise ConfigError(
                f"--cpu-tier {config.cpu_tier} rounds activations, so --precision reference cannot use it."
            )
        return Tier.PORTABLE
    if config.cpu_tier == "auto":
        return machine.tiers[0]
    if config.cpu_tier not in machine.tiers:
        raise ConfigError(f"This CPU cannot run --cpu-tier {config.cpu_tier}. Use {' or '.join(machine.tiers)}.")
    return Tier(config.cpu_tier)


def choose_cores(config: Config, machine: Machine, shape: ExpertShape) -> Cores:
    """Without a GPU the scheduler and the pools mostly take turns, so they share all cores."""
    topology = machine.topology
    near = machine.gpu.node if machine.gpu else None
    try:
        pools = plan_cpus(topology, config.cpu_threads, _RESERVED_CORES if machine.gpu else 0, near).pools
        if config.pools:
            pools = _configured(config.pools, topology, usual={cpu for pool in pools for cpu in pool.cpus})
            shares = _configured_shares(config.pools, pools)
        else:
            pools = pools[: shape.inter // shape.slice_unit]
            shares = _automatic_shares(pools, topology, shape)
        widths = _widths(shape, shares, has_gpu=machine.gpu is not None)
    except ValueError as error:
        raise ConfigError(f"Cannot lay out the expert pools: {error}.") from error
    return Cores(pools, widths, _spare(pools, topology, near), tuple(_notices(config, pools, topology)))


def format_cpu_list(cpus: Iterable[int]) -> str:
    """Linux's notation, such as "0-15,32-47"."""
    runs = [[cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _widths(shape: ExpertShape, shares: Sequence[float], has_gpu: bool) -> tuple[int, ...]:
    """The GPU's products are much faster on slices of whole tiles, which is worth a little imbalance among pools."""
    tile = math.lcm(_GPU_TILE, shape.slice_unit)
    if has_gpu and shape.inter % tile == 0 and shape.inter >= 2 * tile * len(shares):
        return split_width(shape.inter, shares, tile)
    return split_width(shape.inter, shares, shape.slice_unit)


def _automatic_shares(pools: Sequence[PoolSpec], topology: Topology, shape: ExpertShape) -> list[float]:
    """By threads, unless a node then has too little free memory for its slices."""
    available = {node.id: node.available for node in topology.nodes}
    threads = [float(len(pool.cpus)) for pool in pools]
    sizes = [float(max(available.get(pool.node, 0), 1)) for pool in pools]
    per_thread = shape.total_bytes / sum(threads)
    fits = all(count * per_thread <= NODE_FILL * size for count, size in zip(threads, sizes, strict=True))
    return threads if fits or len(pools) == 1 else sizes


def _configured_shares(asked: Sequence[Pool], pools: Sequence[PoolSpec]) -> list[float]:
    shares = [pool.share for pool in asked if pool.share]
    if 0 < len(shares) < len(asked):
        raise ValueError("shares are relative to each other, so give every pool a share, or none")
    return shares or [len(pool.cpus) for pool in pools]


def _configured(asked: Sequence[Pool], topology: Topology, usual: set[int]) -> tuple[PoolSpec, ...]:
    """Pools that name their cores choose first, then those that count them. The others divide the `usual` ones."""
    cpus: dict[int, tuple[int, ...]] = {}
    for index, pool in sorted(enumerate(asked), key=lambda each: (not each[1].cores, not each[1].threads)):
        if pool.cores:
            offered = _named_cpus(pool.cores, topology)
            count = pool.threads or len(offered)
        else:
            taken = {cpu for each in cpus.values() for cpu in each}
            cores = [core for node in _nodes_of(pool, topology) for core in node.cores]
            cores.sort(key=lambda core: (not taken.isdisjoint(core.cpus), usual.isdisjoint(core.cpus)))
            offered = tuple(core.cpus[0] for core in cores)
            free = sum(taken.isdisjoint(core.cpus) and not usual.isdisjoint(core.cpus) for core in cores)
            waiting = sum(other.node == pool.node for number, other in enumerate(asked) if number not in cpus)
            count = pool.threads or free // waiting or 1
        if count > len(offered):
            raise ValueError(f"pool {index} has {len(offered)} cores, so threads can be {len(offered)}, not {count}")
        cpus[index] = offered[:count]
    return tuple(PoolSpec(_home(pool, cpus[index], topology), cpus[index]) for index, pool in enumerate(asked))


def _named_cpus(text: str, topology: Topology) -> tuple[int, ...]:
    named = parse_cpu_list(text)
    allowed = {cpu for node in topology.nodes for cpu in _cpus_of(node)}
    if missing := set(named) - allowed:
        raise ValueError(f"this process may use the cores {format_cpu_list(allowed)}, not {format_cpu_list(missing)}")
    return named


def _nodes_of(pool: Pool, topology: Topology) -> list[Node]:
    nodes = [node for node in topology.nodes if pool.node in (None, node.id or 0)]
    if pool.node is not None and not any(node.memory and (node.cores or pool.cores) for node in nodes):
        usable = " or ".join(str(node.id or 0) for node in topology.nodes if node.memory and node.cores)
        fault = "has no memory or no cores for this process" if nodes else "does not exist"
        raise ValueError(f"NUMA node {pool.node} {fault}; use node {usable}")
    return nodes


def _home(pool: Pool, cpus: Sequence[int], topology: Topology) -> int | None:
    """The node that was named, or else the one that all the cores are on."""
    nodes = _nodes_of(pool, topology)
    if pool.node is not None:
        return nodes[0].id
    return next((node.id for node in nodes if node.memory and _cpus_of(node).issuperset(cpus)), None)


def _cpus_of(node: Node) -> set[int]:
    return {cpu for core in node.cores for cpu in core.cpus}


def _spare(pools: Sequence[PoolSpec], topology: Topology, near: int | None) -> tuple[int, ...]:
    taken = {cpu for pool in pools for cpu in pool.cpus}
    free = [(node.id, core) for node in topology.nodes for core in node.cores if taken.isdisjoint(core.cpus)]
    nearby = [(node, core) for node, core in free if node == near]
    return tuple(sorted(cpu for _, core in (nearby if len(nearby) >= _RESERVED_CORES else free) for cpu in core.cpus))


def _notices(config: Config, pools: Sequence[PoolSpec], topology: Topology) -> Iterator[str]:
    uses = Counter(cpu for pool in pools for cpu in pool.cpus)
    if twice := [cpu for cpu, count in uses.items() if count > 1]:
        yield f"Several pool threads share the cores {format_cpu_list(twice)}, which can make decode many times slower."
    if topology.cpu_limit is not None and uses.total() > max(topology.cpu_limit, 1):
        yield (
            f"The pools have {uses.total()} threads and the cgroup allows {topology.cpu_limit:g} cores, "
            "so decode will stall whenever that quota runs out."
        )
    if config.cpu_threads and config.pools and uses.total() != config.cpu_threads:
        yield f"The config's pools have {uses.total()} threads, which overrides --cpu-threads {config.cpu_threads}."
    for number, pool in enumerate(pools):
        for node in topology.nodes:
            if pool.node == node.id and (far := set(pool.cpus) - _cpus_of(node)):
                yield f"Pool {number}'s cores {format_cpu_list(far)} are not on its node, which can halve their speed."
