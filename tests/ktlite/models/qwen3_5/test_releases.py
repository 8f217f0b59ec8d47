"""The real releases' configs and lists of tensors, in files that take no room."""

import json
import math
import shutil
from itertools import product
from pathlib import Path

import pytest

from ktlite.checkpoint.safetensors.headers import ELEMENT_BYTES
from ktlite.checkpoint.settings import read_settings
from ktlite.config import Config, load_config
from ktlite.engine.assembly import describe_model
from ktlite.errors import CheckpointError
from ktlite.family.contract import PRECISIONS
from ktlite.family.vision import RECENT_EMBEDDINGS_BYTES
from ktlite.models import open_model
from ktlite.models.qwen3_5.config import Config as QwenConfig
from ktlite.plan import make_plan
from tests.ktlite.checkpoint.editing import write_sparse
from tests.ktlite.checkpoint.hollow import write_from_manifest
from tests.ktlite.plan.machines import machine

FAST = PRECISIONS["fast"]
CONFIGS = Path(__file__).parents[4] / "configs"


def write_from_patterns(folder, release, change=lambda name, entry: {name: entry}):
    header, end = {}, 0
    for pattern, entry in json.loads((release / "tensors.json").read_text()).items():
        for layer, expert in product(entry.get("l", [0]), range(entry.get("experts", 1))):
            for name, own in change(pattern.format(l=layer, e=expert), entry).items():
                start, end = end, end + math.prod(own["shape"]) * ELEMENT_BYTES[own["dtype"]]
                header[name] = {"dtype": own["dtype"], "shape": own["shape"], "data_offsets": (start, end)}
    shutil.copy(release / "config.json", folder)
    write_sparse(folder / "model.safetensors", header)
    return open_model(folder)


def assert_every_byte_has_a_place(checkpoint, model):
    sizes = {name: stored.size for name, stored in checkpoint.tensors.items()}
    dense = sum(size for name, size in sizes.items() if ".experts." not in name and "visual" not in name)
    assert (model.footprint(FAST).weights, model.draft_head) == (dense, "mtp")
    encoder = sum(size for name, size in sizes.items() if "visual" in name)
    assert model.vision.ram_bytes == encoder + RECENT_EMBEDDINGS_BYTES


def test_every_config_is_followed(shared_data):
    files = list((shared_data / "qwen3.5").glob("*/config.json"))
    texts = [read_settings(json.loads(file.read_text()), QwenConfig, file).text for file in files]
    assert {(len(each.linear_layers), len(each.full_layers), *each.rope) for each in texts} == {
        (3 * full, full, 64, 1e7, None) for full in (10, 12, 15)
    }


def test_the_397b_in_nvfp4(shared_data, tmp_path):
    checkpoint = open_model(write_from_manifest(tmp_path, shared_data / "qwen3.5/397b-nvfp4"))
    model = describe_model(checkpoint, Config())
    assert_every_byte_has_a_place(checkpoint, model)
    main, draft = model.experts.classes
    assert (main.count, draft.count) == (60 * 512, 512)
    assert (str(draft.formats), model.conversion) == ("Q8_0", "")
    assert main.expert_bytes == pytest.approx(7_077_888, rel=0.005)
    layout = model.state_layout(FAST)
    assert layout.page_bytes == 128 * (30_720 + 2048)
    assert layout.snapshot_bytes == pytest.approx(192e6, rel=0.1)
    device = make_plan(model, FAST, Config(), machine(gpu=96, ram=256)).device
    assert device.snapshots == 11
    assert device.parts["windows and snapshots"] == 9 * layout.lane_bytes + 11 * layout.snapshot_bytes < 4.5e9
    example = make_plan(model, FAST, load_config(CONFIGS / "qwen-397b-96gb-256gb.toml"), machine(96, 250, cores=32))
    assert (example.host.gpu_only, example.device.max_model_len) == (0, 262144)


@pytest.mark.parametrize("release", ["397b-bf16", "122b-bf16", "35b-bf16", "3.6-35b-bf16"])
def test_the_releases_in_bf16(shared_data, tmp_path, release):
    checkpoint = write_from_patterns(tmp_path, shared_data / "qwen3.5" / release)
    assert_every_byte_has_a_place(checkpoint, describe_model(checkpoint, Config()))


def test_a_stray_tensor_in_the_mtp_block_is_refused_only_if_that_is_used(shared_data, tmp_path):
    def with_bias(name, entry):
        return {name: entry, "mtp.fc.bias": entry} if name == "mtp.norm.weight" else {name: entry}

    checkpoint = write_from_patterns(tmp_path, shared_data / "qwen3.5/3.6-35b-bf16", with_bias)
    assert describe_model(checkpoint, Config(speculate="lookup")).experts.draft_layers == 0
    with pytest.raises(CheckpointError, match=r"mtp\.fc\.bias"):
        describe_model(checkpoint, Config())


def test_the_35b_fits_32_gb_of_ram(shared_data, tmp_path):
    """In FP8 the card has to keep some experts alone. In NVFP4 it needs no card at all."""

    def as_nvfp4(name, entry):
        if ".experts." not in name or name.startswith("mtp."):
            return {name: entry}
        if name.endswith("scale_inv"):
            return {name.replace("scale_inv", "scale_2"): {"dtype": "F32", "shape": []}}
        rows, columns = entry["shape"]
        scales = {"dtype": "F8_E4M3", "shape": [rows, columns // 16]}
        return {name: {"dtype": "U8", "shape": [rows, columns // 2]}, f"{name}_scale": scales}

    release = shared_data / "qwen3.5/35b-fp8"
    checkpoint = write_from_patterns(tmp_path, release)
    fp8 = describe_model(checkpoint, Config())
    assert_every_byte_has_a_place(checkpoint, fp8)
    assert make_plan(fp8, FAST, Config(), machine(gpu=16, ram=30)).device.max_model_len >= 32768
    nvfp4 = describe_model(write_from_patterns(tmp_path, release, as_nvfp4), Config())
    for gpu in 8, None:
        plan = make_plan(nvfp4, FAST, Config(), machine(gpu=gpu, ram=30))
        assert plan.host.gpu_only == 0
        assert plan.device.max_model_len >= 32768
    example = make_plan(nvfp4, FAST, load_config(CONFIGS / "qwen-35b-12gb-32gb.toml"), machine(12, 30, cores=8))
    assert example.device.gpu_experts >= 48
