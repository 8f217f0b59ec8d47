"""Both of MiniMax's families against transformers, on random checkpoints."""

import json
from functools import cache

import pytest
import torch

from tests.checkpoints import random_ids
from tests.ktlite.engine.battery import CHECKS, SETTINGS, Reference
from tests.ktlite.engine.harness import DEVICES, SharedEngine, largest_error, median_error, running
from tests.ktlite.models.minimax.checkpoints import RELEASES, transformers_model, write_m2, write_m3, write_release

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MOST_USED = ["m2 nvfp4", "m3 mxfp4"]


@pytest.fixture(scope="module")
def shared_engine():
    with SharedEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A release's folder, and its `Reference`."""

    @cache
    def write(release):
        folder, floats = write_release(tmp_path_factory.mktemp("minimax"), release)
        return folder, Reference.of(transformers_model(floats))

    return write


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("release", MOST_USED, scope="module")
@pytest.mark.parametrize("device", DEVICES, scope="module")
def test_the_battery(shared_engine, written, release, device, check):
    folder, reference = written(release)
    check(shared_engine(running, folder, device=device, **SETTINGS), reference)


@pytest.mark.parametrize("release", [release for release in RELEASES if release not in MOST_USED])
def test_the_other_releases(shared_engine, written, release):
    folder, reference = written(release)
    assert largest_error(shared_engine(running, folder).logits_of(reference.texts[0], 295), reference.logits[0]) < 1e-4


@pytest.mark.parametrize("kv_cache", ["bf16", "fp8"])
@pytest.mark.parametrize("release", MOST_USED)
@pytest.mark.parametrize("device", DEVICES)
def test_fast_precision(shared_engine, written, device, release, kv_cache):
    folder, reference = written(release)
    harness = shared_engine(running, folder, device=device, precision="fast", kv_cache=kv_cache)
    assert median_error(harness.logits_of(reference.texts[0], 285), reference.logits[0]) < 0.08


@pytest.mark.parametrize(
    ("write", "changes"),
    [
        (write_m2, {"head_dim": 64, "rotary_dim": 64, "tie_word_embeddings": True, "rope_scaling": YARN}),
        (
            write_m3,
            {
                "head_dim": 32,
                "rotary_dim": 8,
                "partial_rotary_factor": 0.25,
                "moe_layer_freq": [1, 0, 1],
                "sparse": {"sparse_attention_freq": [1, 1, 0], "sparse_block_size": 8, "sparse_local_block": 2},
            },
        ),
    ],
)
def test_other_configs(shared_engine, tmp_path, write, changes):
    """In the keys under which transformers saves them."""
    folder = write(tmp_path, **changes)
    model = transformers_model(folder)
    model.config.save_pretrained(folder)
    assert "rope_parameters" in (folder / "config.json").read_text()
    ids = random_ids(100)
    expected = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    harness = shared_engine(running, folder)
    assert largest_error(harness.logits_of(ids, 90) / expected.std(), expected / expected.std()) < 5e-5


@pytest.mark.parametrize("write", [write_m2, write_m3])
def test_a_stored_head_counts_although_the_config_ties_it(shared_engine, tmp_path, write):
    ids = random_ids(20)
    expected = transformers_model(write(tmp_path))(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    assert largest_error(shared_engine(running, tmp_path).logits_of(ids), expected) < 1e-4
