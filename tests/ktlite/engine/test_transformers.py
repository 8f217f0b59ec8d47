"""Both families against transformers, on random checkpoints."""

import json

import pytest
import torch

from tests.checkpoints import random_ids, transformers_logits, write_granite
from tests.ktlite.engine.harness import DEVICES, largest_error, median_error, running


@pytest.mark.parametrize("device", DEVICES)
def test_prefill_and_decode(any_folder, device):
    ids = random_ids(300)
    expected = transformers_logits(any_folder, ids)
    with running(any_folder, device=device, prefill_chunk=100) as harness:
        assert largest_error(harness.logits_of(ids, 240), expected) < 1e-4
    with running(any_folder, device=device, precision="fast") as harness:
        assert median_error(harness.logits_of(ids, 240), expected) < 0.18


@pytest.mark.parametrize("config_ties_it", [False, True])
def test_granite_with_its_own_head(tmp_path, config_ties_it):
    folder, ids = write_granite(tmp_path, tie_word_embeddings=False, num_key_value_heads=6), random_ids(40)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": config_ties_it}))
    with running(folder) as harness:
        assert largest_error(harness.logits_of(ids, 30), transformers_logits(folder, ids)) < 1e-4


@pytest.mark.gpu
def test_two_thousand_steps_with_graphs_doorbell_and_promotion(v4_folder):
    ids = random_ids(2010, seed=1)
    with running(v4_folder, device="cuda", gpu_experts=4, max_model_len=2048, pcie_share=0.4) as harness:
        logits = harness.logits_of(ids, 10)
        status = harness.engine.status()
        assert harness.engine.runner.experts.decode.doorbell
    errors = (logits.cpu() - transformers_logits(v4_folder, ids)).abs().amax(1)[10:]
    # A near tie among experts or entries may go either way in float32.
    assert (errors < 1e-4).float().mean() >= 0.99, torch.quantile(errors, torch.tensor([0.5, 0.99]))
    assert status.promotions > 100
    assert 0 < status.expert_hits < status.expert_uses
