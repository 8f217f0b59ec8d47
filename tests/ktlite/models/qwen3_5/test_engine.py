"""Qwen3.5 against transformers, whatever is taken back, set aside or resumed on the way. One engine serves them all."""

from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch

from ktlite.engine.speculation.drafters import LookupDrafter
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import DEVICES, Harness, largest_error
from tests.ktlite.engine.small_models import Model, computed
from tests.ktlite.engine.test_speculating import Eager, Oracle, Settled, head_of, speculate
from tests.ktlite.models.deepseek_v4.test_drafts import drafts_after
from tests.ktlite.models.qwen3_5.checkpoints import Reference, write_qwen

TEXT = random_ids(300)


@dataclass
class Qwen:
    harness: Harness
    reference: Reference

    def assert_right(self, name, ids):
        """Every position that the request computed."""
        self.harness.run()
        first = self.harness.cached(name)
        assert self.harness.outputs[name][-1].finish in ("length", "stop")
        logits = self.harness.logits(name)[: len(ids) - first]
        assert len(logits) == len(ids) - first
        assert largest_error(logits, self.reference.logits(ids)[first:]) < 1e-4
        return first

    def follow(self, ids, prefilled, **fields):
        """Returns how many tokens came from the cache."""
        return self.assert_right(self.harness.follow(ids, prefilled, **fields), ids)


@pytest.fixture(scope="module", params=DEVICES)
def started(request, tmp_path_factory):
    model = Model("qwen", request.param, write_qwen(tmp_path_factory.mktemp("qwen")))
    with model.running(pages=8, speculate="auto") as harness:
        yield Qwen(harness, Reference(model.folder))


@pytest.fixture
def qwen(started):
    """Its lanes are full of NaN, and it makes no drafts until it is told to."""
    started.harness.reset()
    state = started.harness.engine.runner.state
    for memory in (*state._rings.values(), *state._running.values()):
        memory.view(torch.uint8).fill_(0xFF if memory.is_floating_point() else 1)
    speculate(started.harness)
    return started


@pytest.mark.parametrize(("chunk", "prefilled"), [(512, 300), (37, 262), (5, 23), (512, 1)])
def test_prefill_in_any_chunks_and_decode(qwen, chunk, prefilled):
    qwen.harness.cut_chunks(chunk)
    assert qwen.follow(TEXT[: prefilled + 30], prefilled) == 0


def test_a_batch_of_three_is_padded_and_its_lanes_are_used_again(qwen):
    texts = [random_ids(length + 20, seed) for seed, length in enumerate((1, 70, 9, 3, 1, 17))]
    for batch in texts[:3], texts[3:]:
        names = [qwen.harness.follow(text, len(text) - 20) for text in batch]
        for name, text in zip(names, batch, strict=True):
            qwen.assert_right(name, text)


def test_hits_on_a_prompt_and_on_a_reply(qwen):
    assert qwen.follow(TEXT[:262], 240) == 0
    assert qwen.follow(TEXT[:140] + random_ids(20, 1), 150) == 128
    # The reply's snapshot has pending tokens. A long run follows it, then a short one, then a single token.
    assert [qwen.follow(TEXT[: length + 12], length) for length in (280, 260, 257)] == [256] * 3
    assert qwen.follow(TEXT[:256], 256) == 128


@pytest.mark.parametrize("period", [1, 4, 1000])
def test_drafts_then_plain_steps_then_a_hit(qwen, period):
    """Every `period`th draft is wrong. They cross the page's end, where the snapshot is taken."""
    speculation = speculate(qwen.harness, Oracle([TEXT], lambda at: at % period == 0))
    name = qwen.harness.follow(TEXT[:160], 105)
    qwen.harness.run(until=lambda: computed(qwen.harness, name) > 135)
    speculation.drafter = None
    qwen.assert_right(name, TEXT[:160])
    assert speculation.drafted >= 25
    assert speculation.accepted == pytest.approx(32 * (1 - 1 / min(period, 6)), abs=4)
    assert qwen.follow(TEXT[:150], 131) == 128


@pytest.mark.parametrize("drafts", ["head", "ahead", "lookup"])
def test_replies_and_hits_with_real_drafters(qwen, drafts):
    harness = qwen.harness
    drafter = LookupDrafter() if drafts == "lookup" else head_of(harness, ahead=drafts == "ahead")
    speculation = speculate(harness, drafter, Settled(3) if drafts == "ahead" else Eager())
    prompts = [random_ids(40, seed) * 3 for seed in (1, 2)]
    forced = {"forced": prompts[0][:20]} if drafts == "lookup" else {}
    names = [harness.add(prompts[0], 20, **forced), harness.add(prompts[1], 20)]
    for name, prompt in zip(names, prompts, strict=True):
        harness.run()
        text = prompt + harness.tokens(name)
        qwen.assert_right(name, text[:-1])
        assert qwen.follow(text, 135) == 128
    assert speculation.drafted > 10


def test_a_step_queued_past_a_stop_does_not_reach_the_snapshot(qwen):
    name = qwen.harness.add(TEXT[:110], forced=[*TEXT[110:128], 1, 5, 5], stop_tokens=[1])
    qwen.assert_right(name, TEXT[:128])
    assert qwen.follow(TEXT[:140], 129) == 128


@pytest.mark.parametrize("with_drafts", [False, True])
def test_steps_that_a_pool_failed_are_replayed(qwen, with_drafts):
    """Every fourth step, and the one queued behind it, computes nonsense."""
    speculate(qwen.harness, Oracle([TEXT], lambda at: at % 3 == 0) if with_drafts else None)
    decoder = qwen.harness.engine.runner.decoder
    start, finish, steps, failed = decoder.start, decoder.finish, [], []

    def spoilt_start(feeds, *options):
        fails = len(steps) % 4 == 3 or any(step is failed[-1] for step in steps[-1:] if failed)
        steps.append(start([feed._replace(ids=[7] * len(feed.ids)) if fails else feed for feed in feeds], *options))
        if fails and not failed:
            failed.append(steps[-1])
        return steps[-1]

    def spoilt_finish(forward):
        stands = finish(forward) and not (failed and failed[0] is forward)
        if not stands:
            failed.clear()
        return stands

    with patch.multiple(decoder, start=spoilt_start, finish=spoilt_finish):
        qwen.follow(TEXT[:150], 110)
    assert len(steps) > (15 if with_drafts else 60)
    assert qwen.follow(TEXT[:140], 130) == 128


def test_a_sequence_that_is_set_aside_resumes(qwen, caplog):
    caplog.set_level("INFO")
    texts = [random_ids(length, seed) for seed, length in enumerate((262, 270, 268))]
    names = [qwen.harness.follow(text, 245) for text in texts]
    for name, text in zip(names, texts, strict=True):
        qwen.assert_right(name, text)
    assert "set aside" in caplog.text


def test_a_prefill_that_runs_out_of_memory_starts_again(qwen):
    qwen.follow(TEXT[:130], 130)
    model = qwen.harness.engine.runner.prefiller._model
    last_layer, errors = model.layers[-1], [torch.OutOfMemoryError()]

    def fails_once(*arguments):
        if errors:
            raise errors.pop()
        return last_layer(*arguments)

    with patch.object(model, "layers", [*model.layers[:-1], fails_once]):
        assert qwen.follow(TEXT, 290) == 128
    assert not errors


def test_the_next_user_turn_resumes_where_the_tool_loop_began(qwen):
    qwen.follow(TEXT[:270], 270, cache_turn=140)
    assert qwen.follow(TEXT[:140] + random_ids(130, 1), 265) == 128


def test_the_mtp_head_is_the_publishers_also_after_a_hit_with_another_continuation(qwen):
    other = TEXT[:128] + random_ids(10, 1)
    for text, positions, cached in [(TEXT, [0, 1, 5], 0), (TEXT, [124, 126, 127, 130], 0), (other, [128, 133], 128)]:
        speculate(qwen.harness, head_of(qwen.harness))
        results = drafts_after(qwen.harness, text[: positions[-1] + 4], positions, positions[0] + 1)
        assert qwen.harness.cached(qwen.harness._names[-1]) == cached
        for position, (tokens, log_odds, logits) in zip(positions, results, strict=True):
            expected = qwen.reference.draft_logits(text[: position + 2], 3)
            assert largest_error(logits, expected) < 1e-4
            assert tokens.tolist() == expected.argmax(1).tolist()
            assert log_odds == pytest.approx(expected.softmax(1).amax(1).logit().numpy(), abs=1e-3)


def test_the_mtp_head_forgets_its_rejected_drafts(qwen):
    harness = qwen.harness
    speculate(harness, head_of(harness))
    name = harness.follow(TEXT[:140], 120)
    harness.run()
    speculate(harness, head_of(harness))
    ((_, _, logits),) = drafts_after(harness, TEXT[:134], [130], 131)
    assert (harness.cached(name), harness.cached("r1")) == (0, 128)
    assert largest_error(logits, qwen.reference.draft_logits(TEXT[:132], 3)) < 1e-4


def test_drafts_beyond_a_sequences_pages_spoil_no_other_page(qwen):
    qwen.follow(TEXT[:260], 260)
    pages = qwen.harness.engine.runner.state.pages
    cached = list(qwen.harness.engine.scheduler.cache._residency.pages.published)
    before = pages[cached].clone()
    speculate(qwen.harness, head_of(qwen.harness))
    qwen.follow(random_ids(130, 1), 124)
    assert len(cached) == 2
    assert torch.equal(pages[cached], before)
