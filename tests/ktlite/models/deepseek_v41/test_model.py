"""The real release, from its headers alone, and configs that must be refused."""

from pathlib import Path

import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.checkpoint.settings import read_settings
from ktlite.errors import CheckpointError
from ktlite.family.contract import PRECISIONS
from ktlite.family.vision import RECENT_EMBEDDINGS_BYTES
from ktlite.models.deepseek_v41.config import Config
from ktlite.models.deepseek_v41.model import describe
from tests.ktlite.checkpoint.hollow import write_from_manifest
from tests.ktlite.models.deepseek_v41.checkpoints import DSPARK, TEXT, V41
from tests.ktlite.plan.machines import machine
from tests.ktlite.plan.test_plan import CONFIGS, plan_of

EXPERT_BYTES = 18_800_640


@pytest.fixture(scope="module")
def checkpoint(shared_data, tmp_path_factory):
    return open_checkpoint(write_from_manifest(tmp_path_factory.mktemp("real"), shared_data / "deepseek-v4.1/flash"))


@pytest.fixture(scope="module")
def real(checkpoint):
    return describe(checkpoint, "auto")


def test_every_tensor_of_the_release_is_accounted_for(checkpoint, real):
    assert len(checkpoint.tensors) == 96_085
    assert real.draft_head == "dspark"
    assert real.experts.total_bytes == (40 * 384 + 3 * 128) * EXPERT_BYTES
    images = sum(
        stored.size
        for name, stored in checkpoint.tensors.items()
        if name.startswith(("vision.", "aligner.", "image_")) or name.endswith("bias_vl")
    )
    tables = sum(stored.size for name, stored in checkpoint.tensors.items() if ".engram.embed." in name)
    assert real.footprint(PRECISIONS["fast"]).weights + real.experts.total_bytes + tables + images == 510_286_023_000
    assert real.vision.ram_bytes == pytest.approx(
        images + RECENT_EMBEDDINGS_BYTES, abs=3 * 128 * 4
    )  # the drafts' biases


def test_its_state(real):
    layout = real.state_layout(PRECISIONS["fast"])
    assert layout.page_bytes == 128 * 890
    assert layout.replay_tokens == 2541


@pytest.mark.parametrize(("gpu", "ram", "config"), [(24, 384, "v41-24gb-384gb.toml"), (96, 256, None)])
def test_it_fits(real, gpu, ram, config):
    plan = plan_of(real, machine(gpu, ram, cores=32), config and CONFIGS / config)
    assert plan.device.max_model_len >= 131072
    assert plan.device.chunk >= 4096
    assert plan.device.hot_slots > plan.host.gpu_only


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("compress_ratios", [0, 2, 4, 1, 1, 1]),
        ("compress_ratios", [0, 2, 1, 1, 1, 1]),
        ("kv_source_layer_ids", [3]),
        ("kv_source_layer_ids", [3, 1]),
        ("index_source_layer_ids", [1, 5]),
        ("index_source_layer_ids", [0, 1, 3]),
        ("candidate_source_layer_id", 1),
        ("candidate_source_layer_id", 4),
        ("candidate_block_size", 6),
        ("candidate_topk_blocks", 1),
        ("qk_rope_head_dim", 128),
        ("hidden_size", 100),
        ("engram_layer_ids", [1, 2]),
        ("dspark_target_layer_ids", [6]),
        ("dspark_num_experts_per_tok", 6),
        ("dspark_block_size", 0),
    ],
)
def test_a_config_that_does_not_fit_together_is_refused_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read_settings(V41 | {"text_config": TEXT | DSPARK | {key: value}}, Config, Path("config.json"))
