import os
import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cpu_experts.tiers import Tier
from cpu_experts.topology import PoolSpec
from ktlite.experts import pinning
from ktlite.experts.host import HostExperts
from ktlite.tools.synthetic.experts import random_expert
from tests.checkpoints import random_ids, transformers_logits
from tests.cpu_experts.reference import ALL_MXFP4
from tests.ktlite.engine.harness import DEVICES, largest_error, running
from tests.ktlite.experts.shapes import mxfp4_shape


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Its store is four pieces long."""
    monkeypatch.setattr(pinning, "PIECE_BYTES", 1 << 19)
    monkeypatch.setattr("ktlite.experts.host._SMALL_PINNED_BYTES", 0)
    shape, pools = mxfp4_shape(1, 16, 2, 256, 256, 10.0), [PoolSpec(None, (min(os.sched_getaffinity(0)),))]
    with closing(
        HostExperts(shape, (256,), pools, Tier.PORTABLE, 4, tmp_path, huge_pages=False, in_process=True)
    ) as it:
        it.fill(lambda layer, expert: random_expert(ALL_MXFP4, 256, 256, np.random.default_rng(expert)), 1)
        it.pools.wait_ready()
        yield it


@pytest.mark.parametrize(
    ("granted", "cache_ram", "kept", "warning"),
    [(0, 0, 0, "without CUDA graphs"), (4, 0, 4, "Only 75%"), (4, 1000, 3, "Only 50%"), (5, 1000, 5, None)],
)
def test_what_can_be_pinned_stays_pinned(host, monkeypatch, caplog, granted, cache_ram, kept, warning):
    """The mailbox is the first piece."""
    pinned, threads = [], set()

    def register(address, size, flags):
        assert size <= pinning.PIECE_BYTES
        threads.add(threading.current_thread())
        return 2 if len(pinned) == granted else pinned.append(address) or 0

    runtime = SimpleNamespace(
        cudaHostRegister=register, cudaHostUnregister=pinned.remove, cudaGetErrorString=lambda error: "out of memory"
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(pinning, "_device_address", lambda piece: piece.ctypes.data)
    for name in ("current_device", "set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *device: 0)
    host.pin(cache_ram)
    assert (len(pinned), host.mailbox_pinned, host.fetchable) == (kept, granted > 0, warning is None)
    assert [warning in message and "out of memory" in message for message in caplog.messages] == [True] * bool(warning)
    assert threading.current_thread() not in threads
    host.close()
    assert pinned == []


@pytest.mark.parametrize("device", DEVICES)
def test_an_upload_may_cross_from_one_piece_to_the_next(host, device):
    if device == "cuda":
        host.pin()
        assert host.fetchable
    slots = torch.zeros(16, host.shape.mean_bytes, dtype=torch.uint8, device=device)
    for expert, slot in enumerate(slots):
        host.upload(expert, slot)
    assert slots.cpu().numpy().tobytes() == host.store.region(0).tobytes()


@pytest.mark.gpu
def test_a_real_refusal_does_not_fail_the_next_kernel(host):
    runtime, address = torch.cuda.cudart(), host.store.memory.ctypes.data
    assert not int(runtime.cudaHostRegister(address, 4096, 0))  # CUDA refuses to pin a page twice
    host.pin()
    assert host.mailbox_pinned and not host.store_pinned
    assert torch.ones(4, device="cuda").sum().item() == 4
    runtime.cudaHostUnregister(address)


@pytest.mark.gpu
@pytest.mark.parametrize("headroom", [None, 2 << 20])
def test_a_store_in_many_pieces_of_which_some_are_not_pinned(v4_folder, monkeypatch, headroom):
    monkeypatch.setattr(pinning, "PIECE_BYTES", 1 << 20)
    pin = HostExperts.pin

    def pin_all_but_the_last_piece(host, cache_ram):
        last = host.store.memory[-4096:].ctypes.data
        assert not int(torch.cuda.cudart().cudaHostRegister(last, 4096, 0))
        pin(host, headroom - (256 << 20))
        torch.cuda.cudart().cudaHostUnregister(last)

    if headroom:
        monkeypatch.setattr(HostExperts, "pin", pin_all_but_the_last_piece)
    ids = random_ids(200)
    with running(v4_folder, device="cuda", gpu_experts=4, pcie_share=0.5, promotion={"margin": 0}) as harness:
        logits = harness.logits_of(ids, 60)
        experts = harness.engine.runner.experts
        assert experts.slots.promotions > 5 and experts.host.fetchable == (not headroom)
    assert largest_error(logits, transformers_logits(v4_folder, ids)) < 1e-4
