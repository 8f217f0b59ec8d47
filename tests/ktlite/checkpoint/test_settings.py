"""Every key of a config is read, known to be harmless, or refused by name."""

import copy
import json
from pathlib import Path
from typing import Any

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from ktlite.checkpoint.settings import read_settings
from ktlite.errors import CheckpointError
from ktlite.models import FOLDERS, family_module
from tests.checkpoints import GRANITE, V4
from tests.ktlite.models.deepseek_v41.checkpoints import V41
from tests.ktlite.models.minimax.checkpoints import M2, m3_config
from tests.ktlite.models.qwen3_5.checkpoints import TEXT as QWEN

YARN = V4["rope_scaling"]
TABLES = {"main": {"rope_type": "default"}, "compress": YARN}
EXAMPLES = {
    "deepseek_v4": V4 | {"rope_parameters": TABLES},
    "deepseek_v41": V41,
    "granitemoe": GRANITE | {"rope_parameters": {}},
    "minimax_m2": M2 | {"rope_parameters": {"rope_type": "default"}},
    "minimax_m3_vl": m3_config(),
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "text_config": QWEN, "vision_config": {"depth": 1}},
    "qwen3_5_moe_text": QWEN,
}
V4_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


def read(config):
    return read_settings(config, family_module(config, "config").Config, Path("config.json"))


def refusal(config):
    with pytest.raises(CheckpointError, match=r"^config\.json ") as error:
        read(config)
    return str(error.value)


def objects_in(config, place=""):
    yield place, config
    for key, value in config.items():
        if isinstance(value, dict) and key != "vision_config":  # only images depend on it, and they check it
            yield from objects_in(value, f"{place}{key}.")


def as_transformers_saves(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return json.loads(AutoConfig.from_pretrained(folder).to_json_string(use_diff=False))


@pytest.mark.parametrize("model_type", FOLDERS)
def test_an_unknown_key_is_refused_by_name_at_any_depth(model_type):
    config = json.loads(json.dumps(EXAMPLES[model_type]))
    read(config)
    for place, inner in list(objects_in(config)):
        inner["logit_cap"] = 30
        assert f'sets "{place}logit_cap", which' in refusal(config)
        inner["logit_cap"] = None
        read(config)


@pytest.mark.parametrize("stored", [{"inner": {"cap": 1}}, {"inner": [{"cap": 1}]}])
def test_a_field_without_a_struct_hides_no_key(stored):
    class Careless(msgspec.Struct):
        inner: Any

    with pytest.raises(CheckpointError, match=r'"inner\.(0\.)?cap"'):
        read_settings(stored, Careless, Path("config.json"))


@pytest.mark.parametrize(
    ("base", "change", "name"),
    [
        *(
            (V4, {key: value}, key)
            for key, value in {
                "attention_bias": True,
                "mlp_bias": True,
                "num_key_value_heads": 2,
                "n_shared_experts": 2,
                "scoring_func": "sigmoid",
                "topk_method": "greedy",
                "norm_topk_prob": False,
                "n_group": 4,
                "hidden_act": "gelu",
                "tie_word_embeddings": True,
                "compress_rates": {"compressed_sparse_attention": 8, "heavily_compressed_attention": 128},
                "partial_rotary_factor": 0.25,
                "num_local_experts": 5,
                "intermediate_size": 128,
                "layer_types": V4_LAYERS[::-1],
                "mlp_layer_types": ["moe"] * 3,
                "per_layer_config": {"1": {"sliding_window": 64}},
            }.items()
        ),
        *(
            (V4, {"rope_scaling": YARN | {key: value}}, key)
            for key, value in {
                "type": "linear",
                "rope_type": "default",
                "attention_factor": 1.2,
                "mscale": 0.7,
                "truncate": False,
                "rope_theta": 5e5,
                "partial_rotary_factor": 1.0,
                "factor": None,
            }.items()
        ),
        (V4, {"rope_scaling": {"factor": 4}}, "rope_type"),
        (V4, {"rope_parameters": YARN | {"factor": 4}}, "rope_scaling and rope_parameters disagree"),
        (V4, {"rope_parameters": {"rope_type": "default"}}, "rope_scaling and rope_parameters disagree"),
        (V4, {"rope_parameters": TABLES | {"compress": {}}}, "rope_parameters.compress disagree"),
        (V4, {"rope_parameters": TABLES | {"main": {"rope_theta": 5}}}, "rope_parameters.main.rope_theta"),
        (V4, {"rope_parameters": TABLES | {"main": YARN}}, "main has YaRN"),
        (V4, {"rope_parameters": {"compress": YARN}}, "main and compress"),
        (V4, {"num_hash_layers": None, "mlp_layer_types": ["moe", "hash_moe", "moe"]}, "mlp_layer_types"),
        (V4, {"compress_ratios": None}, "compress_ratios or layer_types"),
        (V4, {"quantization_config": {"weight_block_size": [32, 32]}}, "quantization_config.weight_block_size"),
        (GRANITE, {"rope_parameters": YARN}, "rope_parameters.type"),
        (GRANITE, {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling.rope_type"),
        (GRANITE, {"rope_parameters": {"rope_theta": 7.0}}, "rope_theta and rope_parameters.rope_theta disagree"),
        (GRANITE, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        (GRANITE, {"head_dim": 64}, "head_dim"),
        (GRANITE, {"sliding_window": 64}, "sliding_window"),
        (GRANITE, {"attention_bias": True}, "attention_bias"),
        (GRANITE, {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_maths_is_refused_by_name(base, change, name):
    assert name in refusal(base | change)


@pytest.mark.parametrize("base", [V4, GRANITE])
def test_bookkeeping_changes_nothing(base):
    added = {
        "_name_or_path": "runs/7",
        "_attn_implementation_autoset": True,
        "unsloth_fixed": True,
        "unsloth_version": "2026.1",
        "pad_token_id": 3,
        "attention_dropout": 0.1,
        "router_aux_loss_coef": 0.01,
        "gradient_checkpointing": True,
        "pretraining_tp": 1,
        "auto_map": {"AutoConfig": "modeling.Config"},
        "id2label": {"0": "LABEL_0"},
        "temperature": 0.6,
        "pruned_heads": {},
    }
    assert read(base | added) == read(base)


@pytest.mark.parametrize("release", ["flash", "flash-0731", "pro", "tiny", "tiny-dspark"])
def test_v4_means_the_same_once_transformers_has_saved_it(shared_data, tmp_path, release):
    published = json.loads((shared_data / "deepseek-v4" / release / "config.json").read_text())
    before = read(published)
    after = read(as_transformers_saves(published, tmp_path))
    assert after.given_ratios is None and after.rope_scaling is None
    assert after.compress_ratios == tuple(published["compress_ratios"][: published["num_hidden_layers"]])
    assert after.num_hash_layers == published["num_hash_layers"]
    assert after.rope == before.rope and after.rope.yarn.factor == 16


def test_granite_means_the_same_once_transformers_has_saved_it(tmp_path):
    saved = as_transformers_saves(GRANITE, tmp_path)
    assert "rope_theta" not in saved and read(saved).rope_base == GRANITE["rope_theta"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 256) | st.floats(allow_nan=False) | st.sampled_from(["yarn", "moe"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*YARN, *TABLES]), inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.parametrize("model_type", FOLDERS)
@settings(max_examples=200, derandomize=True, deadline=None)
@given(data=st.data())
def test_any_value_is_read_or_refused_in_one_line(model_type, data):
    config = copy.deepcopy(EXAMPLES[model_type])
    changed, view = config, read(config)
    if "text_config" in config and data.draw(st.booleans()):
        changed, view = config["text_config"], view.text_config
    changed[data.draw(st.sampled_from([*view.__struct_encode_fields__, *view.fixed]))] = data.draw(VALUES)
    try:
        result = read(config)
        assert (getattr(result, "text_config", None) or result).vocab_size > 0
    except CheckpointError as error:
        assert "\n" not in str(error)
