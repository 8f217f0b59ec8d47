"""Quantised matrices in safetensors files: what they decode to, and what is refused."""

import gzip
import json
import shutil

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cpu_experts.formats import FORMATS
from ktlite.checkpoint import open_checkpoint
from ktlite.checkpoint.checkpoint import FLOATS, Expected
from ktlite.checkpoint.safetensors.quantization import ModelOptFile, Quantization
from ktlite.checkpoint.settings import read_settings
from ktlite.errors import CheckpointError
from ktlite.family.weights import WeightReader
from tests.ktlite.checkpoint.editing import write_zeros
from tests.ktlite.checkpoint.hollow import write_from_manifest
from tests.quantized_files import E4M3, LAYOUTS

SHAPE = (136, 256)
EXPECTED = {"m.weight": Expected(SHAPE)}
ONE_OF_EACH = ["nvfp4_modelopt", "nvfp4_ct", "mxfp4_ct", "mxfp8_minimax", "fp8_block_bf16", "fp8_channel"]


def random_weights(shape=SHAPE, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 16


def quantized(layout, weights=None, module="m"):
    parts, values = LAYOUTS[layout](random_weights() if weights is None else weights)
    return {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}, values


def checkpoint_of(folder, tensors):
    (folder / "config.json").write_text("{}")
    save_file(tensors, folder / "model.safetensors")
    return open_checkpoint(folder)


def test_the_libraries_own_vectors_decode_exactly(shared_data, tmp_path):
    vectors = load_file(shared_data / "formats" / "vectors.safetensors")
    wanted = {name.replace("expected", "weight"): vectors.pop(name) for name in list(vectors) if "expected" in name}
    checkpoint = checkpoint_of(tmp_path, vectors)
    checkpoint.verify({name: Expected(tuple(each.shape)) for name, each in wanted.items()})
    assert len(wanted) == 10
    for name, want in wanted.items():
        np.testing.assert_array_equal(checkpoint.read_quantized(name).decode(), want, err_msg=name)


@pytest.mark.parametrize("shape", [SHAPE, (3, 64), (130, 160)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_one_tensor(tmp_path, layout, shape):
    tensors, want = quantized(layout, random_weights(shape))
    checkpoint = checkpoint_of(tmp_path, tensors)
    checkpoint.verify({"m.weight": Expected(shape)})
    matrix = checkpoint.read_quantized("m.weight")
    np.testing.assert_array_equal(matrix.decode(), want)
    assert [plane.shape for plane in matrix.planes] == matrix.format.plane_shapes(*shape)
    assert list(checkpoint.tensors) == ["m.weight"]
    assert checkpoint.tensors["m.weight"].size == sum(plane.size for plane in matrix.planes)


@pytest.mark.parametrize("layouts", [["nvfp4_modelopt"] * 2, ["fp8_tensor"] * 2, ["fp8_block_f32"] * 2, ONE_OF_EACH])
def test_joined_matrices_keep_their_own_scales(tmp_path, layouts):
    parts = [quantized(each, random_weights(seed=i) * 3**i, str(i)) for i, each in enumerate(layouts)]
    checkpoint = checkpoint_of(tmp_path, {name: each for tensors, _ in parts for name, each in tensors.items()})
    matrix = WeightReader(checkpoint, torch.device("cpu"), lambda size: None).matrix(*map(str, range(len(parts))))
    assert torch.equal(matrix.expand(), torch.cat([values for _, values in parts]))


@pytest.mark.parametrize("names", [("a.k_proj.k_scale", "a.v_proj.v_scale"), ("a.k_scale", "a.v_scale")])
def test_calibration_is_hidden_but_the_kv_scales_can_be_read(tmp_path, names):
    others = {f"m.{suffix}": torch.tensor(2.0) for suffix in ("input_scale_2", "q_scale", "prob_scale")}
    scales = {names[0]: torch.tensor(0.25), names[1]: torch.tensor([3.0], dtype=torch.bfloat16)}
    checkpoint = checkpoint_of(tmp_path, quantized("nvfp4_ct")[0] | others | scales | {"b.k_scale": torch.tensor(0.0)})
    checkpoint.verify(EXPECTED)
    assert checkpoint.kv_scales("a") == (0.25, 3.0)
    assert checkpoint.kv_scales("c") == (1.0, 1.0)
    with pytest.raises(CheckpointError, match=r"no positive float in b\.k_scale"):
        checkpoint.kv_scales("b")


@pytest.mark.parametrize(
    ("layout", "changes", "cause"),
    [
        ("nvfp4_modelopt", {"pre_quant_scale": torch.ones(256)}, r"m\.pre_quant_scale.*AWQ"),
        ("mxfp4_ct", {"weight_zero_point": torch.ones(136, 8)}, r"m\.weight_zero_point"),
        ("mxfp4_ct", {"weight_g_idx": torch.ones(256).int()}, r"m\.weight_g_idx"),
        ("fp8_channel", {"weight": None, "qweight": torch.ones(32, 136).int()}, r"m\.qweight"),
        ("mxfp4_ct", {"weight_packed": torch.ones(136, 32).int()}, r"m\.weight_packed as I32"),
        ("mxfp4_quark", {"weight": torch.ones(136, 32).to(torch.uint32)}, r"m\.weight as U32"),
        ("nvfp4_modelopt", {"weight_scale_2": None}, "no supported layout"),
        ("nvfp4_modelopt", {"weight_scale_2": torch.ones(2)}, r"weight_scale_2 F32 \[2\]"),
        ("nvfp4_modelopt", {"weight_global_scale": torch.ones(1)}, "no supported layout"),
        ("nvfp4_ct", {"weight_scale": None}, "no supported layout"),
        ("nvfp4_ct", {"weight_packed": None}, "no supported layout"),
        ("mxfp4_ct", {"weight": torch.ones(SHAPE)}, "no supported layout"),
        ("mxfp4_ct", {"weight_scale": None}, r"weight_packed U8 \[136, 128\]"),
        ("fp8_block_f32", {"weight_scale_inv": None}, r"weight F8_E4M3 \[136, 256\]"),
        ("fp8_block_f32", {"weight_scale_inv": torch.ones(3, 4)}, r"weight_scale_inv F32 \[3, 4\]"),
        ("fp8_block_f32", {"weight": torch.ones(SHAPE)}, "no supported layout"),
        ("fp8_tensor", {"weight": torch.ones(136, 48).to(E4M3)}, "whole blocks of 32"),
        ("fp8_tensor", {"weight": torch.ones(136, 64).to(E4M3)}, r"shape \[136, 64\]"),
        ("fp8_tensor", {"bias": torch.ones(136)}, r"m\.bias, for which the model has no use"),
    ],
)
def test_other_layouts_are_refused_unless_the_model_skips_them(tmp_path, layout, changes, cause):
    tensors = quantized(layout)[0] | {f"m.{suffix}": each for suffix, each in changes.items()}
    checkpoint = checkpoint_of(tmp_path, {name: each for name, each in tensors.items() if each is not None})
    checkpoint.verify({}, skipped=("m.",))
    for skipped in ((), ("m.weight",)):
        with pytest.raises(CheckpointError, match=cause):
            checkpoint.verify(EXPECTED, skipped)


@pytest.mark.parametrize("second", [quantized("nvfp4_ct")[0], {"m.weight": random_weights()}])
def test_experts_may_differ_between_layers_but_not_within_one(tmp_path, second):
    def verify(module):
        tensors = quantized("nvfp4_modelopt", module="0.experts.0.w1")[0]
        tensors |= {name.replace("m.", f"{module}.", 1): each for name, each in second.items()}
        checkpoint_of(tmp_path, tensors).verify(
            {f"{name}.weight": Expected(SHAPE) for name in ("0.experts.0.w1", module)}
        )

    verify("1.experts.1.w1")
    verify("0.experts.0.w2")
    with pytest.raises(CheckpointError, match=r"0\.experts\.1\.w1.* is NVFP4\. The experts of one layer"):
        verify("0.experts.1.w1")


@pytest.mark.parametrize(
    ("layout", "suffix", "value"),
    [
        ("fp8_tensor", "weight", torch.nan),
        ("mxfp8_ct", "weight", -torch.nan),
        ("mxfp4_ct", "weight_scale", 255),
        ("nvfp4_ct", "weight_scale", torch.nan),
        ("nvfp4_ct", "weight_global_scale", 0),
        ("nvfp4_modelopt", "weight_scale_2", torch.inf),
        ("fp8_block_bf16", "weight_scale_inv", torch.nan),
    ],
)
def test_weights_that_are_not_finite_are_refused(tmp_path, layout, suffix, value):
    tensors, _ = quantized(layout)
    tensors[f"m.{suffix}"].view(-1)[-1] = value
    with pytest.raises(CheckpointError, match=rf"(NaN or infinity|zero) in m\.{suffix}\b"):
        checkpoint_of(tmp_path, tensors).read_quantized("m.weight")


@pytest.mark.parametrize("module", ["m", "m.experts.0.w1"])
@pytest.mark.parametrize("layout", ONE_OF_EACH)
def test_a_hole_in_any_tensor_of_a_matrix_is_found(tmp_path, layout, module):
    tensors, _ = quantized(layout, random_weights((264, 256)), module)
    for name in (name for name in tensors if "input" not in name):
        stored = checkpoint_of(tmp_path, tensors).tensors_in_files[name]
        start = 700 if stored.size > 2000 else 0
        write_zeros(stored.file, stored.offset + start, min(stored.size, 1100))
        with pytest.raises(CheckpointError, match=rf"(hole of zeros|holds zero) in {name}\b"):
            open_checkpoint(tmp_path).read_quantized(f"{module}.weight")


@pytest.mark.parametrize("layout", ONE_OF_EACH)
def test_a_models_own_zeros_are_no_hole(tmp_path, layout):
    weights = random_weights()
    weights[0, :128] = weights[-1, -32:] = weights[7] = weights[:, 40:44] = 0
    weights[20:23] *= 1e-12
    if not layout.startswith("fp8"):  # its scales say which blocks are dead
        weights[50:90] = 0
    tensors, want = quantized(layout, weights)
    dead, _ = quantized(layout, torch.zeros(SHAPE), "m.experts.0.w1")
    checkpoint = checkpoint_of(tmp_path, tensors | dead)
    np.testing.assert_array_equal(checkpoint.read_quantized("m.weight").decode(), want)
    assert not checkpoint.read_quantized("m.experts.0.w1.weight").decode().any()


def test_every_real_quantization_config_is_accounted_for(shared_data):
    files = [file for family in ("minimax-m?", "qwen3.5") for file in shared_data.glob(f"{family}/*/*config.json*")]
    seen = 0
    for file in files:
        document = json.loads(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())
        if file.name == "hf_quant_config.json":
            assert read_settings(document, ModelOptFile, file).quantization.quant_algo
        elif "quantization_config" in document:
            assert read_settings(document["quantization_config"], Quantization, file).quant_method
            seen += 1
    assert seen == 10


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq"},
        {"quant_algo": "W4A8_AWQ"},
        {"weight_block_size": [64, 64]},
        {"fmt": "e5m2"},
        {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
        {"algo_config": [{"name": "rotation"}]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_methods_that_change_the_maths_are_refused(tmp_path, settings):
    checkpoint = checkpoint_of(tmp_path, quantized("nvfp4_modelopt")[0])
    checkpoint.config["quantization_config"] = {"transform_config": {}} | settings
    with pytest.raises(CheckpointError, match=next(iter(settings))):
        checkpoint.settings(msgspec.defstruct("Config", [("quantization_config", Quantization)]))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    with pytest.raises(CheckpointError, match=rf"hf_quant_config\.json.*{next(iter(settings))}"):
        checkpoint.verify(EXPECTED)


def test_a_real_release_shows_only_floats_and_formats(shared_data, tmp_path):
    checkpoint = open_checkpoint(write_from_manifest(tmp_path / "m3", shared_data / "minimax-m3" / "mxfp4"))
    formats = {stored.dtype for stored in checkpoint.tensors.values()} - set(FLOATS)
    assert formats == {"MXFP4", "MXFP8"} <= FORMATS.keys()
    sizes = (sum(each.size for each in view.values()) for view in (checkpoint.tensors, checkpoint.tensors_in_files))
    assert len(set(sizes)) == 1
    shutil.rmtree(tmp_path / "m3")
