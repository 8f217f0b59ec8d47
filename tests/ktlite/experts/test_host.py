import os
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from cpu_experts.tiers import Tier
from cpu_experts.topology import PoolSpec
from ktlite.checkpoint import open_checkpoint
from ktlite.config import load_config
from ktlite.engine.assembly import describe_model
from ktlite.engine.machine import choose_device, read_machine
from ktlite.errors import ConfigError
from ktlite.experts.host import HostExperts
from ktlite.family.contract import PRECISIONS, ExpertShape
from ktlite.plan import make_plan
from ktlite.plan.machine import GB
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import DEVICES, largest_error, running


def ram_that_leaves_out(experts, folder, settings):
    """Found by bisection, as the most `--ram` under which that many experts have no host copy."""
    model, low, high = describe_model(open_checkpoint(folder), load_config()), 0.0, 8.0
    while (high - low) * GB > 1024:
        config = load_config(**settings, ram=(low + high) / 2)
        machine = read_machine(config, choose_device(config.device))
        try:
            short = make_plan(model, PRECISIONS["reference"], config, machine).host.gpu_only >= experts
        except ConfigError:
            short = True
        low, high = (config.ram, high) if short else (low, config.ram)
    return low


@pytest.mark.parametrize("device", DEVICES)
def test_experts_without_a_host_copy_give_the_right_logits_and_keep_their_slots(v4_folder, device):
    settings = {
        "device": device,
        "precision": "reference",
        "gpu_experts": 5,
        "pcie_share": 0.5,
        "max_model_len": 256,
        "max_num_seqs": 1,
        "pools": [{"threads": 1, "share": 3}, {"threads": 1, "share": 5}],
        "promotion": {"half_life": 2, "margin": 0},
    }
    ids = random_ids(90)
    with running(v4_folder, **settings, ram=ram_that_leaves_out(9, v4_folder, settings)) as harness:
        host, slots = harness.engine.runner.experts.host, harness.engine.runner.experts.slots
        logits = harness.logits_of(ids, 60)
        assert host.store.count == 36 - 9 and slots.promotions > 5
        assert sorted(slots.table.cpu().numpy().reshape(-1)[host.homes < 0]) == list(range(9))
    with running(v4_folder, gpu_experts=0) as from_the_store_alone:
        assert largest_error(logits, from_the_store_alone.logits_of(ids)) < 1e-4


@pytest.fixture
def host(tmp_path):
    shape, pools = ExpertShape(1, 4, 2, 64, 64, 10.0), [PoolSpec(None, (min(os.sched_getaffinity(0)),))]
    with closing(HostExperts(shape, (64,), pools, Tier.PORTABLE, 4, tmp_path, huge_pages=False, in_process=True)) as it:
        it.pools.wait_ready()
        yield it


@pytest.mark.parametrize(("granted", "cost"), [(0, "without CUDA graphs"), (1, "all misses to the pools"), (2, None)])
def test_denied_pinning_is_one_warning_with_its_cost(host, monkeypatch, caplog, granted, cost):
    pinned, threads = [], set()

    def register(address, size, flags):
        threads.add(threading.current_thread())
        return 2 if len(pinned) == granted else pinned.append(address) or 0

    runtime = SimpleNamespace(
        cudaHostRegister=register, cudaHostUnregister=pinned.remove, cudaGetErrorString=lambda error: "out of memory"
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    for name in ("current_device", "set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *device: 0)
    host.pin()
    assert (host.mailbox_pinned, host.pinned) == (granted > 0, granted > 1)
    assert [cost in message and "out of memory" in message for message in caplog.messages] == [True] * bool(cost)
    assert threading.current_thread() not in threads
    host.close()
    assert pinned == []


@pytest.mark.gpu
def test_a_real_refusal_does_not_fail_the_next_kernel(host):
    runtime, address = torch.cuda.cudart(), host.store.memory.ctypes.data
    assert not int(runtime.cudaHostRegister(address, 4096, 0))  # CUDA refuses to pin a page twice
    host.pin()
    assert host.mailbox_pinned and not host.pinned
    assert torch.ones(4, device="cuda").sum().item() == 4
    runtime.cudaHostUnregister(address)
