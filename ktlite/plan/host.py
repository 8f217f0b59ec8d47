"""The host's memory: one copy of each expert that has room, and little else."""

from collections import Counter
from dataclasses import dataclass

from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.family.experts import ExpertShape
from ktlite.plan.cores import NODE_FILL, Cores
from ktlite.plan.machine import GB, Machine

_BESIDE_EXPERTS = 6 * 10**9  # by default, all that is not an expert stays within this
_SYSTEM_SHARE = 0.03  # of the RAM is never planned: page tables, and the file cache that loading reads through
# Resident sizes of the server with the scheduler, and of a pool.
_PROCESSES_WITH_GPU = 2800 << 20
_PROCESSES_WITHOUT_GPU = 800 << 20
_POOL_PROCESS = 200 << 20


@dataclass(frozen=True)
class HostPlan:
    budget: int
    class_gpu_only: tuple[int, ...]  # the experts of each size class that have no copy here
    cache_ram: int
    parts: dict[str, int]  # bytes

    @property
    def gpu_only(self) -> int:
        return sum(self.class_gpu_only)

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class HostSizes:
    def __init__(self, shape: ExpertShape, config: Config, machine: Machine, cores: Cores, mailbox_tokens: int) -> None:
        self._shape = shape
        self._config = config
        self._machine = machine
        self._cores = cores
        mailbox = (1 + len(cores.pools)) * mailbox_tokens * shape.hidden * 4
        processes = _PROCESSES_WITH_GPU if machine.gpu else _PROCESSES_WITHOUT_GPU
        self._processes = processes + len(cores.pools) * _POOL_PROCESS + mailbox
        self._asked_cache = 0 if config.cache_ram == "auto" else int(config.cache_ram * GB)
        self._usable = int(machine.topology.available_memory * (1 - _SYSTEM_SHARE))
        self._room = self._usable - self._processes - self._asked_cache  # for experts, and for a CPU device
        if self._room < 0:
            raise self._too_small("ktlite's processes", self._processes)

    def without_room(self, cpu_device: int = 0) -> tuple[int, ...]:
        """How many experts of each class cannot be kept, in all or on the fullest node. All lose the same share."""
        total = self._shape.total_bytes
        room = max(min(self._room - cpu_device, total, *self._room_of_nodes().values()), 0)
        return tuple(each.count - each.count * room // total for each in self._shape.classes)

    def left_for_cpu_device(self, hot_bytes: int) -> int:
        """Its slots are RAM too, so the experts in them can do without their other copy."""
        total = self._shape.total_bytes
        if self._room < total:
            raise self._too_small("The experts and the processes", total + self._processes)
        for node, room in self._room_of_nodes().items():
            if room < total:
                raise ConfigError(
                    f"NUMA node {node} has free memory for only {room / total:.0%} of its slices of the experts. "
                    "Free some, or give its pools a smaller share."
                )
        return self._room - (total - hot_bytes)

    def why_short(self) -> str:
        """If experts have no room in RAM although the machine has more, a sentence that names the reason."""
        rooms = self._room_of_nodes()
        if rooms and min(rooms.values()) < min(self._room, self._shape.total_bytes):
            node = next(node for node in self._machine.topology.nodes if node.id == min(rooms, key=rooms.__getitem__))
            return f"NUMA node {node.id} has only {node.available / GB:.1f} GB free for its slices."
        return self.cgroup_note() if self._room < self._shape.total_bytes else ""

    def cache_remedy(self) -> str:
        """If the cache that was asked for takes RAM from the experts, the size that would not."""
        left = max(self._room + self._asked_cache - self._shape.total_bytes, 0)
        return f"Make room with --cache-ram {left // GB}." if self._asked_cache > left else ""

    def plan(self, cpu_device: int = 0) -> HostPlan:
        gpu_only = self.without_room(cpu_device)
        experts = self._shape.total_bytes - self._shape.bytes_of(gpu_only)
        cache = self._asked_cache
        if self._config.cache_ram == "auto" and self._config.prefix_cache and self._machine.gpu:
            cache = max(min(_BESIDE_EXPERTS - self._processes, self._room - experts), 0)
        parts = {"experts": experts, "processes": self._processes, "prefix cache": cache, "CPU device": cpu_device}
        return HostPlan(self._machine.topology.available_memory, gpu_only, cache, parts)

    def _room_of_nodes(self) -> dict[int | None, int]:
        """The bytes of whole experts whose slices fit each node. A slice is bound to its node, and cannot spill."""
        nodes = self._machine.topology.nodes
        widths = Counter[int | None]()
        for pool, width in zip(self._cores.pools, self._cores.widths, strict=True):
            widths[pool.node] += width
        return {
            node.id: int(NODE_FILL * node.available) * self._shape.inter // widths[node.id]
            for node in nodes
            if widths[node.id] and len(nodes) > 1
        }

    def cgroup_note(self) -> str:
        if (limit := self._machine.topology.memory_limit) is None:
            return ""
        return f"The cgroup of this container or service limits its RAM to {limit / GB:.1f} GB."

    def _too_small(self, what: str, size: int) -> ConfigError:
        if self._asked_cache and self._usable >= size:
            remedy = self.cache_remedy()
        elif self.cgroup_note():
            remedy = "Raise that limit."
        else:
            remedy = "Free some." if self._config.ram is None else "Free some, or raise --ram."
        need = f"{(size + self._asked_cache) / GB:.1f} GB of RAM{' with --cache-ram' if self._asked_cache else ''}"
        problem = f"{what} need {need}, and {self._usable / GB:.1f} GB can be used."
        return ConfigError(" ".join(filter(None, (problem, self.cgroup_note(), remedy))))
