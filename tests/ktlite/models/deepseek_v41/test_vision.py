"""V4.1 with a picture, against DeepSeek's own code."""

import pytest
import torch
from safetensors.torch import load_file

from ktlite.engine.runner.decode import exhaust
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import DEVICES, SharedEngine, largest_error, median_error, running
from tests.ktlite.family.vision.checkpoints import span_of
from tests.ktlite.models.deepseek_v41.test_golden import SETTINGS

IMAGE_TOKEN = 639


@pytest.fixture(scope="module")
def folder(shared_data):
    return shared_data / "deepseek-v4.1/tiny"


@pytest.fixture(scope="module")
def golden(folder):
    return {
        name.removeprefix("image."): each
        for name, each in load_file(folder / "expected.safetensors").items()
        if name.startswith("image.")
    }


@pytest.fixture(scope="module")
def ids(golden):
    return golden["input_ids"].tolist()


@pytest.fixture(scope="module")
def canvas(golden):
    """The encoder's input, as pixels again."""
    rows, columns = golden["grid"].tolist()
    patches = golden["patches"].float().view(rows, columns, 3, 14, 14)
    return ((patches / 2 + 0.5) * 255).round().byte().permute(0, 3, 1, 4, 2).reshape(14 * rows, 14 * columns, 3).numpy()


@pytest.fixture(scope="module")
def span(canvas, ids):
    return span_of(canvas, ids.index(IMAGE_TOKEN), ids.count(IMAGE_TOKEN))


@pytest.fixture(scope="module", params=DEVICES)
def start(request, folder):
    with SharedEngine() as shared:
        yield lambda **settings: shared(running, folder, device=request.param, **SETTINGS | settings)


def test_the_encoder(start, golden, span):
    encoder = start().engine.runner.images.encoder
    rows = exhaust(encoder.encode(span.picture))[1:-1].unflatten(0, (encoder.tower.cells(span.picture).rows, -1))
    assert largest_error(rows[:, :-1].flatten(0, 1), golden["features"]) < 1e-4


@pytest.mark.parametrize("chunk", [7, 512])
def test_the_golden_logits(start, golden, ids, span, chunk):
    """Decoding begins at once, so its first n-grams reach back into the picture."""
    harness = start()
    harness.cut_chunks(chunk)
    logits = harness.logits_of(ids, span.start + span.length, spans=[span], prompt_logprobs=True)
    assert largest_error(logits, golden["logits.f32"]) < 1e-4


def test_the_golden_tokens(start, golden, ids, span):
    assert start().generate(ids, 8, spans=[span]) == golden["greedy.ids"].tolist()


def test_the_short_prefill_and_the_cache_cut_through_pictures(start, canvas, span):
    """The last layers drop tokens up to the middle of the second picture, and a snapshot falls inside the third."""
    harness = start()
    starts = 5, 120, 245
    ids = random_ids(268)
    for first in starts:
        ids[first : first + span.length] = [IMAGE_TOKEN] * span.length
    ids += random_ids(4)

    def spans(last):
        return [
            span_of(pixels, first, span.length) for first, pixels in zip(starts, (canvas, ~canvas, last), strict=True)
        ]

    for last, chunk, cached in (canvas, 100, 0), (canvas, 512, 256), (canvas[::-1], 512, 0):
        harness.cut_chunks(chunk)
        short = harness.logits_of(ids, len(ids) - 3, spans=spans(last)).cpu()
        assert harness.cached(harness._names[-1]) == cached
        whole = harness.logits_of(ids, spans=spans(last), prompt_logprobs=True, use_cache=False)
        assert largest_error(whole[-4:], short) < 1e-4


def test_fast(start, golden, ids, span):
    logits = start(precision="fast").logits_of(ids, len(ids) - 2, spans=[span], prompt_logprobs=True)
    assert torch.isfinite(logits).all()
    assert median_error(logits, golden["logits.f32"]) < 0.18
