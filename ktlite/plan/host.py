"""The host's memory: one copy of each expert that has room, and little else."""

from collections import Counter
from dataclasses import dataclass

from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.family.contract import ExpertShape
from ktlite.plan.cores import NODE_FILL, Cores
from ktlite.plan.machine import GB, Machine

_BESIDE_EXPERTS = 6 * 10**9  # by default, all that is not an expert stays within this
_SYSTEM_SHARE = 0.03  # of the RAM is never planned: page tables, and the file cache that loading reads through
# Resident sizes of the server with the scheduler, and of a pool.
_PROCESSES_WITH_GPU, _PROCESSES_WITHOUT_GPU, _POOL_PROCESS = 2800 << 20, 800 << 20, 200 << 20


@dataclass(frozen=True)
class HostPlan:
    budget: int
    gpu_only: int  # experts that have no copy here
    cache_ram: int
    parts: dict[str, int]  # bytes

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class HostSizes:
    def __init__(self, shape: ExpertShape, config: Config, machine: Machine, cores: Cores, mailbox_tokens: int) -> None:
        self._shape, self._config, self._machine, self._cores = shape, config, machine, cores
        mailbox = (1 + len(cores.pools)) * mailbox_tokens * shape.hidden * 4
        processes = _PROCESSES_WITH_GPU if machine.gpu else _PROCESSES_WITHOUT_GPU
        self._processes = processes + len(cores.pools) * _POOL_PROCESS + mailbox
        self._asked_cache = 0 if config.cache_ram == "auto" else int(config.cache_ram * GB)
        self._usable = int(machine.topology.available_memory * (1 - _SYSTEM_SHARE))
        self._room = self._usable - self._processes - self._asked_cache  # for experts, and for a CPU device
        if self._room < 0:
            raise self._too_small("ktlite's processes", self._processes)

    def without_room(self, cpu_device: int = 0) -> int:
        """How many experts cannot be kept, in all or on the fullest node."""
        in_all = (self._room - cpu_device) // self._shape.expert_bytes
        return max(self._shape.count - min([in_all, *self._room_of_nodes().values()]), 0)

    def left_for_cpu_device(self, hot: int) -> int:
        """Its slots are RAM too, so the `hot` experts in them can do without their other copy."""
        shape = self._shape
        if self._room < shape.count * shape.expert_bytes:
            raise self._too_small("The experts and the processes", shape.count * shape.expert_bytes + self._processes)
        for node, room in self._room_of_nodes().items():
            if room < shape.count:
                raise ConfigError(
                    f"NUMA node {node} has room for its slices of {room} experts, not of all {shape.count}. "
                    "Give its pools a smaller share."
                )
        return self._room - (shape.count - hot) * shape.expert_bytes

    def cache_remedy(self) -> str:
        """If the cache that was asked for takes RAM from the experts, the size that would not."""
        left = self._room + self._asked_cache - self._shape.count * self._shape.expert_bytes
        return f"Make room with --cache-ram {max(left, 0) // GB}." if self._asked_cache > max(left, 0) else ""

    def plan(self, cpu_device: int = 0) -> HostPlan:
        gpu_only = self.without_room(cpu_device)
        experts = (self._shape.count - gpu_only) * self._shape.expert_bytes
        cache = self._asked_cache
        if self._config.cache_ram == "auto" and self._config.prefix_cache and self._machine.gpu:
            cache = max(min(_BESIDE_EXPERTS - self._processes, self._room - experts), 0)
        parts = {"experts": experts, "processes": self._processes, "prefix cache": cache, "CPU device": cpu_device}
        return HostPlan(self._machine.topology.available_memory, gpu_only, cache, parts)

    def _room_of_nodes(self) -> dict[int | None, int]:
        """In experts. A slice is bound to its node, and cannot spill to another."""
        widths = Counter[int | None]()
        for pool, width in zip(self._cores.pools, self._cores.widths, strict=True):
            widths[pool.node] += width
        nodes, per_channel = self._machine.topology.nodes, self._shape.expert_bytes // self._shape.inter
        return {
            node.id: int(NODE_FILL * node.memory) // (widths[node.id] * per_channel)
            for node in nodes
            if widths[node.id] and len(nodes) > 1
        }

    def _too_small(self, what: str, size: int) -> ConfigError:
        can_fit = self._asked_cache and self._usable >= size
        remedy = self.cache_remedy() if can_fit else "Free some, or raise the container's limit or --ram."
        need = f"{(size + self._asked_cache) / GB:.1f} GB of RAM{' with --cache-ram' * bool(self._asked_cache)}"
        return ConfigError(f"{what} need {need}, and {self._usable / GB:.1f} GB can be used. {remedy}")
