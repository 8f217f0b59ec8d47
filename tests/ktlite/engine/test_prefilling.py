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


@pytest.fixture
def deep(shared_engine, deep_model):
    """The harness of a model with layers enough to see who gets a turn between them."""
    return shared_engine(deep_model.running, prefill_chunk=512)


@pytest.fixture
def harness(shared_engine, cpu_model):
    return shared_engine(cpu_model.running, prefill_chunk=300)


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


def test_a_long_prompt_a_short_one_and_a_stream_do_not_disturb_each_other(harness):
    texts = [random_ids(length, seed=length) for length in (30, 700, 60, 9)]
    colds = [cold_logits(harness, text) for text in texts]
    names = []
    for text, prefilled in zip(texts, (5, 695, 55, 4), strict=True):
        names.append(harness.follow(text, prefilled))
        for _ in range(4):
            harness.step()
    harness.run()
    for name, cold in zip(names, colds, strict=True):
        assert_logits(harness, name, cold)


def test_an_abort_leaves_the_rest_of_a_batch_alone(harness):
    text = random_ids(150)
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


def test_a_prompt_warms_the_counts_as_decoding_it_would(harness):
    text = random_ids(40)
    placement = harness.engine.runner.experts.slots.placement
    harness.cut_chunks(16)

    def scores(prefilled):
        placement.scores[:] = 0
        resume(harness, text, prefilled)
        return placement.scores.copy()

    decoded = scores(1)
    assert decoded.min() < decoded.max() / 2
    assert scores(len(text)) == pytest.approx(decoded, rel=1e-4)


def test_a_stream_gets_tokens_inside_a_long_chunk(deep):
    stream = deep.add([5, 6], 100)
    deep.run(until=lambda: deep.tokens(stream))
    long, arrivals = deep.add(random_ids(1000)), []
    while not deep.tokens(long):
        deep.step()
        arrivals.append(len(deep.tokens(stream)))
    assert not endings(deep, stream)
    assert np.bincount(arrivals).max() <= LAYERS // 2  # the most steps for which the stream stood still


def test_a_short_request_overtakes_a_chunk_under_way(deep):
    long = deep.add(random_ids(1000))
    deep.step()
    short = deep.add(random_ids(20, seed=1))
    deep.run(until=lambda: endings(deep, short))
    assert computed(deep, long) == 0
    assert not deep.outputs[long]


def test_short_requests_do_not_starve_a_long_one(deep):
    deep.cut_chunks(128)
    long = deep.add(random_ids(200))
    for _ in range(15 * LAYERS):
        if deep.engine.status().waiting < 2:
            deep.add([7, 8])
        deep.step()
    assert endings(deep, long) == ["length"]


def test_an_abort_takes_effect_within_one_layer(deep):
    name = deep.add(random_ids(1000))
    for _ in range(3):
        deep.step()
    deep.engine.abort(name)
    deep.step()
    assert not deep.engine.has_work
    assert (deep.engine.status().cache_usage, deep.outputs[name]) == (0, [])


def test_an_abort_takes_effect_within_one_decode_step(deep):
    name = deep.add([5, 6], 100)
    deep.run(until=lambda: len(deep.tokens(name)) == 3)
    deep.engine.abort(name)
    deep.step()
    assert not deep.engine.has_work
    assert (len(deep.tokens(name)), endings(deep, name)) == (3, [])


def test_the_log_follows_a_long_prefill(deep, caplog):
    caplog.set_level(logging.INFO, "ktlite.engine")
    deep.cut_chunks(64)
    deep.generate(random_ids(700), 1)
    done = [record.args[1] for record in caplog.records if "prefilled %d of" in record.msg]
    assert len(done) >= 2
    assert done == sorted(set(done))
