"""The host's memory: a place for each expert that has room, and little else."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.family.experts import ExpertShape
from ktlite.plan.cores import NODE_FILL, Cores
from ktlite.plan.machine import GB, Machine

_BESIDE_EXPERTS = 6 * 10**9  # by default, the processes and the prefix cache stay within this
_IDLE_SHARE = 0.5  # of the RAM that nothing else needs, what the prefix cache may grow into
_SYSTEM_SHARE = 0.03  # of the RAM is never planned: page tables, and the file cache that loading reads through
# Resident sizes of the server with the scheduler, and of a pool.
_PROCESSES_WITH_GPU = 2800 << 20
_PROCESSES_WITHOUT_GPU = 800 << 20
_POOL_PROCESS = 200 << 20
_READ_BUFFERS = 32  # experts' worth, in the threads that read from the files
_SLOTS_A_SPARE = 8
_CPU_DEVICE_SHARE = 0.05  # of the free RAM, what the CPU device's context may take from experts that have no room


class Places(NamedTuple):
    """Of one size class."""

    kept: int  # that hold an expert
    spare: int  # for the victims of the promotions that are under way


class HotSlots(NamedTuple):
    per_layer: int  # as in --gpu-experts
    of_classes: Sequence[int]


@dataclass(frozen=True)
class HostPlan:
    budget: int
    ram_experts: int
    places: tuple[Places, ...]
    class_gpu_only: tuple[int, ...]  # of each size class, how many hot experts have no copy here
    class_on_disk: tuple[int, ...]  # and how many are only in the files
    cache_ram: int
    idle_cache_ram: int  # the part of that which it has only because the RAM is idle
    parts: dict[str, int]  # bytes

    @property
    def gpu_only(self) -> int:
        return sum(self.class_gpu_only)

    @property
    def on_disk(self) -> int:
        return sum(self.class_on_disk)

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class HostSizes:
    def __init__(
        self,
        shape: ExpertShape,
        config: Config,
        machine: Machine,
        cores: Cores,
        mailbox_tokens: int,
        weights: dict[str, int],
    ) -> None:
        """`weights` has the bytes of the model's other parts that lie in RAM."""
        self._shape = shape
        self._config = config
        self._machine = machine
        self._cores = cores
        mailbox = (1 + len(cores.pools)) * mailbox_tokens * shape.hidden * 4
        processes = _PROCESSES_WITH_GPU if machine.gpu else _PROCESSES_WITHOUT_GPU
        self._processes = processes + len(cores.pools) * _POOL_PROCESS + mailbox
        self._asked_cache = 0 if config.cache_ram == "auto" or not config.prefix_cache else int(config.cache_ram * GB)
        self._sizes_cache = config.cache_ram == "auto" and config.prefix_cache and machine.gpu is not None
        self._usual_cache = max(_BESIDE_EXPERTS - self._processes, 0) if self._sizes_cache else 0
        self._usable = int(machine.topology.available_memory * (1 - _SYSTEM_SHARE))
        self._weights = {part: size for part, size in weights.items() if size}
        self._fixed = self._processes + sum(weights.values())
        self._room = self._usable - self._fixed - self._asked_cache  # for experts, and for a CPU device
        if self._room < 0:
            raise self._too_small("ktlite's processes", self._fixed)

    def left_for_cpu_device(self, hot: HotSlots, least: int) -> int:
        """Its slots are RAM too, so their experts can do without a second copy. It cannot run in under `least`."""
        asked = self._config.ram_experts
        cold = self._shape.per_layer - hot.per_layer
        left = self._room - self._bytes(cold if asked == "auto" else asked, hot)
        if left >= least:
            return left
        fewest = self._bytes(0, hot)
        left = self._room - fewest
        if left <= 0:
            raise self._too_small("One layer's experts and the processes", fewest + least + self._fixed)
        return min(left, least + int(_CPU_DEVICE_SHARE * (left - least)))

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

    def plan(self, hot: HotSlots, cpu_device: int = 0) -> HostPlan:
        ram_experts = self._choose_ram_experts(hot, cpu_device)
        if self._config.ram_experts == "auto":
            ram_experts = self._with_room_for_cache(ram_experts, hot)
        places = self._places(ram_experts, hot)
        lacking = [each.count - kept for each, (kept, _) in zip(self._shape.classes, places, strict=True)]
        gpu_only = tuple(map(min, lacking, hot.of_classes))
        on_disk = self._on_disk(places, hot)
        taken = self._bytes(ram_experts, hot)
        cache = self._asked_cache or max(min(self._usual_cache, self._room - taken), 0)
        experts = self._store_bytes(places)
        parts = {
            "experts": experts,
            "reading experts": taken - experts,
            "processes": self._processes,
            "prefix cache": cache,
            "CPU device": cpu_device,
            **self._weights,
        }
        budget = self._machine.topology.available_memory
        return HostPlan(budget, ram_experts, places, gpu_only, on_disk, cache, 0, parts)

    def with_idle_ram(self, plan: HostPlan, most_cache: int) -> HostPlan:
        """Once all else is planned. The cache takes that RAM only as it fills."""
        if not self._sizes_cache:
            return plan
        idle = max(min(int(_IDLE_SHARE * (self._usable - plan.total)), most_cache - plan.cache_ram), 0)
        cache = plan.cache_ram + idle
        return replace(plan, cache_ram=cache, idle_cache_ram=idle, parts=plan.parts | {"prefix cache": cache})

    def _with_room_for_cache(self, ram_experts: int, hot: HotSlots) -> int:
        """Where some hot experts lack a second copy anyway, a few more do without. None goes to the drive for it."""
        if ram_experts == self._shape.per_layer:
            return ram_experts
        while ram_experts and self._room - self._bytes(ram_experts, hot) < self._usual_cache:
            if any(self._on_disk(self._places(ram_experts - 1, hot), hot)):
                break
            ram_experts -= 1
        return ram_experts

    def _choose_ram_experts(self, hot: HotSlots, cpu_device: int) -> int:
        per_layer = self._shape.per_layer
        asked = self._config.ram_experts
        if asked != "auto" and asked > per_layer:
            raise ConfigError(f"--ram-experts {asked} is more than the {per_layer} that a layer has.")
        rooms = self._room_of_nodes()

        def fits(ram_experts: int) -> bool:
            on_nodes = self._store_bytes(self._places(ram_experts, hot)) <= min(rooms.values(), default=math.inf)
            return on_nodes and self._bytes(ram_experts, hot) <= self._room - cpu_device

        if asked != "auto" and fits(asked):
            return asked
        most = next(filter(fits, range(per_layer, -1, -1)), None)
        if most is None:
            least = self._bytes(0, hot) + cpu_device
            if least <= self._room:
                raise ConfigError(f"{self.why_short()} That is too little for even one layer's experts. Free some.")
            raise self._too_small("One layer's experts and the processes", least + self._fixed)
        if asked != "auto":
            problem = f"--ram-experts {asked} needs {self._bytes(asked, hot) / GB:.1f} GB of RAM, which is not free."
            raise ConfigError(" ".join(filter(None, (problem, self.why_short(), f"--ram-experts {most} would fit."))))
        return most

    def _places(self, ram_experts: int, hot: HotSlots) -> tuple[Places, ...]:
        """Each size class gets that many for each of its layers, and what it needs beyond those to work."""
        shape = self._shape
        config = self._config
        classes = []
        for each, slots in zip(shape.classes, hot.of_classes, strict=True):
            cold = each.count - slots
            spare = 0
            if cold and config.placement == "dynamic":
                spare = min(math.ceil(slots / _SLOTS_A_SPARE), config.promotion.uploads_per_step)
            least = min(shape.per_layer + spare, cold)  # a whole layer at once, beside those being promoted
            if ram_experts + hot.per_layer >= shape.per_layer:
                least = cold  # settings that add up to a layer spare the drive, although some slots are for staging
            kept = max(sum(min(ram_experts, shape.layer_counts[layer]) for layer in each.layers), least)
            classes.append(Places(kept, spare) if kept + spare < each.count else Places(each.count, 0))
        return tuple(classes)

    def _on_disk(self, places: Sequence[Places], hot: HotSlots) -> tuple[int, ...]:
        classes = zip(self._shape.classes, places, hot.of_classes, strict=True)
        return tuple(max(each.count - own.kept - slots, 0) for each, own, slots in classes)

    def _store_bytes(self, places: Sequence[Places]) -> int:
        return self._shape.bytes_of([kept + spare for kept, spare in places])

    def _bytes(self, ram_experts: int, hot: HotSlots) -> int:
        places = self._places(ram_experts, hot)
        buffers = _READ_BUFFERS * self._shape.mean_bytes if any(self._on_disk(places, hot)) else 0
        return self._store_bytes(places) + buffers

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
