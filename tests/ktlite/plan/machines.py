"""Made-up machines."""

from cpu_experts.tiers import Tier
from cpu_experts.topology import Core, Node, Topology
from ktlite.plan.machine import GB, Gpu, Machine


def machine(gpu=None, ram=256, nodes=1, cores=16, *, node_ram=None, efficient=0, gpu_node=None, cpu_limit=None):
    """Each node has `cores`, of which the last `efficient` are slow. Core n's second thread is 1000 + n."""
    sizes = node_ram or [ram / nodes] * nodes
    each = [
        Node(node, int(size * GB), tuple(_core(node * cores + n, n >= cores - efficient) for n in range(cores)))
        for node, size in enumerate(sizes)
    ]
    topology = Topology(tuple(each), int(sum(sizes) * GB), cpu_limit)
    return Machine(topology, tuple(Tier), Gpu("card", int(gpu * GB), gpu_node) if gpu else None)


def _core(number, efficient):
    return Core((number,), True) if efficient else Core((number, 1000 + number))
