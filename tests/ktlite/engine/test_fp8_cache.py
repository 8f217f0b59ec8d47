"""--kv-cache fp8, against transformers with its keys and values rounded in the same way."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from ktlite.errors import ConfigError
from tests.checkpoints import random_ids, transformers_logits
from tests.ktlite.engine.harness import DEVICES, median_error, running
from tests.ktlite.models.minimax.checkpoints import transformers_model, write_m2

# The values' is so small that some of them saturate.
SCALES = {"k": 0.37, "v": 0.004}


def rounded_logits(model, ids):
    attend = torch.nn.functional.scaled_dot_product_attention

    def with_fp8(queries, keys, values, *rest, **options):
        pairs = zip((keys, values), SCALES.values(), strict=True)
        rounded = [(each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for each, scale in pairs]
        return attend(queries, *rounded, *rest, **options)

    with patch.object(torch.nn.functional, "scaled_dot_product_attention", with_fp8):
        return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("device", DEVICES)
def test_the_checkpoints_scales_are_used_and_values_saturate(tmp_path, device):
    """A value on the edge between two codes may go either way, so the logits are not exact."""
    folder = write_m2(tmp_path, partial_rotary_factor=0.5)
    ids = random_ids(140)
    expected = rounded_logits(transformers_model(folder), ids)
    scales = {
        f"model.layers.{layer}.self_attn.{side}_proj.{side}_scale": torch.tensor(scale)
        for layer in range(2)
        for side, scale in SCALES.items()
    }
    save_file(load_file(folder / "model.safetensors") | scales, folder / "model.safetensors")
    with running(folder, device=device, kv_cache="fp8") as harness:
        assert harness.engine.runner.state.pages.shape[1] == 128 * 2 * 2 * 64
        assert median_error(harness.logits_of(ids, 130), expected) < 1e-3
    with running(folder, device=device) as harness:
        assert median_error(harness.logits_of(ids, 130), expected) > 3e-2


def test_granite_takes_it_and_its_entries_serve_only_the_same_type(granite_folder, tmp_path):
    ids = random_ids(140)
    cached = []
    for kv_cache in "fp8", "bf16", "fp8":
        with running(granite_folder, kv_cache=kv_cache, cache_dir=str(tmp_path)) as harness:
            logits = harness.logits_of(ids)
            cached.append(harness.cached("r0"))
        assert median_error(logits, transformers_logits(granite_folder, ids)[cached[-1] :]) < 0.05
    assert cached == [0, 0, 128]


def test_a_cache_that_is_packed_already_refuses_it(v4_folder):
    with pytest.raises(ConfigError, match="fp8 does not apply to DeepSeek-V4"), running(v4_folder, kv_cache="fp8"):
        pass
