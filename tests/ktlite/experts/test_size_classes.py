"""A V4 whose layers mix MXFP4 and Q8_0, against transformers on the weights that the gguf package makes of them."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from ktlite.checkpoint import open_checkpoint
from ktlite.errors import CheckpointError
from ktlite.experts.unpinned import UnpinnedCopier
from ktlite.models.deepseek_v4.model import describe
from ktlite.profile.format import decode
from ktlite.profile.report.analysis import analyse
from ktlite.profile.report.summary import as_text
from tests.checkpoints import V4, random_ids, transformers_model, write_v4
from tests.ktlite.engine.harness import DEVICES, largest_error, median_error, running

LAYERS = {"num_hidden_layers": 5, "compress_ratios": [0, 4, 128, 0, 0]}
# Layers 0 and 3 are all MXFP4, and layer 4 is all Q8_0. Layers 1 and 2 are of one size, but not of one layout.
UNQUANTISED = [("layers.1", "w1"), ("layers.2", "w2"), *(("layers.4", matrix) for matrix in ("w1", "w3", "w2"))]
IDS = random_ids(150)
TWO_POOLS = {
    "pools": [{"threads": 1, "share": 3}, {"threads": 1, "share": 5}],
    "promotion": {"half_life": 2, "margin": 0},
    "gpu_experts": 4,
    "pcie_share": 0.5,
    "max_model_len": 256,
    "max_num_seqs": 2,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_v4(tmp_path_factory.mktemp("mixed"), unquantised=UNQUANTISED, **LAYERS)


@pytest.fixture(scope="module")
def expected(folder, tmp_path_factory):
    """transformers reads the same checkpoint with every expert in MXFP4, and is then given the other matrices."""
    model = transformers_model(write_v4(tmp_path_factory.mktemp("official"), **LAYERS))
    stored = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for layer, matrix in UNQUANTISED:
        experts = model.get_submodule(f"model.{layer}.mlp.experts")
        gates, ups = experts.gate_up_proj.chunk(2, 1)
        for expert, target in enumerate({"w1": gates, "w3": ups, "w2": experts.down_proj}[matrix]):
            weights = stored[f"{layer}.ffn.experts.{expert}.{matrix}.weight"].float().numpy()
            target.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weights, q8_0), q8_0)))
    return model(torch.tensor([IDS])).logits[0]


@pytest.mark.parametrize("device", DEVICES)
def test_with_promotion_and_two_pools(folder, expected, device, caplog):
    with running(folder, device=device, **TWO_POOLS) as harness:
        slots = harness.engine.runner.experts.slots
        at_start = [held.copy() for held in slots.placement.occupants]
        assert largest_error(harness.logits_of(IDS, 90), expected) < 1e-4
        status = harness.engine.status()
        assert 0 < status.expert_hits < status.expert_uses
        assert [len(held) for held in at_start] == [8, 4, 4, 4]
        assert all((now != then).any() for now, then in zip(slots.placement.occupants, at_start, strict=True))
        report = as_text(analyse(decode(harness.engine.first_profile().profile, "the profile")))
    assert "Q8_0 gate, MXFP4 up, MXFP4 down" in report
    assert "become Q8_0" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_when_the_largest_class_has_experts_on_the_drive_and_the_others_only_in_slots(folder, expected, device):
    with running(folder, device=device, **TWO_POOLS | {"gpu_experts": 3, "ram_experts": 1}) as harness:
        assert largest_error(harness.logits_of(IDS[:100], 90), expected[:100]) < 1e-4
        assert harness.engine.status().expert_disk_hits > 0


@pytest.mark.parametrize("device", DEVICES)
def test_in_fast_precision(folder, expected, device):
    with running(folder, device=device, precision="fast", **TWO_POOLS) as harness:
        assert median_error(harness.logits_of(IDS[:100], 90), expected[:100]) < 0.25


def test_promotion_by_the_thread_that_an_unpinned_store_gets(folder, expected):
    with running(folder, **TWO_POOLS) as harness:
        experts = harness.engine.runner.experts
        experts.slots._copier = UnpinnedCopier(experts.host, torch.device("cpu"))
        assert largest_error(harness.logits_of(IDS[:120], 90), expected[:120]) < 1e-4
        assert experts.slots.promotions > 20


def test_the_sizes_add_up(folder):
    shape = describe(open_checkpoint(folder)).experts
    weights = V4["hidden_size"] * V4["moe_intermediate_size"]
    mxfp4, q8_0 = (
        weights // 32 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1] for name in ("MXFP4", "Q8_0")
    )
    assert [(each.layers, each.expert_bytes) for each in shape.classes] == [
        ((0, 3), 3 * mxfp4),
        ((1,), 2 * mxfp4 + q8_0),
        ((2,), 2 * mxfp4 + q8_0),
        ((4,), 3 * q8_0),
    ]
    assert shape.total_bytes == V4["n_routed_experts"] * (10 * mxfp4 + 5 * q8_0)


def test_experts_of_one_layer_that_differ_in_format_are_refused(tmp_path):
    name = "layers.0.ffn.experts.7.w2.weight"
    shard = next(file for file in write_v4(tmp_path).glob("*.safetensors") if name in load_file(file))
    plain = torch.ones(V4["hidden_size"], V4["moe_intermediate_size"], dtype=torch.bfloat16)
    save_file({key: value.clone() for key, value in load_file(shard).items()} | {name: plain}, shard)
    with pytest.raises(CheckpointError, match=f"{name} as BF16"):
        describe(open_checkpoint(tmp_path))
