"""The machine that `ktlite plan` plans for: this one, or one that its user does not own yet."""

from dataclasses import replace
from itertools import count, islice

import torch

from cpu_experts.tiers import Tier
from cpu_experts.topology import Core, Node, Topology, parse_cpu_list
from ktlite.config import Config, Pool
from ktlite.engine.machine import choose_device, read_machine
from ktlite.errors import ConfigError
from ktlite.plan.machine import GB, Assumed, Gpu, Machine

_USUAL_CORES = 16  # of a node
_USUAL_GPU_BANDWIDTH = 1e12


def assume_machine(config: Config) -> Assumed:
    """`--gpu-memory` and `--ram` are taken at their word, whatever is installed or in use."""
    wants_gpu = config.gpu_memory is not None and config.device != "cpu"
    device = choose_device("cpu" if wants_gpu else config.device)
    machine = read_machine(config, device)
    assumptions = []
    cpu_known = True
    if wants_gpu:
        machine = replace(machine, gpu=Gpu("a GPU", int((config.gpu_memory or 0) * GB)))
        assumptions.append(f"a GPU with {config.gpu_memory:g} GB free")
    if config.gpu_bandwidth and not machine.gpu and config.device != "cpu":
        raise ConfigError("This machine has no GPU, so --gpu-bandwidth also needs the card's size, as --gpu-memory.")
    if config.ram is not None:
        ram = int(config.ram * GB)
        assumptions.append(f"{config.ram:g} GB of RAM free")
        # The kernel keeps a few percent of what is installed out of the nodes' totals.
        if ram <= 1.05 * sum(node.memory for node in machine.topology.nodes):
            idle = tuple(replace(node, taken=0) for node in machine.topology.nodes)
            topology = replace(machine.topology, nodes=idle, available_memory=ram, memory_limit=None)
            machine = replace(machine, topology=topology)
        else:
            machine = Machine(_made_up(config, ram), tuple(Tier), machine.gpu and replace(machine.gpu, node=None))
            cpu_known = False
            nodes = machine.topology.nodes
            cores = sum(len(node.cores) for node in nodes)
            assumptions.append(f"{cores} cores on {len(nodes)} NUMA node{'s' if len(nodes) > 1 else ''}")
    return Assumed(machine, _gpu_bandwidth(config) if machine.gpu else 0, tuple(assumptions), cpu_known)


def _gpu_bandwidth(config: Config) -> float:
    """As the settings say, or that of this machine's card, or a usual one."""
    if config.gpu_bandwidth:
        return config.gpu_bandwidth * 1e9
    index = int(config.device.partition(":")[2] or 0)
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        return _USUAL_GPU_BANDWIDTH
    card = torch.cuda.get_device_properties(index)
    # The clock is in kHz, with two transfers in each cycle, and the width in bits.
    return 2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8 or _USUAL_GPU_BANDWIDTH


def _made_up(config: Config, ram: int) -> Topology:
    """Just the nodes and cores that the config's pools ask for."""
    pools = config.pools or (Pool(threads=config.cpu_threads),)
    cpus: dict[int, set[int]] = {pool.node or 0: set() for pool in pools}
    named = {cpu for pool in pools for cpu in parse_cpu_list(pool.cores or "")}
    unnamed = (cpu for cpu in count() if cpu not in named)
    for pool in pools:
        cpus[pool.node or 0].update(parse_cpu_list(pool.cores or "") or islice(unnamed, pool.threads or _USUAL_CORES))
    nodes = [Node(node, ram // len(cpus), tuple(Core((cpu,)) for cpu in sorted(cpus[node]))) for node in sorted(cpus)]
    return Topology(tuple(nodes), ram)
