"""The engine against the plain reference, on random checkpoints whose short prefill skips most of a prompt."""

import pytest
import torch

from ktlite.engine.scheduler import chunking
from ktlite.family.contract import Numerics
from ktlite.plan.machine import GB
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import DEVICES, SharedEngine, largest_error, median_error, running
from tests.ktlite.models.deepseek_v4.test_drafts import drafts_after
from tests.ktlite.models.deepseek_v41.checkpoints import DSPARK, TEXT, write_v41
from tests.ktlite.models.deepseek_v41.plain import Plain, RoundedPlain

IDS = random_ids(660)
WINDOW = TEXT["sliding_window"]
SETTINGS = {"speculate": "auto", "prefill_chunk": 1024, "pcie_share": 0.5, "gpu_experts": 3}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("v41"), **DSPARK)


@pytest.fixture(scope="module")
def plain(folder):
    return Plain(folder)


@pytest.fixture(scope="module")
def expected(plain):
    return plain.logits(IDS)


@pytest.fixture(scope="module")
def shared_engine():
    with SharedEngine() as engine:
        yield engine


@pytest.fixture
def harness(shared_engine, folder, device):
    return shared_engine(running, folder, device=device, **SETTINGS)


def follow(harness, expected, prefilled, ids=IDS, **fields):
    """Prefill so many tokens, decode a few more, prove the logits, and give how many tokens came from the cache."""
    name = harness.follow(ids[: prefilled + 3], prefilled, **fields)
    harness.run()
    assert largest_error(harness.logits(name), expected[prefilled - 1 : prefilled + 3]) < 1e-4
    return harness.cached(name)


def tokens_by_layer(harness, monkeypatch):
    """Counts the tokens that pass each layer's experts in prefill."""
    counts = [0] * TEXT["num_hidden_layers"]
    placement = harness.engine.runner.experts.slots.placement

    def count(used, ages):
        counts[used[0, 0] // TEXT["n_routed_experts"]] += len(ages)

    monkeypatch.setattr(placement, "warm", count)
    return counts


def test_a_scored_prompt_has_every_logit(harness, expected):
    harness.cut_chunks(171)
    assert largest_error(harness.logits_of(IDS[:400], 395, prompt_logprobs=True), expected[:400]) < 1e-4


@pytest.mark.parametrize("chunk", [1024, 301, 33])
def test_late_layers_run_only_on_the_tokens_that_the_last_one_needs(harness, expected, chunk, monkeypatch):
    harness.cut_chunks(chunk)
    counts = tokens_by_layer(harness, monkeypatch)
    follow(harness, expected, 333, use_cache=False)
    assert counts == [333, 333, 333, 2 * WINDOW - 1, WINDOW, 1]


def test_prompts_that_share_a_batch(harness, expected):
    names = {length: harness.follow(IDS[: length + 2], length, use_cache=False) for length in (1, 30, 201, 400)}
    harness.run()
    for length, name in names.items():
        assert largest_error(harness.logits(name), expected[length - 1 : length + 2]) < 1e-4


@pytest.mark.parametrize("chunk", [1024, 101])
def test_hits_at_a_prompts_end_and_inside_it(harness, plain, expected, chunk, monkeypatch):
    """Chunks of 101 end just before the snapshots at 128 and 512, and so must prepare for them."""
    monkeypatch.setattr(chunking, "SNAPSHOT_INTERVAL", 512)
    monkeypatch.setattr(chunking, "_REPLAYS_APART", 1)
    harness.cut_chunks(chunk)
    assert follow(harness, expected, 650, cache_marks=[130]) == 0
    hits = [follow(harness, expected, length) for length in (129, 130, 513, 560, 641, 656)]
    assert hits == [128, 128, 512, 512, 640, 640]


def test_drafts_after_a_short_prefill_a_hit_and_decode(harness, plain, expected, head_keeps_up):
    for positions in ([0, 2], [270, 272], [256]):
        results = drafts_after(harness, IDS[: positions[-1] + 4], positions, positions[0] + 1)
        for position, (tokens, confidence, logits) in zip(positions, results, strict=True):
            want_tokens, want_logits, want_confidence = plain.drafts(position, IDS[position + 1])
            assert tokens.tolist() == want_tokens
            assert largest_error(logits, want_logits) < 1e-4
            # No norm comes before it, so it is a sum of terms in the tens.
            assert confidence == pytest.approx(want_confidence.numpy(), abs=1e-3)
    assert harness.cached("r2") == 256
    del harness.engine.speculation.drafter.may_propose


def test_only_experts_that_exist_take_room(harness):
    experts = harness.engine.runner.experts
    assert sum(map(len, experts.host.store.places)) == 6 * 7 + 2 * 5
    assert (experts.host.homes[experts.slots.placement.occupants[0]] >= 0).all()


def test_nan_in_a_skipped_token_keeps_its_pages_out_of_the_cache(harness, expected, monkeypatch):
    vocabulary = harness.engine.runner.prefiller._model._vocabulary
    embed = vocabulary.embed
    harness.cut_chunks(256)
    with monkeypatch.context() as patch:
        patch.setattr(vocabulary, "embed", lambda ids: embed(ids).masked_fill((ids == 0)[:, None], torch.nan))
        name = harness.add([0, *IDS[1:600]])
        harness.run(until=lambda: any(each.computed for each in harness.engine.scheduler.running))
    assert "NaN" in harness.outputs[name][-1].error


def test_hits_from_ram_and_from_the_folder(shared_engine, folder, expected, device, tmp_path):
    """Without a draft head, prompt look-up checks drafts, and takes the wrong ones back."""
    shared_engine.close()
    settings = SETTINGS | {"device": device, "speculate": "lookup", "cache_dir": str(tmp_path)}
    with running(folder, **settings, cache_ram=(20 << 20) / GB) as harness:
        follow(harness, expected, 300)
        harness.flush_device()
        assert follow(harness, expected, 257) == 256
        repeating = [*IDS[:20], *IDS[:10], *IDS[40:45], *IDS[:20]]
        assert largest_error(harness.logits_of(repeating, 22), Plain(folder).logits(repeating)[21:]) < 1e-4
        assert harness.engine.status().accepted_tokens > 0
    with running(folder, **settings, cache_ram=0) as harness:
        assert follow(harness, expected, 290) == 256


def test_other_arrangements_of_layers(tmp_path):
    """The last owner pools pairs, nothing limits the later indexer, and the drafts choose more experts than layers."""
    layers = {"num_hidden_layers": 5, "compress_ratios": [1, 0, 2, 0, 2, 0], "candidate_source_layer_id": -1}
    sources = {"kv_source_layer_ids": [0, 2], "index_source_layer_ids": [0, 2, 4], "engram_layer_ids": [3]}
    drafts = {"dspark_target_layer_ids": [4], "dspark_num_experts_per_tok": 4}
    plain = Plain(write_v41(tmp_path, **DSPARK | layers | sources | drafts))
    expected = plain.logits(IDS[:160])
    with running(tmp_path, **SETTINGS | {"prefill_chunk": 51, "dispatch": "doorbell"}) as harness:
        follow(harness, expected, 151)
        ((_, _, logits),) = drafts_after(harness, IDS[:144], [140], 141)
        assert largest_error(logits, plain.drafts(140, IDS[141])[1]) < 1e-4


def test_the_packed_cache_errs_only_by_the_models_own_roundings(shared_engine, folder, expected):
    """Random weights magnify those, because they flip the indexers' choices. So `fast` cannot be judged here."""
    shared_engine.close()
    rounded = RoundedPlain(folder).logits(IDS[:60])
    with running(folder, Numerics(torch.float32, rounded_cache=True)) as harness:
        logits = harness.logits_of(IDS[:60], 50, prompt_logprobs=True)
    assert median_error(logits, rounded) < 0.05  # 2e-5, unless float32's own error flips a choice
    assert median_error(rounded, expected[:60]) > 0.1
