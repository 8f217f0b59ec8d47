"""Extreme values stay finite and right, and a request that overflows harms no other."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import random_ids, transformers_logits
from tests.ktlite.engine.harness import median_error
from tests.ktlite.engine.small_models import Model, cold_logits, endings, resume

# Tokens, by their embeddings. The last is finite as stored, and infinite once the model scales or sums it.
ZERO, HUGE, OVERFLOWING = 297, 298, 299
TEXT = random_ids(270, vocabulary=ZERO)
EXTREME_TEXT = [ZERO, ZERO, *TEXT[:5], HUGE, *TEXT[5:9], HUGE, HUGE, ZERO, *TEXT[9:20]]


def make_extreme(name, tensor):
    if name in ("embed.weight", "model.embed_tokens.weight"):
        tensor[ZERO] = 0
        tensor[HUGE] *= 1e12
        tensor[OVERFLOWING] = 3.38e38
    elif name.endswith(("layers.0.ffn.gate.weight", "layers.0.block_sparse_moe.router.layer.weight")):
        tensor[:] = 0  # all of the router's logits are equal
    elif name.endswith(("layers.1.ffn.gate.weight", "layers.1.block_sparse_moe.router.layer.weight")):
        tensor *= 1e4
    elif "layers.0.block_sparse_moe" in name:
        tensor[1:] = tensor[0]  # so that it does not matter how transformers breaks the tie


@pytest.fixture(scope="module")
def extreme_model(model, tmp_path_factory):
    model = Model.write(model.family, model.device, tmp_path_factory.mktemp("extreme"), tie_word_embeddings=False)
    for file in model.folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, tensor in tensors.items():
            make_extreme(name, tensor)
        save_file(tensors, file, {"format": "pt"})
    return model


@pytest.fixture(scope="module")
def expected(extreme_model):
    return transformers_logits(extreme_model.folder, TEXT)


@pytest.fixture(scope="module", params=["reference", "fast"])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def harness(extreme_model, precision):
    with extreme_model.running(precision=precision, prefill_chunk=256) as harness:
        yield harness


@pytest.fixture
def assert_right(harness, precision):
    def check(name, expected):
        assert endings(harness, name) == ["length"], harness.outputs[name][-1].error
        logits = harness.logits(name)
        expected = expected[harness.cached(name) :][: len(logits)]
        assert logits.isfinite().all()
        if precision == "reference":
            # Where two router logits near 1e4 almost tie, float32's own rounding shows in the experts' weights.
            errors = (logits.cpu() - expected).abs().amax(1)
            assert (errors > 1e-4).sum() <= 1 + len(errors) // 50
            assert errors.max() < 2e-3
        else:
            nonzero = expected.any(1)
            assert median_error(logits.cpu()[nonzero], expected[nonzero]) < 0.18

    return check


def assert_failed(harness, name, tokens):
    assert (harness.tokens(name), endings(harness, name)) == (tokens, ["error"])
    assert "NaN" in harness.outputs[name][-1].error


def test_extreme_router_logits_and_activations(harness, extreme_model, assert_right):
    names = [harness.follow(EXTREME_TEXT, prefilled) for prefilled in (1, len(EXTREME_TEXT))]
    harness.run()
    expected = transformers_logits(extreme_model.folder, EXTREME_TEXT)
    for name in names:
        assert_right(name, expected)


def test_an_overflow_fails_only_its_own_request(harness, expected, assert_right):
    """The good requests share a prefill batch with one overflow, and decode steps with another."""
    good = [harness.follow(TEXT[:50], 40), harness.follow(TEXT[:14], 3)]
    in_prefill = harness.add([*TEXT[:20], OVERFLOWING, 5], 5)
    in_decode = harness.add(TEXT[:10], forced=[5, 6, OVERFLOWING, 7, 8, 9])
    good.append(harness.follow(TEXT[:12], 8))  # it takes over a lane
    harness.run()
    assert_failed(harness, in_prefill, [])
    assert_failed(harness, in_decode, [5, 6, OVERFLOWING])
    for name in good:
        assert_right(name, expected)


@pytest.mark.parametrize("length", [1, 3, 127])
def test_a_short_prompt_in_memory_that_an_overflow_just_used(harness, expected, assert_right, length):
    spoilers = [harness.add([OVERFLOWING, *TEXT[:139]], use_cache=False) for _ in range(2)]
    harness.run()
    assert_failed(harness, spoilers[-1], [])
    name = harness.follow(TEXT[: length + 6], length, use_cache=False)
    harness.run()
    assert_right(name, expected)


@pytest.mark.parametrize(("prefilled", "at"), [(270, 200), (270, 260), (125, 127), (125, 130)])
def test_an_overflow_leaves_nothing_in_the_cache(harness, expected, assert_right, prefilled, at):
    salt, text = f"{prefilled} {at}", [*TEXT[:at], OVERFLOWING, *TEXT[at + 1 :]]
    name = harness.follow(text, prefilled, cache_salt=salt, cache_marks=[128])
    harness.run()
    assert_failed(harness, name, text[prefilled : at + 1])
    again = harness.add(text[: max(at, 130)] if at > 127 else TEXT[:130], cache_salt=salt)
    harness.run()
    assert harness.cached(again) == 0
    assert_right(again, expected)


def test_an_overflow_spares_the_cached_prefix_that_it_resumed_from(harness, expected, assert_right):
    resume(harness, TEXT[:140], cache_salt="spared")
    failed = harness.add([*TEXT[:150], OVERFLOWING], cache_salt="spared")
    harness.run()
    assert_failed(harness, failed, [])
    name = harness.follow(TEXT[:150], 146, cache_salt="spared")
    harness.run()
    assert harness.cached(name) == 128
    assert_right(name, expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_logit_from_finite_activations(shared_engine, quickest_model, monkeypatch, value):
    harness = shared_engine(quickest_model.running)
    cold, prefiller = cold_logits(harness, TEXT), harness.engine.runner.prefiller
    logits = prefiller.logits
    with monkeypatch.context() as patch:
        patch.setattr(prefiller, "logits", lambda hidden: logits(hidden).index_fill(1, torch.tensor([9]), value))
        name = harness.add(TEXT, 3)
        harness.run()
    assert_failed(harness, name, [])
    assert resume(harness, TEXT, cold=cold) == 0
