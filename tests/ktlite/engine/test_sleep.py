"""Sleep and waking. On the CPU, memory that a GPU would hand back is overwritten with NaN."""

import gc
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from ktlite.engine.runner.memory import GpuMemory
from ktlite.engine.sleep import Sleeper
from ktlite.errors import KtliteError
from tests.checkpoints import random_ids
from tests.ktlite.engine import test_expert_tiers
from tests.ktlite.engine.harness import largest_error, running
from tests.ktlite.engine.test_expert_tiers import SHORT, assert_golden
from tests.ktlite.engine.test_speculating import Settled
from tests.ktlite.models.qwen3_5.checkpoints import write_qwen

THREE_TIERS = SHORT | {"dispatch": "doorbell", "cache_ram": 0.05}
tiny = test_expert_tiers.tiny
golden = test_expert_tiers.golden


class SpoiltMemory:
    def __init__(self, lasting):
        self._lasting = lasting
        self.is_taken = False

    def release(self):
        for tensor in self._lasting:
            tensor.untyped_storage().fill_(0xFF)

    def take_back(self):
        if self.is_taken:
            raise KtliteError("It needs more memory.")


@contextmanager
def sleepy(folder, device="cpu", **settings):
    with running(folder, device=device, **settings) as harness:
        runner = harness.engine.runner
        memory = (GpuMemory if device == "cuda" else SpoiltMemory)(runner.lasting_tensors)
        reload = runner.reload
        runner.reload = lambda: (reload(), harness._record())  # its decoder and prefiller are new
        try:
            yield harness, Sleeper(harness.engine, memory, None), memory
        finally:
            gc.unfreeze()


def put_to_sleep(sleeper):
    sleeper.order_sleep("sleep")
    sleeper.sleep_if_due(is_busy=False)
    assert sleeper.is_asleep and [output.finish for output in sleeper.take_outputs()] == ["stop"]


@pytest.fixture(scope="module")
def three_tiers(tiny):
    with sleepy(tiny, **THREE_TIERS) as parts:
        yield parts


def prove_a_sleep(harness, sleeper, golden, while_asleep):
    ids, expected = golden
    harness.logits_of(ids[:140], 134)
    before = harness.engine.status()
    experts = harness.engine.runner.experts
    assert before.promotions and (experts.host.homes[experts.slots.placement.occupants[0]] < 0).any()
    put_to_sleep(sleeper)
    while_asleep()
    assert not harness.engine.has_work and not harness.engine.rest() and harness.engine.status() == before

    assert sleeper.wake_for("request") and not sleeper.is_asleep
    name = harness.follow(ids[:146], 140)
    harness.run()
    assert harness.cached(name) == 128
    assert largest_error(harness.logits(name), expected[128:146]) < 1e-4
    assert_golden(harness, golden, 12, 6)


def test_the_logits_and_the_cached_prompt_outlast_a_sleep(three_tiers, golden):
    harness, sleeper, _ = three_tiers
    model = weakref.ref(harness.engine.runner.decoder._model)

    def while_asleep():
        assert model() is None

    prove_a_sleep(harness, sleeper, golden, while_asleep)


def test_a_wake_that_fails_can_be_tried_again(three_tiers, golden, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    harness, sleeper, memory = three_tiers
    put_to_sleep(sleeper)
    memory.is_taken = True
    assert not sleeper.wake_for("first")
    memory.is_taken = False
    with monkeypatch.context() as patches:
        patches.setattr("ktlite.engine.runner.runner.Decoder", run_out)
        sleeper.order_wake("second")
    first, second = sleeper.take_outputs()
    assert first.unavailable and "cannot wake. It needs more memory." in first.error
    assert second.unavailable and "GPU's memory" in second.error and sleeper.is_asleep
    assert sleeper.wake_for("third")
    assert_golden(harness, golden, 12, 6)


def test_a_draft_head_and_look_up_tables_outlast_a_sleep(shared_data):
    folder = shared_data / "deepseek-v4.1/tiny-dspark"
    prompt = load_file(folder / "expected.safetensors")["input_ids"].tolist()[:12]
    with sleepy(folder, speculate="dspark", dispatch="doorbell") as (harness, sleeper, _):
        harness.engine.speculation.policy = Settled(2)
        reply = harness.generate(prompt, 4)
        drafted = harness.engine.status().drafted_tokens
        head = weakref.ref(harness.engine.runner.drafting.head)
        put_to_sleep(sleeper)
        assert head() is None and sleeper.wake_for("request")
        assert harness.generate(prompt, 4) == reply
        assert harness.engine.status().drafted_tokens == 2 * drafted > 0


def test_a_running_state_resumes_after_a_sleep(tmp_path):
    ids = random_ids(134)
    with sleepy(write_qwen(tmp_path), cache_ram=0.05) as (harness, sleeper, _):
        before = harness.logits_of(ids, 131)
        put_to_sleep(sleeper)
        assert sleeper.wake_for("request")
        after = harness.logits_of(ids, 131)
        assert len(after) == 6 and largest_error(after, before[128:]) < 1e-4


def test_a_sleep_waits_for_the_requests_in_progress_and_a_wake_calls_it_off():
    sleeper = Sleeper(None, None, None)
    sleeper.order_sleep("sleep")
    sleeper.sleep_if_due(is_busy=True)
    assert not sleeper.is_asleep and not sleeper.take_outputs()
    sleeper.order_wake("wake")
    sleeper.sleep_if_due(is_busy=False)
    assert [(output.id, output.finish) for output in sleeper.take_outputs()] == [("sleep", "error"), ("wake", "stop")]
    assert not sleeper.is_asleep


def test_idle_time_counts_from_the_last_work(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("ktlite.engine.sleep.time", clock)
    now = 0
    sleeper = Sleeper(None, None, idle_seconds=60)
    for now, is_busy, is_asleep in ((100, True, False), (159, False, False), (160, False, True)):  # noqa: B007
        sleeper.sleep_if_due(is_busy)
        assert sleeper.is_asleep == is_asleep
    assert sleeper.wake_for("request")
    sleeper.sleep_if_due(is_busy=False)
    assert not sleeper.is_asleep


@pytest.mark.gpu
def test_a_gpu_gets_its_memory_back(tiny, golden):
    gc.collect()
    torch.cuda.empty_cache()
    others = torch.cuda.memory_reserved()  # what earlier tests have left
    with sleepy(tiny, "cuda", **THREE_TIERS, cache_tokens="256K") as (harness, sleeper, _):

        def while_asleep():
            print(f"Reserved: {awake} bytes awake, {torch.cuda.memory_reserved() - others} asleep")
            assert harness.engine.runner.state.pages.untyped_storage().nbytes() == 0
            assert awake > 190 << 20 and torch.cuda.memory_reserved() - others <= 24 << 20

        awake = torch.cuda.memory_reserved() - others
        prove_a_sleep(harness, sleeper, golden, while_asleep)
        assert harness.engine.runner.decoder._graphs._captured

        put_to_sleep(sleeper)
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(torch.cuda, "mem_get_info", lambda: (1 << 20, 1 << 36))
            assert not sleeper.wake_for("request")
        assert "0.0 GB is free" in sleeper.take_outputs()[0].error
        assert sleeper.wake_for("request")
        assert_golden(harness, golden)
        put_to_sleep(sleeper)  # and it closes while asleep
