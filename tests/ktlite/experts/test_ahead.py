"""Experts that are uploaded during attention, in a whole engine."""

import weakref

import pytest
import torch

from gpu_attention.experts.products import grouped_experts_twin
from ktlite.experts.ahead import UploadsAhead
from tests.checkpoints import random_ids, transformers_logits
from tests.ktlite.engine.conftest import steady_clock  # noqa: F401
from tests.ktlite.engine.harness import DEVICES, largest_error
from tests.ktlite.engine.small_models import Model

LAYERS = 4
LONG = 560  # tokens, which give each of 48 experts 35 choices


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, tmp_path_factory):
    sizes = {"num_hidden_layers": LAYERS, "num_local_experts": 48, "tie_word_embeddings": False}
    model = Model.write("granite", request.param, tmp_path_factory.mktemp("ahead"), **sizes)
    with model.running(prefill_chunk=1024, pcie_share=0.8, promotion={"half_life": 2, "margin": 0}) as harness:
        yield model, harness


@pytest.fixture
def harness(engine, monkeypatch):
    monkeypatch.setattr("ktlite.engine.scheduler.chunking.SHORT_TOKENS", 64)
    model, harness = engine
    runner = harness.engine.runner
    if model.device == "cpu":  # which stands in for a GPU. Its own kernel knows only the hot and staging slots
        monkeypatch.setattr(runner.experts.host, "store_pinned", True)
        monkeypatch.setattr(runner._kernels, "grouped_experts", grouped_experts_twin)
    harness.reset()
    return harness


@pytest.fixture
def reads(monkeypatch):
    """A weak reference to the memory, for each layer that computed from it."""
    seen = []
    reading = UploadsAhead.reading
    monkeypatch.setattr(UploadsAhead, "reading", lambda self: seen.append(weakref.ref(self._memory)) or reading(self))
    return seen


def test_decode_promotion_and_a_short_prompt_between_the_layers_change_nothing(engine, harness, reads, monkeypatch):
    model, _ = engine
    experts = harness.engine.runner.experts
    if model.device == "cuda":  # late copies show up a missing wait
        upload = experts.host.upload
        monkeypatch.setattr(experts.host, "upload", lambda *arguments: (torch.cuda._sleep(10**6), upload(*arguments)))
    monkeypatch.setattr("ktlite.engine.engine._PREFILL_TURN_S", 0)
    monkeypatch.setattr("ktlite.engine.engine._DECODE_SHARE", 1)
    stream, long, short = texts = [random_ids(length, seed=length) for length in (40, LONG + 2, 50)]
    names = [harness.follow(stream, 3)]
    harness.run(until=lambda: harness.tokens(names[0]))
    names.append(harness.follow(long, LONG))
    harness.run(until=lambda: reads)
    promotions = experts.slots.promotions
    names.append(harness.follow(short, 48))
    harness.run(until=lambda: len(reads) == LAYERS)
    assert harness.tokens(names[2]) and experts.slots.promotions > promotions
    harness.run()

    assert len(reads) == LAYERS and reads[0]() is None
    for name, text in zip(names, texts, strict=True):
        assert largest_error(harness.logits(name), transformers_logits(model.folder, text)) < 1e-4


@pytest.mark.parametrize("spare_tokens", [0, 10])
def test_it_takes_only_the_scratch_memory_that_its_chunk_leaves_and_an_abort_frees_it(harness, reads, spare_tokens):
    harness.cut_chunks(LONG + spare_tokens)
    name = harness.add(random_ids(LONG))
    harness.step()
    assert len(reads) == (spare_tokens > 0)
    for memory in reads:
        assert memory().nbytes == harness.engine.runner.experts._spare_scratch(LONG, spare_tokens)
    harness.engine.abort(name)
    assert all(memory() is None for memory in reads)
