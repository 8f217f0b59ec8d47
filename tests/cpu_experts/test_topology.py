import os

import pytest

from cpu_experts.topology import Core, CpuPlan, Node, PoolSpec, Topology, parse_cpu_list, plan_cpus, read_topology

GIB = 1 << 30
MEMINFO = {"proc/meminfo": "MemTotal:  67108864 kB\nMemAvailable:  33554432 kB\n"}


def fake(root, files):
    for name, text in (MEMINFO | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def machine(nodes, cores, without_memory=(), cpu_limit=None):
    """With two hardware threads to a core."""
    each = [tuple(Core((cpu, cpu + 1000)) for cpu in range(n * cores, (n + 1) * cores)) for n in range(nodes)]
    return Topology(tuple(Node(n, GIB * (n not in without_memory), each[n]) for n in range(nodes)), GIB, cpu_limit)


def sizes(plan):
    return {pool.node: len(pool.cpus) for pool in plan.pools}


def test_reads_nodes_smt_efficiency_cores_and_masks(tmp_path):
    files = {"sys/devices/cpu_atom/cpus": "4-5\n", "proc/self/status": "Name:\tpython\nMems_allowed_list:\t0,2\n"}
    for node, cpus in enumerate(["0-3", "4-5", ""]):
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus + "\n"
        files[f"sys/devices/system/node/node{node}/meminfo"] = f"\nNode {node} MemTotal:   1048576 kB\n"
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3", "4", "5"]):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    nodes = Node(0, GIB, (Core((0, 2)), Core((3,)))), Node(1, 0, (Core((5,), True),)), Node(2, GIB, ())
    assert read_topology(fake(tmp_path, files), affinity=[0, 2, 3, 5]) == Topology(nodes, 32 * GIB)


def test_a_nodes_file_cache_counts_as_free(tmp_path):
    sizes = {"MemTotal": 16, "MemFree": 1, "MemUsed": 15, "Active(file)": 2, "Inactive(file)": 3, "Shmem": 6}
    meminfo = "".join(f"Node 0 {name}: {size << 20} kB\n" for name, size in sizes.items())
    files = {"sys/devices/system/node/node0/meminfo": meminfo, "sys/devices/system/node/node0/cpulist": "0"}
    assert read_topology(fake(tmp_path, files), affinity=[0]).nodes[0].available == 6 * GIB


def test_a_system_that_hides_its_topology(tmp_path):
    topology = read_topology(fake(tmp_path, {}), affinity=range(4))
    assert plan_cpus(topology, None, 1) == CpuPlan((PoolSpec(None, (1, 2, 3)),), (0,))


CGROUP_V2 = {
    "proc/self/cgroup": "0::/a/b\n",
    "sys/fs/cgroup/a/b/memory.max": "max\n",
    "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
    "sys/fs/cgroup/a/memory.max": f"{8 * GIB}\n",
    "sys/fs/cgroup/a/memory.current": f"{5 * GIB}\n",
    "sys/fs/cgroup/a/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
    "sys/fs/cgroup/a/cpu.max": "450000 100000\n",
}
CGROUP_V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{5 * GIB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "450000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [CGROUP_V2, CGROUP_V1_IN_A_CONTAINER])
def test_cgroup_limits(tmp_path, files):
    topology = read_topology(fake(tmp_path, files), affinity=range(16))
    assert (topology.available_memory, topology.memory_limit, topology.cpu_limit) == (6 * GIB, 8 * GIB, 4.5)
    assert sizes(plan_cpus(topology, None, 1)) == {None: 3}


def test_this_machine():
    topology = read_topology()
    assert {cpu for node in topology.nodes for core in node.cores for cpu in core.cpus} == os.sched_getaffinity(0)
    assert topology.available_memory > 0


@pytest.mark.parametrize("nodes", [1, 2, 4, 8])
def test_a_pool_for_each_node_and_the_reserve_near_the_gpu(nodes):
    near = nodes - 1
    plan = plan_cpus(machine(nodes, 8), None, 2, near)
    assert sizes(plan) == dict.fromkeys(range(nodes), 8) | {near: 6}
    assert all(cpu // 8 == pool.node for pool in plan.pools for cpu in pool.cpus)
    unused = set(range(8 * nodes)).difference(*(pool.cpus for pool in plan.pools))
    assert len(unused) == 2
    assert set(plan.spare) == unused | {cpu + 1000 for cpu in unused}


@pytest.mark.parametrize(
    ("topology", "threads", "want"),
    [
        (machine(2, 4, without_memory=[1]), None, {0: 4}),  # its cores are the reserve
        (machine(2, 2, without_memory=[0, 1]), None, {None: 2}),
        (machine(1, 1), None, {0: 1}),
        (machine(2, 2), None, {0: 1, 1: 1}),
        (machine(4, 8), 12, {0: 3, 1: 3, 2: 3, 3: 3}),
        (machine(4, 8), 2, {0: 1, 1: 1}),
        (machine(2, 8), 15, {0: 7, 1: 8}),
        (machine(2, 8, cpu_limit=0.5), None, {0: 1}),
    ],
)
def test_thread_counts(topology, threads, want):
    assert sizes(plan_cpus(topology, threads, reserve=2)) == want


def test_the_scheduler_gets_a_fast_core_and_a_small_pool_the_other_fast_ones():
    hybrid = Topology((Node(0, GIB, tuple(Core((cpu,), efficiency=cpu < 4) for cpu in range(7))),), GIB)
    assert plan_cpus(hybrid, None, 2).spare == (3, 4)
    assert plan_cpus(hybrid, 2, 2).pools == (PoolSpec(0, (5, 6)),)


@pytest.mark.parametrize("threads", [0, 9])
def test_impossible_thread_counts_are_refused(threads):
    with pytest.raises(ValueError, match="1 to 8 threads"):
        plan_cpus(machine(2, 4), threads, 0)


def test_cpu_lists():
    assert parse_cpu_list("0-2, 8,10-11\n") == (0, 1, 2, 8, 10, 11)
    for text in ("3-1", "a", "1-2-3", "-1"):
        with pytest.raises(ValueError, match="not a list of cores"):
            parse_cpu_list(text)
