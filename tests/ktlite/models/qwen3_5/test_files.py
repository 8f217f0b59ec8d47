"""Qwen3.5 from other files: of other sizes, quantised as the releases are, and GGUF."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.errors import CheckpointError
from ktlite.family.blocks.rope_config import Yarn
from ktlite.models import open_model
from ktlite.models.qwen3_5.config import Config as QwenConfig
from tests.checkpoints import random_ids
from tests.gguf_files import GgufModel, byte_tokenizer
from tests.ktlite.engine.harness import DEVICES, largest_error, median_error, running
from tests.ktlite.engine.test_speculating import speculate
from tests.ktlite.models.deepseek_v4.test_drafts import drafts_after
from tests.ktlite.models.qwen3_5.checkpoints import TEXT, Reference, write_qwen
from tests.quantized_files import quantize_folder

IDS = random_ids(50)


def assert_matches(path, reference, **settings):
    with running(path, speculate="auto", **settings) as harness:
        has_head = harness.engine.runner.drafting is not None
        if has_head:
            ((_, _, logits),) = drafts_after(harness, IDS[:24], [20], 18)
            assert largest_error(logits, reference.draft_logits(IDS[:22], 3)) < 1e-4
        assert largest_error(harness.logits_of(IDS, 30), reference.logits(IDS)) < 1e-4
    return has_head


@pytest.mark.parametrize("device", DEVICES)
def test_a_text_only_model_of_other_sizes_with_yarn_and_untrained_norms(tmp_path, device):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1000}
    sizes = {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 64, "linear_num_value_heads": 2}
    others = {"linear_conv_kernel_dim": 3, "tie_word_embeddings": True, "mtp_num_hidden_layers": 0}
    folder = write_qwen(tmp_path, vision=False, rope_parameters=rope, **sizes, **others)
    weights = load_file(folder / "model.safetensors")
    zeros = {name: torch.zeros_like(weights[name]) for name in weights if re.search(r"(layer|[qk]_|l\.)norm", name)}
    save_file(weights | zeros, folder / "model.safetensors")
    assert not assert_matches(folder, Reference(folder), device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kv_cache", "tolerance"), [("bf16", 0.06), ("fp8", 0.1)])
def test_the_fast_precision_is_near_and_resumes_alike_from_every_tier(tmp_path, device, kv_cache, tolerance):
    """The snapshot is a reply's, so it has pending tokens."""
    folder, ids = write_qwen(tmp_path / "model"), random_ids(160)
    settings = {"device": device, "precision": "fast", "speculate": "auto", "kv_cache": kv_cache, "pcie_share": 0.5}
    settings |= {"placement": "static", "cache_ram": 0.01, "cache_dir": str(tmp_path / "cache")}
    expected = Reference(folder).logits(ids)

    def resumed(harness):
        speculate(harness)
        logits = harness.logits_of(ids, 150)
        assert len(logits) == 32
        return logits.cpu()

    with running(folder, **settings) as harness:
        assert median_error(harness.logits_of(ids[:140], 120)[:140], expected[:140]) < tolerance
        from_device = resumed(harness)
        assert median_error(from_device, expected[128:]) < tolerance
        harness.flush_device()
        assert torch.equal(resumed(harness), from_device)
    with running(folder, **settings) as harness:
        assert torch.equal(resumed(harness), from_device)


def test_a_stored_head_counts_although_the_config_ties_it(tmp_path):
    reference = Reference(write_qwen(tmp_path, mtp_num_hidden_layers=0))
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    assert_matches(tmp_path, reference)


# The first pattern that a module's name has gives its layout.
RELEASES = {
    "397b-nvfp4": {r"^model.*\.experts\.": "nvfp4_modelopt"},
    "fp8": {r"in_proj_[ab]": None, r"_proj": "fp8_block_bf16"},
    "3.6-nvfp4": {r"^mtp|in_proj_[ab]": None, r"expert.*_proj|lm_head": "nvfp4_modelopt", r"_proj": "fp8_tensor"},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("release", RELEASES)
def test_the_quantised_releases(tmp_path, release, device):
    def layout_of(module):
        return next((layout for pattern, layout in RELEASES[release].items() if re.search(pattern, module)), None)

    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "linear_value_head_dim": 64}
    source = write_qwen(tmp_path / "floats", stacked=(3,) if release == "3.6-nvfp4" else (), **sizes)
    weights = quantize_folder(source, tmp_path / "quantised", layout_of)
    assert assert_matches(tmp_path / "quantised", Reference(source, weights), device=device)


GGUF_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
GGUF_MTP = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def value_heads_last(name, length):
    """Where llama.cpp takes each row from. Its value heads go by their place in a group, and then by key head."""
    per_head = 1 if re.search("A_log|dt_bias|proj_[ab]", name) else TEXT["linear_value_head_dim"]
    first = length - TEXT["linear_num_value_heads"] * per_head
    rows = torch.arange(first, length).view(TEXT["linear_num_key_heads"], -1, per_head)
    return torch.cat([torch.arange(first), rows.transpose(0, 1).flatten()])


def qwen_as_gguf(folder, kind):
    """As llama.cpp's converter writes it. Also returns the weights that the file has, under their official names."""
    keys = {key: TEXT[name] for key, name in GGUF_KEYS.items()}
    keys |= {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
    keys |= {"rope.freq_base": 50000.0, "rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}
    keys |= {"ssm.inner_size": 192, "full_attention_interval": 4}
    model = GgufModel("qwen35moe", {f"qwen35moe.{key}": each for key, each in keys.items()} | byte_tokenizer(304))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35MOE, 4)
    weights = {name: each.float() for name, each in load_file(folder / "model.safetensors").items()}
    del weights["model.visual.pos_embed.weight"]
    for official, values in weights.items():
        name = official.replace(".language_model", "").replace("mtp.layers.0", "model.layers.3")
        if ".experts." in name:
            parts = name.rsplit(".", 1)[1].split("_")[:-1]
            for part, stack in zip(parts, values.chunk(len(parts), 1), strict=True):
                model.add(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", stack, "Q8_0")  # in which they are exact
            continue
        if name.startswith("mtp."):
            in_file = f"blk.3.nextn.{GGUF_MTP[name.split('.')[1]]}.weight"
        else:
            in_file = names.get_name(name.replace("dt_bias", "dt_proj.bias"), [".weight", ".bias"])
        axis = 1 if "out_proj" in name else 0
        order = torch.arange(values.shape[axis])
        if re.search(r"linear_attn\.(?!norm)", name):
            order = value_heads_last(name, len(order))
        values = values.index_select(axis, order)
        if "A_log" in name:
            values = -values.exp()
        elif "norm" in name and "linear_attn" not in name:
            values = values + 1
        if values.dim() == 2 and "gate_inp" not in in_file:
            weights[official] = model.add(in_file, values, kind).index_select(axis, order.argsort())
        else:
            model.add(in_file, values.squeeze())
    return model, weights


@pytest.fixture(scope="module")
def in_gguf(tmp_path_factory):
    folder = write_qwen(tmp_path_factory.mktemp("qwen"), stacked=range(4))
    model, weights = qwen_as_gguf(folder, "Q8_0")
    return model, Reference(folder, weights)


@pytest.mark.parametrize("device", DEVICES)
def test_gguf_with_its_mtp_block(in_gguf, tmp_path, device):
    model, reference = in_gguf
    assert assert_matches(model.write(tmp_path / "m.gguf"), reference, device=device)


def test_gguf_with_its_mtp_block_in_another_file(in_gguf, tmp_path):
    model, _ = in_gguf
    layers = {name: None for name in model.tensors if re.match(r"blk\.[0-2]", name)}
    block = {name: None for name in model.tensors if name.startswith("blk.3")}
    main = model.changed({"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": None}, block)
    path, draft = main.write(tmp_path / "m.gguf"), model.changed(tensors=layers).write(tmp_path / "mtp-m.gguf")
    assert describe_model(open_model(path), Config()).draft_head is None
    joined, whole = open_model(path, draft=str(draft)), open_model(model.write(tmp_path / "whole.gguf"))
    assert describe_model(joined, Config()).draft_head == "mtp"
    assert all((joined.read(name) == whole.read(name)).all() for name in whole.tensors)


def test_gguf_with_the_projections_of_full_attention_joined(in_gguf, tmp_path):
    """As the converter's --fuse-qkv writes them: under the name that linear attention's always have."""
    model, _ = in_gguf
    apart = open_model(model.write(tmp_path / "apart.gguf"))
    for layer in 1, 3:
        names = [f"blk.{layer}.attn_{part}.weight" for part in "qkv"]
        rows = np.concatenate([model.tensors[name][0] for name in names])
        joined = {f"blk.{layer}.attn_qkv.weight": (rows, gguf.GGMLQuantizationType.Q8_0)}
        model = model.changed(tensors=dict.fromkeys(names) | joined)
    checkpoint = open_model(model.write(tmp_path / "joined.gguf"))
    assert checkpoint.tensors.keys() == apart.tensors.keys()
    assert all(np.array_equal(checkpoint.read(name), apart.read(name)) for name in apart.tensors)


def test_ggufs_yarn_is_followed_whole(in_gguf, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    yarn |= {"yarn_beta_fast": 16.0, "yarn_beta_slow": 2.0, "yarn_attn_factor": 1.5}
    model = in_gguf[0].changed({f"qwen35moe.rope.scaling.{key}": value for key, value in yarn.items()})
    rope = open_model(model.write(tmp_path / "m.gguf")).settings(QwenConfig).rope
    assert rope.yarn == Yarn(4, 64, beta_fast=16, beta_slow=2, truncate=True, attention_factor=1.5)


def test_ggufs_tokenizer_is_that_of_transformers(in_gguf, tmp_path):
    from transformers import Qwen3_5Tokenizer

    merges = [("Ġ", "a"), ("1", "2"), ("'", "S"), ("e", "Ì"), (".", "Ċ"), ("Ġ", "Ġ"), ("¤", "ķ"), ("ķ", "à")]
    keys = byte_tokenizer(258)
    tokens = keys["tokenizer.ggml.tokens"] + ["".join(pair) for pair in merges]
    keys |= {"tokenizer.ggml.pre": "qwen35", "tokenizer.ggml.merges": [" ".join(pair) for pair in merges]}
    keys |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [3, 3] + [1] * (len(tokens) - 2)}
    ours = open_model(in_gguf[0].changed(keys).write(tmp_path / "m.gguf")).tokenizer()
    theirs = Qwen3_5Tokenizer({token: number for number, token in enumerate(tokens)}, merges)
    text = "IT'S a cafe\u0301 of 1212.\n   a किताब"
    assert ours.encode(text).ids == theirs.encode(text)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("mlp_only_layers", [1]),
        ("mtp_use_dedicated_embeddings", True),
        ("norm_topk_prob", False),
        ("linear_key_head_dim", 256),
        ("linear_num_value_heads", 5),
        ("layer_types", ["linear_attention"] * 3),
        ("partial_rotary_factor", 0.5),
        ("sliding_window", 128),
    ],
)
@pytest.mark.parametrize("at_the_top", [False, True])
def test_a_key_that_is_not_followed_is_refused_by_name(tmp_path, key, value, at_the_top):
    config = {"model_type": "qwen3_5_moe", "text_config": dict(TEXT)}
    (config if at_the_top else config["text_config"])[key] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match=key):
        describe_model(open_model(tmp_path), Config())
