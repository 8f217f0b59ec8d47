"""What a machine offers, as plain data."""

from dataclasses import dataclass

from cpu_experts.tiers import Tier
from cpu_experts.topology import Topology

GB = 1 << 30
CUDA_RUNTIME = 640 << 20  # the context and the loaded kernels, which lie outside torch's allocator


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int  # bytes that we may use, CUDA's own included
    node: int | None = None
    reads_ram: bool = True  # false once the system has refused to pin memory for it


@dataclass(frozen=True)
class Machine:
    topology: Topology
    tiers: tuple[Tier, ...]  # the fastest first
    gpu: Gpu | None


@dataclass(frozen=True)
class Assumed:
    machine: Machine
    gpu_bandwidth: float  # bytes per second, nominal; 0 without a GPU
    assumptions: tuple[str, ...]
    cpu_known: bool = True  # false for a machine that is made up
