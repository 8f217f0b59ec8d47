"""An encoder that cannot be followed costs the images alone, and the log names the cause."""

import json
import logging
import shutil

import pytest
import torch

from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.family.contract import PRECISIONS
from ktlite.models import open_model
from tests.ktlite.engine.harness import running
from tests.ktlite.family.vision.checkpoints import (
    M3_VISION,
    QWEN_VISION,
    Prompt,
    rewrite,
    write_seeing_m3,
    write_seeing_qwen,
)

OUT = "model.visual.blocks.1.attn.proj"
QUANTIZED = {f"{OUT}.weight": torch.ones(48, 48).to(torch.float8_e4m3fn), f"{OUT}.weight_scale_inv": torch.ones(1, 1)}
NOT_FINITE = {f"{OUT}.bias": torch.full((48,), torch.nan)}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "qwen": write_seeing_qwen(tmp_path_factory.mktemp("q")),
        "m3": write_seeing_m3(tmp_path_factory.mktemp("m")),
    }


def load(folder):
    return describe_model(open_model(folder), Config()).vision.load(torch.device("cpu"), PRECISIONS["fast"])


@pytest.mark.parametrize(
    ("family", "tensors", "config", "named"),
    [
        ("qwen", {f"{OUT}.bias": None}, {}, f"lacks the tensor {OUT}.bias"),
        ("qwen", {"model.visual.norm.weight": torch.ones(48)}, {}, "model.visual.norm.weight"),
        ("qwen", QUANTIZED, {}, f"stores {OUT}.weight as"),
        ("qwen", NOT_FINITE, {}, f"NaN or infinity in {OUT}.bias"),
        ("qwen", {}, {"vision_config": QWEN_VISION | {"window_size": 112}}, "vision_config.window_size"),
        ("qwen", {}, {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": [1]}}, "deepstack_visual_indexes"),
        ("qwen", {}, {"vision_config": QWEN_VISION | {"num_heads": 5}}, "5 heads"),
        ("qwen", {}, {"vision_config": QWEN_VISION | {"intermediate_size": 64}}, "calls for [64, 48]"),
        ("qwen", {}, {"vision_config": None}, "vision_config"),
        ("m3", {}, {"vision_config": M3_VISION | {"hidden_act": "quick_gelu"}}, "hidden_act"),
        ("m3", {}, {"vision_config": M3_VISION | {"spatial_merge_size": 3}}, "spatial_merge_size disagree"),
        ("m3", {}, {"vision_feature_layer": -2}, "vision_feature_layer"),
    ],
)
def test_an_odd_encoder_is_refused_by_name(folders, tmp_path, caplog, family, tensors, config, named):
    assert load(rewrite(shutil.copytree(folders[family], tmp_path / "odd"), tensors, **config)) is None
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert "cannot see" in warning
    assert named in warning


def test_an_odd_preprocessor_is_refused_by_name(folders, tmp_path, caplog):
    folder = shutil.copytree(folders["m3"], tmp_path / "odd")
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_std": [1, 0, 1]}))
    assert load(folder) is None
    assert "image_std" in caplog.text


def test_a_model_whose_encoder_is_damaged_still_serves_text(folders, tmp_path):
    with running(rewrite(shutil.copytree(folders["qwen"], tmp_path / "odd"), NOT_FINITE)) as harness:
        assert not harness.engine.limits.can_see
        ids, spans = Prompt.of(32, 2, (1, 1, 0), 2)
        assert len(harness.generate(ids, 2)) == 2
        assert harness.generate(ids, 2, spans=spans) == []
        assert harness.outputs["r1"][-1].refused
