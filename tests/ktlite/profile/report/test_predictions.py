"""Against real runs of the engine, on a checkpoint whose routing has V4's skew and reuse."""

from pathlib import Path

import numpy as np
import pytest

from ktlite.experts.slots import Slots
from ktlite.profile.files import read_profile
from ktlite.profile.keeper import Keeper
from ktlite.profile.report.analysis import analyse
from ktlite.profile.report.page import render
from ktlite.profile.report.summary import as_text
from ktlite.tools.synthetic import write_checkpoint
from tests.ktlite.engine.harness import DEVICES, running
from tests.ktlite.engine.test_speculating import Settled

TOKENS = 140


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("synthetic"), layers=2, experts=64, pattern="repeating")


def run(folder, path, streams=1, policy=None, **settings):
    """Returns the report, and the hit rate by the engine's own counters."""
    with running(folder, profile=str(path), **settings) as harness:
        harness.engine.speculation.policy = policy or harness.engine.speculation.policy
        keeper = Keeper(harness.engine.first_profile())
        for stream in range(streams):
            harness.add(range(100 + 900 * stream, 108 + 900 * stream), 1 + TOKENS)
        harness.run()
        keeper.add(harness.engine.take_steps())
        keeper.close()
        status = harness.engine.status()
    return analyse(read_profile(path)), status.expert_hits / status.expert_uses


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("streams", [1, 3])
def test_the_predicted_hit_rate_is_within_three_points(folder, tmp_path, streams, device):
    runs = {size: run(folder, tmp_path / f"{size}", streams, gpu_experts=size, device=device) for size in (8, 16)}
    assert runs[16][1] > runs[8][1] + 0.1
    for size, other in ((8, 16), (16, 8)):
        report, hit_rate = runs[size]
        assert (report.decoding.tokens, report.decoding.hit_rate) == (streams * TOKENS, pytest.approx(hit_rate))
        predicted = {each.gpu_experts: each.hit_rate for each in report.decoding.predictions}
        assert predicted[other] == pytest.approx(runs[other][1], abs=0.03)


def promote_one_a_step(slots):
    """As on a link that is slow, or busy with other programs."""
    waiting = vars(slots).setdefault("waiting", [])
    if waiting:
        size_class, slot, _, newcomer = waiting.pop(0)
        slots._host.upload(newcomer, slots.classes[size_class].weights.memory[slot])
        slots._slot_of[newcomer] = slot
    for swap in slots.placement.swap([each.newcomer for each in waiting]):
        slots._slot_of[swap.victim] = -1
        slots.promotions += 1
        waiting.append(swap)


@pytest.mark.parametrize(
    ("device", "promote"),
    [("cpu", Slots.promote), ("cpu", promote_one_a_step), pytest.param("cuda", Slots.promote, marks=pytest.mark.gpu)],
)
def test_the_prediction_allows_for_a_draft_head_and_a_slow_link(tmp_path, monkeypatch, device, promote):
    monkeypatch.setattr(Slots, "promote", promote)
    folder = write_checkpoint(tmp_path / "model", layers=2, experts=64, pattern="repeating", draft="dspark")
    settings = {"policy": Settled(5), "speculate": "dspark", "pcie_share": 0.5, "device": device}
    runs = {size: run(folder, tmp_path / f"{size}", gpu_experts=size, **settings) for size in (16, 48)}
    assert runs[48][1] > runs[16][1] + 0.1
    for size, other in ((16, 48), (48, 16)):
        predicted = {each.gpu_experts: each.hit_rate for each in runs[size][0].decoding.predictions}
        assert predicted[other] == pytest.approx(runs[other][1], abs=0.03)


def test_the_next_start_places_experts_from_the_profile(folder, v4_folder, tmp_path):
    path, settings = tmp_path / "profile", {"gpu_experts": 8, "placement": "static"}
    first, blind = run(folder, path, **settings)
    second, informed = run(folder, path, **settings)
    best = np.sort(first.usage.counts, axis=None)[-16:].sum() / np.sum(first.usage.counts)
    assert informed == pytest.approx(best) and informed > 2 * blind
    assert second.usage.counts == (2 * np.array(first.usage.counts)).tolist()
    kept = path.read_bytes()
    with running(v4_folder, profile=str(path)) as another_model:
        beside = Path(another_model.engine.first_profile().path)
    assert beside.parent == path.parent and beside != path and path.read_bytes() == kept


def test_what_more_ram_would_buy(folder, tmp_path):
    report, _ = run(folder, tmp_path / "short", gpu_experts=8, ram_experts=32)
    decoding = report.decoding
    half, everything = decoding.ram_predictions
    assert half.more_bytes == pytest.approx(2 * (44 - 32) * report.shape.expert_bytes, rel=0.05)
    more, _ = run(folder, tmp_path / "more", gpu_experts=8, ram_experts=44)
    assert half.disk_share == pytest.approx(more.decoding.disk_share, abs=0.015)
    assert decoding.disk_share > half.disk_share > everything.disk_share == 0
    time = decoding.token_time
    assert time.gpu + time.pools + time.disk == pytest.approx(time.total, rel=0.05)
    assert everything.tokens_per_second == pytest.approx(1 / (1 / decoding.tokens_per_second - time.disk))
    assert "more RAM" in as_text(report) and "More RAM" in render(report)
