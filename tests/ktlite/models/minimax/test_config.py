"""Every key is followed, or refused by name."""

import gzip
import json
from pathlib import Path

import pytest

from ktlite.checkpoint.settings import read_settings
from ktlite.errors import CheckpointError
from ktlite.models import family_module
from tests.ktlite.models.minimax.checkpoints import M2, m3_config


def settings(config):
    return read_settings(config, family_module(config, "config").Config, Path("config.json"))


def test_the_published_configs(shared_data):
    files = sorted(shared_data.glob("minimax-m?/*/config.json*"))
    assert len(files) == 6
    for file in files:
        config = settings(json.loads(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_text()))
        text = getattr(config, "text_config", config)
        assert text.rope == (64, 5e6, None)
        if text is not config:
            assert text.moe_layers == text.sparse_layers == list(range(3, 60))
            assert text.indexer == (128, 128, 16, 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (M2 | {"attn_type_list": [1, 0]}, "attn_type_list"),
        (M2 | {"qk_norm_type": "per_head"}, "qk_norm_type"),
        (M2 | {"scoring_func": "softmax"}, "scoring_func"),
        (M2 | {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        (M2 | {"sliding_window": 128}, "sliding_window"),
        (M2 | {"partial_rotary_factor": 0.25}, "rotary_dim and partial_rotary_factor disagree"),
        (M2 | {"rotary_dim": 64}, "rotary_dim .* 64 of 32"),
        (M2 | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 'rope_type is "llama3"'),
        (M2 | {"rope_scaling": {"factor": 8.0}}, "rope_type is not yarn"),
        (M2 | {"head_dim": 512}, "head_dim"),
        (M2 | {"quantization_config": {"quant_method": "awq"}}, "quant_method"),
        (m3_config(rotary_dim=64), "rotary_dim and partial_rotary_factor disagree"),
        (m3_config({"sparse_init_block": 1}), "sparse_init_block"),
        (m3_config({"sparse_local_block": 0}), "sparse_local_block"),
        (m3_config({"sparse_local_block": 4}), "sparse_local_block exceeds"),
        (m3_config({"sparse_block_size": 48}), "sparse_block_size"),
        (m3_config({"sparse_score_type": "mean"}), "sparse_score_type"),
        (m3_config({"sparse_num_index_heads": 1}), "sparse_num_index_heads and num_key_value_heads"),
        (m3_config({"sparse_index_dim": 16}), "sparse_index_dim is less"),
        (m3_config({"sparse_disable_index_value": [0, 0, 1]}), "sparse_disable_index_value"),
        (m3_config({"index_cache_dtype": "fp4"}), "index_cache_dtype"),
        (m3_config(index_topk_blocks=5), "sparse_topk_blocks and index_topk_blocks disagree"),
        (m3_config(moe_layer_freq=[0, 1]), "moe_layer_freq has 2 entries"),
        (m3_config(moe_layer_freq=[0, 0, 0]), "no layer with experts"),
        (m3_config(attention_output_gate=True), "attention_output_gate"),
        (m3_config(use_gemma_norm=False), "use_gemma_norm"),
        (m3_config(hidden_act="gelu"), "hidden_act"),
        (m3_config() | {"num_reward_heads": 1}, "num_reward_heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_key(config, message):
    with pytest.raises(CheckpointError, match=message):
        settings(config)


@pytest.mark.parametrize("factor", [{}, {"partial_rotary_factor": 0.25}])
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(32, 64), (64, 16), (128, 64)])
def test_a_config_that_transformers_saved_rotates_what_transformers_does(head_dim, rotary_dim, factor):
    modeling = pytest.importorskip("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl")
    config = modeling.MiniMaxM3VLTextConfig(head_dim=head_dim, rotary_dim=rotary_dim, **factor)
    saved = {"model_type": "minimax_m3_vl", "text_config": config.to_dict()}
    assert settings(saved).text_config.rope.channels == 2 * len(modeling.MiniMaxM3VLRotaryEmbedding(config).inv_freq)


def test_yarn_lengthens_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert settings(M2 | {"rope_scaling": yarn}).rope.context(4096) == 16384
