from dataclasses import replace

import pytest

from cpu_experts.tiers import Tier
from ktlite.config import load_config
from ktlite.errors import ConfigError
from ktlite.plan.cores import choose_cores, choose_tier, format_cpu_list
from tests.ktlite.experts.shapes import mxfp4_shape
from tests.ktlite.plan.machines import machine

FLASH = mxfp4_shape(43, 256, 6, 4096, 2048, 10.0)


def layout(hardware, **settings):
    return choose_cores(load_config(**settings), hardware, FLASH)


def cpus(cores):
    return [format_cpu_list(pool.cpus) for pool in cores.pools]


@pytest.mark.parametrize("nodes", [1, 2, 4, 8])
def test_by_default_each_node_gets_a_pool_of_physical_cores_and_the_scheduler_sits_near_the_gpu(nodes):
    cores = layout(machine(24, nodes=nodes, cores=8, gpu_node=nodes - 1))
    taken = [cpu for pool in cores.pools for cpu in pool.cpus]
    assert [pool.node for pool in cores.pools] == list(range(nodes))
    assert all(cpu // 8 == pool.node for pool in cores.pools for cpu in pool.cpus)
    assert len(set(taken)) == len(taken) == 8 * nodes - 2
    assert {cpu % 1000 // 8 for cpu in cores.spare} == {nodes - 1}
    assert not {cpu % 1000 for cpu in cores.spare} & set(taken)
    assert sum(cores.widths) == 2048 and not cores.notices


def test_the_scheduler_stays_near_the_gpu_when_other_nodes_have_free_cores_too():
    cores = layout(machine(24, nodes=2, cores=8, gpu_node=1), cpu_threads=4)
    assert {cpu % 1000 // 8 for cpu in cores.spare} == {1}


def test_a_node_without_memory_gets_no_pool():
    assert [pool.node for pool in layout(machine(24, node_ram=[128, 0, 128])).pools] == [0, 2]


def test_the_scheduler_keeps_a_performance_core():
    assert 0 in layout(machine(24, cores=24, efficient=16)).spare


def test_a_small_node_gets_the_slice_that_it_can_hold():
    assert layout(machine(24, node_ram=[48, 144])).widths == (512, 1536)


@pytest.mark.parametrize(
    ("gpu", "shares", "widths"),
    [
        (24, [14, 16], (896, 1152)),
        (None, [14, 16], (960, 1088)),
        (24, [1] * 9, (256,) + (224,) * 8),  # whole tiles would give some pools twice the others' work
    ],
)
def test_slices_are_whole_tiles_for_a_gpu_if_each_pool_can_have_two(gpu, shares, widths):
    assert layout(machine(gpu), pools=[{"share": share} for share in shares]).widths == widths


def test_a_quota_limits_the_threads_or_is_warned_of():
    assert len(layout(machine(24, cpu_limit=6)).pools[0].cpus) == 4
    assert "allows 6 cores" in layout(machine(24, cpu_limit=6), cpu_threads=12).notices[0]


def test_pools_that_share_a_node_divide_its_cores():
    cores = layout(machine(24), pools=[{"node": 0}, {"node": 0}, {"cores": "1-2"}, {"node": 0, "threads": 4}])
    assert cpus(cores) == ["7-10", "11-14", "1-2", "3-6"]
    assert not cores.notices


def test_cores_imply_their_node_and_shares_set_the_widths():
    pools = [{"cores": "0-3", "share": 3}, {"cores": "16-19,1016", "share": 1}]
    cores = layout(machine(24, nodes=2), pools=pools)
    assert [pool.node for pool in cores.pools] == [0, 1]
    assert cores.widths == (1536, 512)


@pytest.mark.parametrize(
    ("pools", "notice"),
    [([{"cores": "0-3"}, {"cores": "3-5"}], "share the cores 3"), ([{"node": 0, "cores": "15-17"}], "16-17 are not")],
)
def test_slow_layouts_are_announced(pools, notice):
    assert notice in layout(machine(24, nodes=2), pools=pools).notices[0]


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ([{"node": 5}], "node 5 does not exist; use node 0 or 2"),
        ([{"node": 1}], "node 1 has no memory"),
        ([{"cores": "40-50"}], "cores 0-47,1000-1047, not 48-50"),
        ([{"node": 0, "threads": 17}], "can be 16, not 17"),
        ([{"share": 0.5}, {}], "every pool a share"),
    ],
)
def test_impossible_pools(pools, message):
    with pytest.raises(ConfigError, match=message):
        layout(machine(24, node_ram=[128, 0, 128]), pools=pools)


def test_tiers():
    desktop = replace(machine(), tiers=(Tier.AVX2, Tier.PORTABLE))
    assert choose_tier(load_config(), desktop) == "avx2"
    assert choose_tier(load_config(precision="reference"), desktop) == "portable"
    with pytest.raises(ConfigError, match="Use avx2 or portable"):
        choose_tier(load_config(cpu_tier="avx512"), desktop)
