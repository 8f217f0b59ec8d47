import re
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from cpu_experts.formats import MXFP4, Q8_0
from cpu_experts.layout import ExpertFormats
from ktlite.config import load_config
from ktlite.engine.headers import describe_without_weights
from ktlite.errors import ConfigError
from ktlite.family.contract import PRECISIONS
from ktlite.plan import GB, make_plan
from tests.ktlite.checkpoint.hollow import write_from_config, write_from_manifest
from tests.ktlite.plan.machines import machine

CONFIGS = Path(__file__).parents[3] / "configs"
EXPERT = 13_369_344  # bytes, in Flash
EMBEDDING = 129_280 * 4096 * 2


def describe(folder):
    return describe_without_weights(load_config(model=str(folder), speculate="off"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda *size: describe(write_from_config(tmp_path_factory.mktemp("hollow"), *size)))


def plan_of(model, hardware, file=None, **settings):
    plan = make_plan(model, PRECISIONS["fast"], load_config(file, **settings), hardware)
    assert plan.device.total <= plan.device.budget
    assert plan.host.total <= hardware.topology.available_memory
    assert plan.host.gpu_only <= plan.device.hot_slots
    assert (plan.device.pages - 1) * 128 >= plan.device.max_model_len
    return plan


@pytest.mark.parametrize(("release", "gpu", "ram", "experts"), [("flash", 24, 192, 147.2e9), ("pro", 96, 1024, 822e9)])
def test_the_published_checkpoints(shared_data, tmp_path, release, gpu, ram, experts):
    real = describe(write_from_manifest(tmp_path, shared_data / "deepseek-v4" / release))
    plan = plan_of(real, machine(gpu, ram), max_model_len="128K")
    assert plan.device.gpu_experts >= 16 and plan.device.chunk >= 8192 and not plan.host.gpu_only
    assert plan.host.parts["experts"] == pytest.approx(experts, rel=1e-3)


@pytest.mark.parametrize("nodes", [1, 4, 8])
def test_flash_fills_a_small_card_and_takes_one_copy_and_six_gigabytes_beside_idle_ram(model, nodes):
    plan = plan_of(model("flash"), machine(24, 192, nodes))
    assert plan.device.max_model_len >= 131072
    assert plan.device.total > 24 * GB - 43 * EXPERT
    assert plan.host.parts["experts"] == 11008 * EXPERT
    assert plan.host.cache_ram > 0 and plan.host.total - plan.host.idle_cache_ram <= 11008 * EXPERT + EMBEDDING + 6e9


def test_the_embedding_leaves_its_room_to_hot_experts_unless_pinning_is_refused(model):
    card = machine(9)
    refused = replace(card, gpu=replace(card.gpu, reads_ram=False))
    in_ram, on_gpu = (plan_of(model("flash", 12), each, max_model_len="128K") for each in (card, refused))
    assert on_gpu.device.parts["dense weights"] - in_ram.device.parts["dense weights"] == EMBEDDING
    assert in_ram.host.parts["embedding"] == EMBEDDING and "embedding" not in on_gpu.host.parts
    assert in_ram.device.hot_slots - on_gpu.device.hot_slots > 0.7 * EMBEDDING / EXPERT
    assert "embedding" not in plan_of(model("flash", 12), machine(None)).host.parts


def test_where_ram_and_the_card_together_hold_the_experts_none_is_left_on_the_drive(model):
    plan = plan_of(model("flash"), machine(96, 128))
    assert 117 * GB < plan.host.parts["experts"] == (11008 - plan.host.gpu_only + 32) * EXPERT
    assert not plan.host.on_disk and not plan.notices and plan.host.cache_ram > 2 * GB


def test_a_large_card_holds_several_long_conversations_for_a_few_experts(model):
    settings = {"max_model_len": "256K", "max_num_seqs": 32}
    alone = plan_of(model("flash"), machine(96, 512), **settings, cache_tokens="256K").device
    several = plan_of(model("flash"), machine(96, 512), **settings).device
    assert alone.cache_tokens == 262144 and several.cache_tokens >= 8 * 111_000
    assert 0.94 * alone.hot_slots < several.hot_slots < alone.hot_slots


@pytest.mark.parametrize(("gpu", "ram"), [(16, 192), (24, 192), (32, 192), (48, 192), (96, 64), (160, 192)])
def test_no_expert_makes_way_on_a_small_card_beside_the_drive_or_where_all_fit(model, gpu, ram):
    alone = plan_of(model("flash"), machine(gpu, ram), max_model_len="256K", cache_tokens="256K")
    automatic = plan_of(model("flash"), machine(gpu, ram), max_model_len="256K")
    assert automatic.device.hot_slots == alone.device.hot_slots


@pytest.mark.parametrize(("tokens", "context"), [(2 << 20, 1 << 20), (65536, 65536), (1000, 1000)])
def test_cache_tokens_are_met_and_bound_the_context(model, tokens, context):
    device = plan_of(model("flash"), machine(32), cache_tokens=tokens).device
    assert tokens <= device.cache_tokens < tokens + 128 and device.max_model_len == context


def test_the_ram_tier_grows_with_idle_ram_unless_it_is_set(model):
    sizes = [plan_of(model("flash"), machine(24, ram)).host.cache_ram / GB for ram in (148, 160, 512)]
    assert 2 < sizes[0] < 4 and 7 < sizes[1] < 10 and sizes[2] > 25
    assert plan_of(model("flash"), machine(24, 512), cache_ram=1).host.cache_ram == GB
    assert plan_of(model("flash"), machine(24, 512), prefix_cache=False).host.cache_ram == 0


def test_a_prefix_cache_that_is_off_takes_no_ram_from_the_experts(model):
    host = plan_of(model("flash"), machine(24, 192), prefix_cache=False, cache_ram=100).host
    assert (host.cache_ram, host.ram_experts, host.on_disk) == (0, 256, 0)


@pytest.mark.parametrize("nodes", [1, 2])
def test_flash_fits_a_small_card_and_64_gigabytes(model, nodes):
    plan = plan_of(model("flash"), machine(24, 64, nodes))
    ((kept, _),) = plan.host.places
    assert plan.host.parts["experts"] > 55 * GB and plan.device.max_model_len >= 131072
    assert plan.host.on_disk == 11008 - kept - plan.device.hot_slots
    assert "RAM is short" in plan.notices[0]


def test_v41_fits_with_the_drive(shared_data, tmp_path):
    real = describe(write_from_manifest(tmp_path, shared_data / "deepseek-v4.1/flash"))
    for gpu, ram in ((32, 192), (96, 128)):
        plan = plan_of(real, machine(gpu, ram))
        assert plan.host.on_disk and plan.host.parts["experts"] > 0.9 * ram * GB
        assert plan.device.max_model_len >= 131072


@pytest.mark.parametrize(
    ("hot", "asked", "places", "on_disk"),
    [(43, 85, (1020, 32), 1552), (128, 128, (1552, 32), 0), (43, 0, (288, 32), 2284), (0, 256, (3072, 0), 0)],
)
def test_ram_experts_are_places_for_each_layer(model, hot, asked, places, on_disk):
    plan = plan_of(model("flash", 12), machine(140), gpu_experts=hot, ram_experts=asked)
    assert (plan.host.places, plan.host.on_disk) == ((places,), on_disk)
    if on_disk:
        assert plan.notices[0].startswith(f"--ram-experts is {asked}, so {on_disk} of")


def test_without_a_gpu_the_experts_get_most_of_a_short_ram(model):
    plan = plan_of(model("flash"), machine(None, 64))
    assert plan.host.on_disk and plan.host.parts["experts"] > 40 * GB
    small = plan_of(model("flash", 2), machine(None, 256), ram_experts=64)
    assert (small.device.hot_slots, small.host.parts["experts"]) == (0, 256 * EXPERT)


def test_a_full_node_counts_as_short_ram(model):
    pools = [{"node": 0, "share": 1}, {"node": 1, "share": 1}]
    plan = plan_of(model("flash"), machine(96, node_ram=[64, 256]), pools=pools)
    assert 60 * GB < plan.host.parts["experts"] / 2 < 64 * GB


def test_a_busy_node_gets_no_more_than_it_has_free(model):
    idle = machine(96, 256, nodes=2)
    first, second = idle.topology.nodes
    busy = replace(idle, topology=replace(idle.topology, nodes=(replace(first, taken=88 * GB), second)))
    plan = plan_of(model("flash"), busy)
    assert plan.host.parts["experts"] * plan.cores.widths[0] / 2048 < 40 * GB
    even = [{"node": 0, "share": 1}, {"node": 1, "share": 1}]
    assert (
        "node 0 has only 40.0 GB free"
        in plan_of(model("flash"), replace(busy, gpu=machine(24).gpu), pools=even).notices[-1]
    )


@pytest.mark.parametrize(("gpu", "ram"), [(24, 5), (None, 12), (24, 2)])
def test_a_refusal_names_the_cgroups_limit(model, gpu, ram):
    hardware = machine(gpu, 512)
    limited = replace(hardware.topology, available_memory=ram * GB, memory_limit=(ram + 1) * GB)
    with pytest.raises(ConfigError, match=rf"cgroup.* {ram + 1}\.0 GB"):
        plan_of(model("flash"), replace(hardware, topology=limited))


def test_the_stores_page_tables_are_counted(model):
    assert plan_of(model("pro"), machine(96, 1024)).device.parts["page tables"] == pytest.approx(1.5 * GB, rel=0.01)


def test_size_classes_share_the_card_and_the_shortage_by_their_layers(model):
    mixed = copy(model("flash"))
    wide = ExpertFormats(MXFP4, MXFP4, Q8_0)
    mixed.experts = replace(mixed.experts, formats=mixed.experts.formats[:33] + (wide,) * 10)
    plan = plan_of(mixed, machine(96, 128))
    each = plan.device.gpu_experts
    assert plan.device.class_slots == (33 * each - 16, 10 * each)
    assert plan.device.parts["hot experts"] == (33 * each - 16) * EXPERT + (10 * each + 17) * EXPERT * 4 // 3
    narrow_out, wide_out = plan.host.class_gpu_only
    assert narrow_out / 33 == pytest.approx(wide_out / 10, abs=0.2)
    narrow, wide = 33 * 256 - narrow_out + 32, 2560 - wide_out + 32
    assert plan.host.parts["experts"] == narrow * EXPERT + wide * EXPERT * 4 // 3


@pytest.mark.parametrize(("asked", "hot", "staging"), [(0, 0, 16), (43, 500, 16), (128, 1520, 16), (256, 3072, 0)])
def test_gpu_experts_are_slots_for_each_layer(model, asked, hot, staging):
    device = plan_of(model("flash", 12), machine(140), gpu_experts=asked).device
    assert (device.hot_slots, device.staging_slots, device.chunk) == (hot, staging, 32768)


@pytest.mark.parametrize(
    ("hardware", "hot"),
    [(machine(None, 26), 256), (machine(None, 25), 0), (machine(None, 256, nodes=2), 0)],
    ids=["small model", "over an eighth of the RAM", "two pools"],
)
def test_without_a_gpu_all_experts_are_hot_or_none(model, hardware, hot):
    assert plan_of(model("flash", 1), hardware).device.gpu_experts == hot


def test_a_shorter_chunk_leaves_its_tokens_scratch(model):
    long, short = (plan_of(model("flash", 12), machine(24), prefill_chunk=chunk).device for chunk in (8192, 3840))
    assert long.parts["prefill"] - short.parts["prefill"] == (8192 - 3840) * long.scratch.per_token


def test_only_a_long_chunk_that_is_full_has_scratch_to_spare(model):
    scratch = plan_of(model("flash", 12), machine(96)).device.scratch
    assert scratch.spare(2048, 0) == 0
    assert scratch.spare(32768, 0) == 32768 * 6 * 2048 * 2 - 128 * 128 * (4096 + 2048) * 2


def test_a_million_tokens_on_a_small_budget(model):
    device = plan_of(model("flash", 12), machine(9), gpu_experts=10, max_model_len=1000200).device
    assert (device.hot_slots, device.max_model_len) == (120, 1000200) and device.chunk >= 2048


def test_the_most_experts_is_exactly_the_most(model):
    flash, card = model("flash"), machine(32)
    most = plan_of(flash, card, max_model_len="256K").device.most_gpu_experts
    assert plan_of(flash, card, max_model_len="256K", gpu_experts=most).device.gpu_experts == most
    with pytest.raises(ConfigError, match=f"--gpu-experts {most} would fit"):
        plan_of(flash, card, max_model_len="256K", gpu_experts=most + 1)


@pytest.mark.parametrize(
    ("hardware", "settings", "named"),
    [
        (machine(24), {"gpu_experts": 100}, "gpu_experts"),
        (machine(12), {"max_model_len": "1M"}, "max_model_len"),
        (machine(12), {"max_model_len": "1M", "gpu_experts": 8}, "max_model_len"),
        (machine(12), {"max_model_len": "64K", "prefill_chunk": "32K"}, "prefill_chunk"),
        (machine(24), {"cache_tokens": "8M", "max_model_len": "128K"}, "cache_tokens"),
        (machine(12), {"cache_tokens": "2M", "max_model_len": "1M"}, "max_model_len"),
        (machine(24), {"cache_tokens": "64K", "max_model_len": "128K"}, "cache_tokens"),
        (machine(24, 64), {"ram_experts": 200}, "ram_experts"),
        (machine(96, 192), {"cache_ram": 500}, "cache_ram"),
        (machine(24, 192), {"cache_ram": 182}, "cache_ram"),
    ],
)
def test_a_refusal_names_values_that_work(model, hardware, settings, named):
    with pytest.raises(ConfigError) as refusal:
        plan_of(model("flash"), hardware, **settings)
    remedy = str(refusal.value).rpartition(". ")[2]
    advised = {flag.replace("-", "_"): value for flag, value in re.findall(r"--([a-z-]+) (\d+(?:\.\d+)?)", remedy)}
    assert named in advised
    plan_of(model("flash"), hardware, **settings | advised)


@pytest.mark.parametrize(
    ("hardware", "settings", "message"),
    [
        (machine(8), {}, "the dense weights alone take 7.2 GB"),
        (machine(10), {"max_num_seqs": 64}, "or lower --max-num-seqs"),
        (machine(24, 6), {}, "One layer's experts and the processes need"),
        (machine(96), {"ram_experts": 257}, "the 256 that a layer has"),
        (machine(96), {"gpu_experts": 257}, "the 256 that a layer has"),
        (machine(96), {"max_model_len": "2M"}, "the model's own 1048576"),
    ],
)
def test_what_cannot_work(model, hardware, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan_of(model("flash"), hardware, **settings)


EXAMPLES = {
    "xeon-4-nodes-24gb": (machine(24, 192, nodes=4, cores=16, gpu_node=0), [14, 16, 16, 16]),
    "desktop-avx2-32gb": (machine(32, 192), [10]),
    "epyc-96gb": (machine(96, 128, cores=32), [30]),
    "dual-epyc-96gb": (machine(96, 1024, nodes=2, cores=48, gpu_node=0), [46, 48]),
    "no-gpu": (machine(None, 192, cores=4), [4]),
    "v41-24gb-384gb": (machine(24, 384, cores=32), [30]),
    "minimax-m2.5-96gb": (machine(96, 128, cores=32), [30]),
    "minimax-m3-96gb": (machine(96, 256, cores=32), [30]),
    "qwen-35b-12gb-32gb": (machine(24, 192, cores=8), [6]),
    "qwen-397b-96gb-256gb": (machine(96, 256, cores=32), [30]),
}


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.toml")), ids=lambda file: file.stem)
def test_each_example_suits_its_machine(model, file):
    hardware, threads = EXAMPLES[file.stem]
    plan = plan_of(model("flash"), hardware, file)
    assert [len(pool.cpus) for pool in plan.cores.pools] == threads
    assert len(set(plan.cores.widths)) == 1 and not plan.cores.notices
    assert bool(plan.cores.spare) == bool(plan.device.hot_slots) == bool(hardware.gpu)
