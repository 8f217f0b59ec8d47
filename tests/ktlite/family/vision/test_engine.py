"""Qwen3.5 and MiniMax-M3 with pictures against transformers, however a prompt is cut, cached or set aside."""

from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import pytest
import torch
import transformers
from msgspec.structs import replace

from ktlite.family.vision import encoder, weights
from tests.ktlite.engine.conftest import steady_clock  # noqa: F401
from tests.ktlite.engine.harness import Harness, SharedEngine, largest_error, median_error
from tests.ktlite.engine.small_models import Model, computed
from tests.ktlite.engine.test_speculating import Oracle, speculate
from tests.ktlite.family.vision.checkpoints import (
    M3Reference,
    Prompt,
    QwenReference,
    write_seeing_m3,
    write_seeing_qwen,
)

FAMILIES = {"qwen": (write_seeing_qwen, QwenReference), "m3": (write_seeing_m3, M3Reference)}
STARTS = [
    *(f"{family}-cpu" for family in FAMILIES),
    *(pytest.param(f"{family}-cuda", marks=pytest.mark.gpu) for family in FAMILIES),
]
# A wide picture, and a tall one that crosses the first page's end.
TWO_PICTURES = (9, (3, 7, 1), 70, (9, 5, 2))
SETTINGS = {"pages": 6, "speculate": "auto"}


@dataclass
class Seeing:
    harness: Harness
    reference: M3Reference | QwenReference
    encoded: list  # the pictures, in order

    def prompt(self, *parts):
        return Prompt.of(self.reference.side, *parts)

    def start(self, prompt, decoded, **fields):
        return self.harness.follow(prompt.ids, len(prompt.ids) - decoded, spans=prompt.spans, **fields)

    def assert_right(self, name, prompt):
        """Every position that the request computed. Returns how many came from the cache."""
        harness = self.harness
        harness.run()
        assert harness.outputs[name][-1].finish == "length", harness.outputs[name][-1].error
        first = harness.cached(name)
        assert (
            largest_error(harness.logits(name)[: len(prompt.ids) - first], self.reference.logits(prompt)[first:]) < 1e-4
        )
        return first

    def follow(self, prompt, decoded=3, **fields):
        return self.assert_right(self.start(prompt, decoded, **fields), prompt)


@pytest.fixture(scope="module", params=STARTS)
def written(request, tmp_path_factory):
    family, device = request.param.split("-")
    if family == "m3" and not hasattr(transformers, "MiniMaxM3SparseForConditionalGeneration"):
        pytest.skip("this transformers has no MiniMax-M3")
    write, reference = FAMILIES[family]
    folder = write(tmp_path_factory.mktemp(family))
    return Model(family, device, folder), reference(folder)


@pytest.fixture(scope="module")
def start(written):
    """Gives a `Seeing` whose engine has not seen any picture, and makes no drafts until it is told to."""
    model, reference = written
    counted = cache(count_encodings)

    def seeing(**settings):
        harness = shared(model.running, **SETTINGS | settings)
        harness.engine.runner.images._recent.clear()
        speculate(harness)
        counted(harness).clear()
        return Seeing(harness, reference, counted(harness))

    with SharedEngine() as shared:
        yield seeing


def count_encodings(harness):
    own = harness.engine.runner.images.encoder
    encode, encoded = own.encode, []
    own.encode = lambda picture: encoded.append(picture) or encode(picture)
    return encoded


@pytest.mark.parametrize(("chunk", "tile"), [(512, 512), (37, 512), (512, 20)])
def test_two_pictures_in_any_chunks_and_tiles(start, monkeypatch, chunk, tile):
    seeing = start()
    assert seeing.harness.engine.limits.can_see
    seeing.harness.cut_chunks(chunk)
    monkeypatch.setattr(seeing.harness.engine.runner.prefiller, "tile_tokens", tile)
    prompt = seeing.prompt(*TWO_PICTURES, 20)
    assert seeing.follow(prompt, 8, use_cache=chunk != 37) == 0
    assert seeing.encoded == [span.picture for span in prompt.spans]


def test_a_picture_in_pieces_lets_others_decode(start, monkeypatch):
    """It is the whole of its prompt. The running one has a strip."""
    monkeypatch.setattr(encoder, "PIECE_PATCHES", 7)
    monkeypatch.setattr(weights, "_SLICE_BYTES", 5000)
    seeing = start()
    harness = seeing.harness
    strip, picture = seeing.prompt(2, (1, 30, 3), 40), seeing.prompt((5, 6, 3), 2)
    running = seeing.start(strip, 38)
    harness.run(until=lambda: harness.tokens(running))
    name = seeing.start(picture, 2)
    harness.run(until=lambda: len(harness.engine.runner.images._recent) == 2)
    assert len(harness.tokens(running)) > 5
    seeing.assert_right(name, picture)
    seeing.assert_right(running, strip)


def test_the_cache_tells_pictures_apart_and_spares_their_encoding(start):
    seeing = start()
    recent = seeing.harness.engine.runner.images._recent
    assert seeing.follow(seeing.prompt(*TWO_PICTURES, 10)) == 0
    assert seeing.follow(seeing.prompt(*TWO_PICTURES, 120)) == 128  # inside the second picture
    assert len(seeing.encoded) == 2
    recent.clear()
    assert seeing.follow(seeing.prompt(*TWO_PICTURES, 125)) == 256
    assert len(seeing.encoded) == 2
    assert seeing.follow(seeing.prompt(*TWO_PICTURES[:3], (9, 5, 3), 12)) == 0
    seeing.encoded.clear()
    assert seeing.follow(seeing.prompt(*TWO_PICTURES, 12), cache_salt="another's") == 0
    assert len(seeing.encoded) == 2


def test_prompts_share_passes_and_lanes_are_used_again(start):
    seeing = start()
    with_pictures = [seeing.prompt(3, (2, 5, 1), 9), seeing.prompt(14), seeing.prompt(1, (4, 4, 2), 1, (4, 4, 3), 8)]
    for prompts in with_pictures, [seeing.prompt(length) for length in (9, 12, 20)]:
        names = [seeing.start(prompt, 6) for prompt in prompts]
        for name, prompt in zip(names, prompts, strict=True):
            seeing.assert_right(name, prompt)


def test_drafts_after_pictures_and_a_preemption(start):
    seeing = start()
    harness = seeing.harness
    prompt = seeing.prompt(*TWO_PICTURES, 40)
    speculation = speculate(harness, Oracle([prompt.ids], lambda at: at % 4 == 0))
    name = seeing.start(prompt, 35)
    harness.run(until=lambda: computed(harness, name) > 165)
    speculation.drain()
    harness.engine.scheduler._preempt(harness.engine.scheduler.running[0])
    harness.engine.runner.images._recent.clear()
    seeing.assert_right(name, prompt)
    assert speculation.accepted > 15
    assert seeing.encoded[2:] == [prompt.spans[1].picture]


def test_the_mtp_head_reads_pictures(start):
    seeing = start()
    engine = seeing.harness.engine
    drafting = engine.runner.drafting
    if drafting is None:
        pytest.skip("this family has no draft head")
    for text, cached in (10, 0), (14, 128):
        prompt = seeing.prompt(*TWO_PICTURES, text)
        name = seeing.harness.follow(prompt.ids + [0] * 4, len(prompt.ids) - 3, spans=prompt.spans)
        while computed(seeing.harness, name) < len(prompt.ids) - 1:
            seeing.harness.step()
            engine.speculation.drain()
        tokens, _ = drafting.start([(engine.scheduler.running[0].lane, len(prompt.ids) - 1, prompt.ids[-1])])()
        logits = drafting.head.draft(drafting.inputs.batch(drafting.inputs.ids[:3])).logits
        expected = seeing.reference.draft_logits(prompt, 3)
        assert largest_error(logits, expected) < 1e-4
        assert tokens[0].tolist() == expected.argmax(1).tolist()
        seeing.harness.run()
        assert seeing.harness.cached(name) == cached


def test_spans_that_do_not_fit_are_refused(start):
    seeing = start()
    ids, (first, second) = seeing.prompt(*TWO_PICTURES, 1)
    picture = first.picture
    misfits = [
        [second, first],
        [replace(first, length=20)],
        [replace(first, start=-1)],
        [replace(second, start=len(ids) - 44)],
        [replace(first, picture=replace(picture, pixels=picture.pixels[3:]))],
        [replace(first, picture=replace(picture, width=picture.width // 2, height=picture.height * 2))],
    ]
    names = [seeing.harness.add(ids, spans=spans) for spans in misfits]
    seeing.harness.run()
    assert all(seeing.harness.outputs[name][-1].refused for name in names)


def test_running_out_of_memory_in_the_encoder_only_delays_a_prompt(start):
    seeing = start()
    prompt = seeing.prompt(*TWO_PICTURES, 10)
    name = seeing.start(prompt, 3)
    with patch.object(encoder, "_attend", side_effect=torch.OutOfMemoryError):
        seeing.harness.step()
    assert seeing.harness.engine.scheduler.waiting
    seeing.assert_right(name, prompt)


def test_fast_precision_and_the_cache_folder(start, tmp_path):
    seeing = start(precision="fast", cache_dir=str(tmp_path))
    harness = seeing.harness
    for parts, cached in (TWO_PICTURES, 0), (TWO_PICTURES, 128), ((*TWO_PICTURES[:3], (9, 5, 3)), 0):
        prompt = seeing.prompt(*parts, 20)
        logits = harness.logits_of(prompt.ids, len(prompt.ids) - 5, spans=prompt.spans)
        assert len(logits) == len(prompt.ids) - cached
        assert median_error(logits, seeing.reference.logits(prompt)[cached:]) < 0.08
        harness.flush_device()
