"""Prefill gives the same logits however it is cut, and keeps nobody waiting."""

import logging

import numpy as np
import pytest

from tests.checkpoints import random_ids
from tests.ktlite.engine.small_models import Model, assert_logits, cold_logits, computed, endings, resume

LAYERS = 12


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return Model.write("granite", "cpu", tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


def test_logits_depend_on_neither_chunks_nor_tiles_nor_the_plan(model):
    text = random_ids(333)
    with model.running(prefill_chunk=512, pcie_share=0) as harness:
        cold = cold_logits(harness, text)
        for tile in (128, 47):
            harness.engine.runner.prefiller.tile_tokens = tile
            resume(harness, text, 330, cold=cold, cache_salt=str(tile), cache_marks=[128])
            assert resume(harness, text[:200], cold=cold, cache_salt=str(tile)) == 128
    for chunk, share, hot in [(131, 1, 0), (17, "auto", 4)]:
        with model.running(prefill_chunk=chunk, pcie_share=share, gpu_experts=hot) as harness:
            resume(harness, text, 330, cold=cold)
            assert resume(harness, text, cold=cold) == 256


def test_more_uploads_than_the_staging_slots_hold(tmp_path):
    model, text = Model.write("granite", "cpu", tmp_path, num_local_experts=48), random_ids(100)
    with model.running(pcie_share=0) as harness:
        cold = cold_logits(harness, text)
    for share in (0.7, 1):
        with model.running(pcie_share=share) as harness:
            resume(harness, text, 97, cold=cold)


def test_a_long_prompt_a_short_one_and_a_stream_do_not_disturb_each_other(cpu_model):
    texts = [random_ids(length, seed=length) for length in (30, 700, 60, 9)]
    with cpu_model.running(prefill_chunk=300) as harness:
        colds = [cold_logits(harness, text) for text in texts]
        names = []
        for text, prefilled in zip(texts, (5, 695, 55, 4), strict=True):
            names.append(harness.follow(text, prefilled))
            for _ in range(4):
                harness.step()
        harness.run()
        for name, cold in zip(names, colds, strict=True):
            assert_logits(harness, name, cold)


def test_a_stream_gets_tokens_inside_a_long_chunk(deep_model):
    with deep_model.running(prefill_chunk=512) as harness:
        stream = harness.add([5, 6], 100)
        harness.run(until=lambda: harness.tokens(stream))
        long, arrivals = harness.add(random_ids(1000)), []
        while not harness.tokens(long):
            harness.step()
            arrivals.append(len(harness.tokens(stream)))
    assert not endings(harness, stream)
    assert np.bincount(arrivals).max() <= LAYERS // 2  # the most steps for which the stream stood still


def test_a_short_request_overtakes_a_chunk_under_way(deep_model):
    with deep_model.running(prefill_chunk=512) as harness:
        long = harness.add(random_ids(1000))
        harness.step()
        short = harness.add(random_ids(20, seed=1))
        harness.run(until=lambda: endings(harness, short))
        assert computed(harness, long) == 0
        assert not harness.outputs[long]


def test_short_requests_do_not_starve_a_long_one(deep_model):
    with deep_model.running(prefill_chunk=128) as harness:
        long = harness.add(random_ids(200))
        for _ in range(15 * LAYERS):
            if harness.engine.status().waiting < 2:
                harness.add([7, 8])
            harness.step()
        assert endings(harness, long) == ["length"]


def test_an_abort_takes_effect_within_one_layer(deep_model):
    with deep_model.running(prefill_chunk=512) as harness:
        name = harness.add(random_ids(1000))
        for _ in range(3):
            harness.step()
        harness.engine.abort(name)
        harness.step()
        assert not harness.engine.has_work
        assert (harness.engine.status().cache_usage, harness.outputs[name]) == (0, [])


def test_an_abort_takes_effect_within_one_decode_step(quickest_model):
    with quickest_model.running() as harness:
        name = harness.add([5, 6], 100)
        harness.run(until=lambda: len(harness.tokens(name)) == 3)
        harness.engine.abort(name)
        harness.step()
        assert not harness.engine.has_work
        assert (len(harness.tokens(name)), endings(harness, name)) == (3, [])


def test_an_abort_leaves_the_rest_of_a_batch_alone(cpu_model):
    text = random_ids(150)
    with cpu_model.running() as harness:
        cold = cold_logits(harness, text)
        dropped, kept = harness.add(random_ids(140, seed=1), 5), harness.follow(text, 145)
        harness.step()
        for name in (dropped, dropped, "unknown"):
            harness.engine.abort(name)
        newcomer = harness.follow(text[:20], 15)
        harness.run()
    assert not harness.outputs[dropped]
    for name in (kept, newcomer):
        assert_logits(harness, name, cold)


def test_the_log_follows_a_long_prefill(deep_model, caplog):
    caplog.set_level(logging.INFO, "ktlite.engine")
    with deep_model.running(prefill_chunk=64) as harness:
        harness.generate(random_ids(700), 1)
    done = [record.args[1] for record in caplog.records if "prefilled %d of" in record.msg]
    assert len(done) >= 2
    assert done == sorted(set(done))


def test_a_prompt_warms_the_counts_as_decoding_it_would(cpu_model):
    text = random_ids(40)

    def scores(prefilled):
        with cpu_model.running(prefill_chunk=16) as harness:
            placement = harness.engine.runner.experts.slots.placement
            placement.scores[:] = 0
            resume(harness, text, prefilled)
            return placement.scores

    decoded = scores(1)
    assert decoded.min() < decoded.max() / 2
    assert scores(len(text)) == pytest.approx(decoded, rel=1e-4)
