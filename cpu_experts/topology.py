"""The machine as plain data, and which of its cores the pools should take."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PoolSpec:
    node: int | None
    cpus: tuple[int, ...]  # one pinned thread for each entry


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]  # its hardware threads that this process may use
    efficiency: bool = False


@dataclass(frozen=True)
class Node:
    id: int | None  # None where the system does not describe its nodes
    memory: int  # bytes in all; 0 if this process may not use them
    cores: tuple[Core, ...]
    taken: int = 0  # bytes that are in use, apart from caches that the system gives back

    @property
    def available(self) -> int:
        return max(self.memory - self.taken, 0)


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]
    available_memory: int  # bytes that can be taken now, within the cgroup's limit
    cpu_limit: float | None = None  # the cgroup's quota, in cores
    memory_limit: int | None = None  # the cgroup's, if it is what bounds `available_memory`


@dataclass(frozen=True)
class CpuPlan:
    pools: tuple[PoolSpec, ...]
    spare: tuple[int, ...]  # for the scheduler and the server; empty if the pools need every core


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """Linux's notation, such as "0-15,32-47"."""
    numbers: list[int] = []
    for span in text.replace(",", " ").split():
        ends = span.split("-")
        if len(ends) > 2 or not all(end.isdecimal() for end in ends) or int(ends[0]) > int(ends[-1]):
            raise ValueError(f'"{text}" is not a list of cores such as "0-15,32-47"')
        numbers += range(int(ends[0]), int(ends[-1]) + 1)
    return tuple(numbers)


def read_topology(root: Path = Path("/"), affinity: Iterable[int] | None = None) -> Topology:
    """`root` holds sys/ and proc/. `affinity` defaults to the calling thread's."""
    allowed = set(os.sched_getaffinity(0) if affinity is None else affinity)
    memory = _fields(root / "proc/meminfo")
    usable = parse_cpu_list(_fields(root / "proc/self/status").get("Mems_allowed_list", ""))
    nodes = []
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        number = int(folder.name.removeprefix("node"))
        sizes = _fields(folder / "meminfo") if number in usable or not usable else {}
        cores = _cores(root, allowed.intersection(parse_cpu_list(_text(folder / "cpulist"))))
        nodes.append(Node(number, 1024 * int(sizes.get("MemTotal", 0)), cores, _taken(sizes)))
    if not any(node.cores for node in nodes):
        nodes = [Node(None, 1024 * int(memory["MemTotal"]), _cores(root, allowed))]
    available = 1024 * int(memory["MemAvailable"])
    headroom, limit = min(_cgroup_memory(root), default=(available, None))
    return Topology(
        tuple(sorted(nodes, key=lambda node: node.id or 0)),
        min(available, headroom),
        min(_cgroup_quotas(root), default=None),
        limit if headroom < available else None,
    )


def plan_cpus(topology: Topology, threads: int | None, reserve: int, near_node: int | None = None) -> CpuPlan:
    """A pool on each node that has memory and cores, with one thread on each physical core that it takes.

    By default the pools take all but `reserve` cores, which are left on `near_node` if it has them. An explicit
    `threads` may eat into the reserve.
    """
    homes = [node for node in topology.nodes if node.cores and node.memory]
    if not homes:
        homes = [Node(None, 0, tuple(core for node in topology.nodes for core in node.cores))]
    # The near node comes first, so it is the first to give cores up.
    homes.sort(key=lambda node: node.id != near_node)
    cores = sum(len(node.cores) for node in homes)
    if threads is not None and not 1 <= threads <= cores:
        raise ValueError(f"the pools can have 1 to {cores} threads here, one for each physical core, not {threads}")
    everything = [core for node in topology.nodes for core in node.cores]
    if threads is None:
        threads = min(cores, max(len(everything) - reserve, len(homes)))
        if topology.cpu_limit is not None:
            threads = min(threads, max(int(topology.cpu_limit) - reserve, 1))
    counts = _share_threads([len(node.cores) for node in homes], threads, reserve - (len(everything) - cores))
    pools = [PoolSpec(node.id, _pick(node.cores, count)) for node, count in zip(homes, counts, strict=True) if count]
    taken = {cpu for pool in pools for cpu in pool.cpus}
    spare = [cpu for core in everything if taken.isdisjoint(core.cpus) for cpu in core.cpus]
    return CpuPlan(tuple(sorted(pools, key=lambda pool: pool.node or 0)), tuple(sorted(spare)))


def _share_threads(cores: list[int], threads: int, reserve: int) -> list[int]:
    """Take the reserve from the first nodes, then level the rest down."""
    counts = list(cores)
    for index, count in enumerate(cores):
        given = max(min(reserve, count - 1, sum(counts) - threads), 0)
        counts[index] -= given
        reserve -= given
    while sum(counts) > threads:
        counts[max(reversed(range(len(counts))), key=counts.__getitem__)] -= 1
    return counts


def _pick(cores: tuple[Core, ...], count: int) -> tuple[int, ...]:
    """Pools share work out as they go, so slow cores help them. The scheduler is one thread and needs a fast one."""
    fast_first = sorted(cores, key=lambda core: core.efficiency)
    return tuple(core.cpus[0] for core in (fast_first[1:] + fast_first[:1])[:count])


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, str]:
    """Lines such as "MemTotal: 8 kB", "Node 0 MemTotal: 8 kB" and "active_file 8"."""
    lines = (line.removesuffix(" kB").replace(":", " ").split() for line in _text(path).splitlines())
    return {words[-2]: words[-1] for words in lines if len(words) > 1}


def _taken(meminfo: dict[str, str]) -> int:
    """A node's file has no MemAvailable."""
    caches = sum(int(meminfo.get(name, 0)) for name in ("Active(file)", "Inactive(file)", "SReclaimable"))
    return 1024 * max(int(meminfo.get("MemUsed", 0)) - caches, 0)


def _cores(root: Path, cpus: set[int]) -> tuple[Core, ...]:
    slow = parse_cpu_list(_text(root / "sys/devices/cpu_atom/cpus"))
    cores: dict[tuple[int, ...], list[int]] = {}
    for cpu in sorted(cpus):
        siblings = parse_cpu_list(_text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(siblings or (cpu,), []).append(cpu)
    return tuple(Core(tuple(threads), threads[0] in slow) for threads in cores.values())


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in either version of cgroups. Any of them may set a limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _cgroup_memory(root: Path) -> Iterator[tuple[int, int]]:
    """What is left under each limit, and that limit."""
    for group in _cgroups(root, "memory"):
        limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            used = int(_text(group / "memory.current") or _text(group / "memory.usage_in_bytes") or 0)
            stat = _fields(group / "memory.stat")
            cached = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))
            yield max(int(limit) - max(used - cached, 0), 0), int(limit)


def _cgroup_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        quota, period = _text(group / "cpu.max").split() or [
            _text(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")
        ]
        if quota.isdecimal():
            yield int(quota) / int(period)
