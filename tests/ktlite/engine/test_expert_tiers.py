"""The whole engine with too little RAM for its experts."""

import errno
import os
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ktlite.checkpoint import open_checkpoint
from ktlite.experts import disk
from ktlite.experts.unpinned import UnpinnedCopier
from tests.checkpoints import random_ids, transformers_logits, write_granite
from tests.ktlite.checkpoint.editing import write_zeros
from tests.ktlite.engine.harness import DEVICES, largest_error, running
from tests.ktlite.engine.small_models import SMALLEST
from tests.ktlite.engine.test_speculating import Settled

EAGER = {"half_life": 2, "margin": 0}
CORES = sorted(os.sched_getaffinity(0))
TWO_POOLS = {
    "pools": [{"cores": str(CORES[-1]), "share": 1}, {"cores": str(CORES[0]), "share": 3}],
    "cpu_threads": None,
}
SHORT = {"gpu_experts": 2, "ram_experts": 3, "promotion": EAGER, "pcie_share": 0.5}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def tiny(shared_data):
    return shared_data / "deepseek-v4/tiny"


@pytest.fixture(scope="module")
def golden(tiny):
    """The ids, and the logits after each."""
    expected = load_file(tiny / "expected.safetensors")
    return expected["input_ids"].tolist(), expected["logits.f32"]


def assert_golden(harness, golden, length=60, prefilled=40):
    ids, expected = golden
    assert largest_error(harness.logits_of(ids[:length], prefilled, use_cache=False), expected[:length]) < 1e-4


@contextmanager
def reading(harness, before):
    """Calls `before(layer, expert)` in the reader's thread."""
    reader = harness.engine.runner.experts.slots.ram._disk
    read_expert = reader._read_expert
    reader._read_expert = lambda *expert: (before(*expert), read_expert(*expert))[1]
    try:
        yield
    finally:
        reader._read_expert = read_expert


def start_decoding(harness, ids):
    name = harness.follow(ids, 4, use_cache=False)
    harness.run(until=lambda: harness.tokens(name))
    return name


@pytest.mark.parametrize(
    "settings",
    [
        {"gpu_experts": 4, "ram_experts": 4, "dispatch": "doorbell", **TWO_POOLS},
        {"gpu_experts": 0, "ram_experts": 0, "dispatch": "zmq", "pcie_share": "auto"},
        pytest.param({"gpu_experts": 8, "ram_experts": 0}, marks=pytest.mark.gpu),
        pytest.param({"ram_experts": 1, "pcie_share": 1, **TWO_POOLS}, marks=pytest.mark.gpu),
        {"dispatch": "doorbell"},
    ],
    ids=["no second copies", "least", "all hot", "all fetched", "three tiers"],
)
def test_concurrent_requests_give_the_golden_logits(shared_engine, tiny, golden, device, settings):
    settings = SHORT | settings
    harness = shared_engine(running, tiny, device=device, **settings)
    ids, expected = golden
    names = [harness.follow(ids[:end], start, use_cache=False) for start, end in ((170, 200), (1, 50))]
    harness.add(random_ids(77), 30)
    harness.run()
    for name in names:
        logits = harness.logits(name)
        assert largest_error(logits, expected[: len(logits)]) < 1e-4

    status = harness.engine.status()
    experts = harness.engine.runner.experts
    needs_the_drive = settings["gpu_experts"] + settings["ram_experts"] < 8
    assert experts.host.store.count < experts.host.shape.count
    assert (status.disk_reads > 0, status.expert_disk_hits > 0, status.disk_seconds > 0) == (needs_the_drive,) * 3
    assert (status.expert_ram_hits > 0) == (settings["gpu_experts"] < 8)
    assert (status.promotions > 10) == (0 < settings["gpu_experts"] < 8)


@pytest.fixture
def short(shared_engine, tiny, device):
    return shared_engine(running, tiny, device=device, **SHORT | {"dispatch": "doorbell"})


def test_a_chunk_reads_no_expert_twice_and_a_short_turn_only_what_it_chose(short, golden):
    reads = Counter()
    chosen = set()
    placement = short.engine.runner.experts.slots.placement
    placement.warm = lambda used, ages: chosen.update(used.reshape(-1).tolist())
    try:
        with reading(short, lambda layer, expert: reads.update([8 * layer + expert])):
            short.generate(golden[0][:300], 1)
            assert set(reads.values()) == {1}
            reads.clear()
            chosen.clear()
            short.generate([7], 1)
            assert reads and reads.keys() <= chosen
    finally:
        del placement.warm


def test_a_drive_that_is_slower_than_the_deadline_is_waited_for(short, golden, caplog):
    ids, expected = golden
    delays = [4.5]
    name = start_decoding(short, ids[:20])
    with reading(short, lambda *expert: time.sleep(delays.pop() if delays else 0)):
        short.run()
    assert not delays and "deadline" not in caplog.text
    assert largest_error(short.logits(name), expected[:20]) < 1e-4


def test_a_drive_that_hangs_fails_the_request(short, tiny, golden, monkeypatch):
    monkeypatch.setattr(disk, "_SILENT_S", 0.5)
    is_back = threading.Event()
    monkeypatch.setattr("ktlite.checkpoint.stored._read_directly", lambda *arguments: is_back.wait() and None)
    name = short.add(golden[0][:40], use_cache=False)
    short.run()
    is_back.set()
    assert f"The drive that holds {tiny / 'model.safetensors'} has not answered" in short.outputs[name][-1].error
    monkeypatch.undo()
    assert_golden(short, golden)


@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_read_error_fails_the_requests_of_its_step_and_names_the_file(short, tiny, golden, monkeypatch, stage):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    ids, expected = golden
    failing = start_decoding(short, ids[:60]) if stage == "decode" else short.follow(ids[:60], 50, use_cache=False)
    with monkeypatch.context() as patches:
        patches.setattr("ktlite.checkpoint.stored._read_directly", fail)
        short.run()
    assert f"Cannot read {tiny / 'model.safetensors'}: Input/output error" in short.outputs[failing][-1].error
    assert [output.finish for output in short.outputs[failing]].count("error") == 1
    if stage == "decode":  # every token that it did get is right
        count = len(short.tokens(failing)) + 3
        assert largest_error(short.logits(failing)[:count], expected[:count]) < 1e-4
    assert_golden(short, golden)


def test_promotion_by_the_thread_that_an_unpinned_store_gets(short, golden, device):
    slots = short.engine.runner.experts.slots
    before = slots.promotions
    slots._copier = UnpinnedCopier(short.engine.runner.experts.host, torch.device(device))
    assert_golden(short, golden, 70)
    assert slots.promotions > before + 5


@pytest.fixture
def copy(tiny, tmp_path, shared_engine):
    shared_engine.close()
    shared_engine._start = None
    return shutil.copytree(tiny, tmp_path / "model", copy_function=shutil.copyfile)


def test_a_backup_a_pool_that_is_killed_in_mid_read_and_then_a_file_that_changes(copy, golden, device, caplog):
    ids, expected = golden
    with running(copy, device=device, **SHORT, dispatch="doorbell", in_process=False) as harness:
        os.link(copy / "model.safetensors", copy / "backup")
        harness.engine.runner.unload()  # as for a sleep, after which the dense weights are read again
        harness.engine.runner.reload()
        harness._record()
        victims = list(harness.engine.runner.experts.host.pools.pids)
        name = start_decoding(harness, ids[:30])
        with reading(harness, lambda *expert: victims and os.kill(victims.pop(), signal.SIGKILL)):
            harness.run()
        assert "starting another" in caplog.text
        assert largest_error(harness.logits(name), expected[:30]) < 1e-4

        name = start_decoding(harness, ids[:30])
        with (copy / "model.safetensors").open("r+b") as file:
            file.seek(open_checkpoint(copy).tensors["layers.1.ffn.experts.3.w1.weight"].offset)
            file.write(np.arange(64, dtype=np.uint8).tobytes())
        harness.run()
        assert f"{copy / 'model.safetensors'} changed" in harness.outputs[name][-1].error


def test_a_hole_that_the_start_did_not_read_fails_the_request_that_meets_it(copy, golden, monkeypatch):
    stored = open_checkpoint(copy).tensors["layers.1.ffn.experts.7.w2.weight"]
    write_zeros(stored.file, stored.offset + 100, 1500)
    monkeypatch.setattr("ktlite.engine.loading.check_kernels", lambda *arguments: None)  # they might choose it
    with running(copy, **SHORT) as harness:
        name = harness.add(golden[0])
        harness.run()
    assert f"{stored.file} is damaged or not fully downloaded: it has a hole" in harness.outputs[name][-1].error


def test_gguf_blocks_in_two_slices(shared_data, device):
    expected = load_file(shared_data / "gguf/expected-MXFP4_MOE.safetensors")
    with running(shared_data / "gguf/tiny-v4-MXFP4_MOE.gguf", device=device, **SHORT, **TWO_POOLS) as harness:
        assert_golden(harness, (expected["input_ids"].tolist(), expected["logits.f32"]), 50)
        assert harness.engine.status().expert_disk_hits > 0


def test_stacks_of_floats(granite_folder, device):
    ids = random_ids(50)
    with running(granite_folder, device=device, **SHORT | {"gpu_experts": 1, "ram_experts": 1}) as harness:
        assert_golden(harness, (ids, transformers_logits(granite_folder, ids)), 50)
        assert harness.engine.status().expert_disk_hits > 0


def test_short_ram_changes_no_bit_of_the_logits(tmp_path):
    """Sums of three or more show their order, and `fast` would soon turn a last bit into another reply."""
    folder = write_granite(tmp_path, **SMALLEST["granite"], num_local_experts=8, num_experts_per_tok=4)

    def logits(ram_experts):
        with running(folder, precision="fast", gpu_experts=0, ram_experts=ram_experts) as harness:
            return harness.logits_of(random_ids(40), 20)

    assert torch.equal(logits(2), logits(8))


def test_v41_with_a_draft_head_that_has_fewer_experts(shared_data, device):
    folder = shared_data / "deepseek-v4.1/tiny-dspark"
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"].tolist()[:44]
    settings = SHORT | {"gpu_experts": 1, "ram_experts": 1, "speculate": "dspark", "dispatch": "doorbell"}
    with running(folder, device=device, **settings) as harness:
        harness.engine.speculation.policy = Settled(2)
        greedy = harness.generate(ids[:30], 8)
        status = harness.engine.status()
        assert status.drafted_tokens > 0 and status.expert_disk_hits > 0
        harness.engine.speculation.drafter = None
        assert harness.generate(ids[:30], 8, use_cache=False) == greedy
        logits = harness.logits_of(ids, 30, use_cache=False)
        assert largest_error(logits, expected["logits.f32"][len(ids) - len(logits) : len(ids)]) < 1e-4
