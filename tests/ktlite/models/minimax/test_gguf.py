import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from ktlite.config import Config
from ktlite.engine.headers import describe_without_weights
from ktlite.errors import CheckpointError
from ktlite.models import open_model
from tests.checkpoints import random_ids
from tests.ktlite.engine.harness import largest_error, running
from tests.ktlite.models.minimax.checkpoints import transformers_model, write_m2, write_m3
from tests.ktlite.models.minimax.gguf_files import M3_IN_GGUF, minimax_as_gguf

write_m3_for_gguf = partial(write_m3, **M3_IN_GGUF)


def mixed(name):
    if "indexer" in name or "ffn_gate_inp" in name:
        return "F32"
    return "MXFP4" if "ffn_gate" in name else "Q8_0"


def joined(model, name, parts, axis):
    """As newer converters may write them."""
    for layer in range(2):
        own = [f"blk.{layer}.{part}.weight" for part in parts]
        array = np.concatenate([model.tensors[each][0] for each in own], axis)
        model = model.changed(tensors=dict.fromkeys(own) | {f"blk.{layer}.{name}.weight": (array, Type.Q8_0)})
    return model


@pytest.fixture(scope="module")
def m3(tmp_path_factory):
    return minimax_as_gguf(write_m3_for_gguf(tmp_path_factory.mktemp("m3")))


def assert_matches_transformers(model, folder):
    ids = random_ids(150)
    expected = transformers_model(folder)(input_ids=torch.tensor([ids])).logits[0]
    with running(model.write(folder / "gguf/m.gguf")) as harness:
        assert largest_error(harness.logits_of(ids, 145), expected) < 1e-4


def test_m2_with_joined_tensors(tmp_path):
    model = minimax_as_gguf(write_m2(tmp_path), lambda name: "Q8_0")
    model = joined(model, "attn_qkv", ["attn_q", "attn_k", "attn_v"], 0)
    assert_matches_transformers(joined(model, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1), tmp_path)


def test_m3_in_mixed_types(tmp_path):
    assert_matches_transformers(minimax_as_gguf(write_m3_for_gguf(tmp_path), mixed), tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"expert_gating_func": 1}, "expert_gating_func is 1"),
        ({"expert_shared_count": 2}, "expert_shared_count is 2"),
        ({"attention.sliding_window": 64}, "sliding_window, which ktlite does not follow"),
        ({"attention.indexer.top_k": None}, "indexer.top_k is missing"),
        ({"leading_dense_block_count": 3}, "leading_dense_block_count has a bad value"),
        ({"leading_dense_block_count": 2}, "lacks the tensor .*layers.1.mlp"),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}, 'rope_type is "linear"'),
    ],
)
def test_a_key_that_is_not_followed_is_refused(m3, tmp_path, keys, message):
    file = m3.changed({f"minimax-m3.{key}": value for key, value in keys.items()}).write(tmp_path / "m.gguf")
    with pytest.raises(CheckpointError, match=message):
        describe_without_weights(Config(model=str(file)))


def test_text_is_cut_at_capitals_and_after_three_digits(m3, tmp_path):
    cutter = open_model(m3.write(tmp_path / "m.gguf")).tokenizer().pre_tokenizer
    pieces = [piece for piece, _ in cutter.pre_tokenize_str("camelCase isn't 12345;\n/x")]
    assert pieces == ["camel", "Case", "Ġisn't", "Ġ", "123", "45", ";Ċ/", "x"]


def test_accents_are_composed_first(m3, tmp_path):
    tokenizer = open_model(m3.write(tmp_path / "m.gguf")).tokenizer()
    assert tokenizer.decode(tokenizer.encode("cafe\u0301").ids) == "caf\u00e9"


def test_the_front_end_reads_a_file_without_torch(m3, tmp_path):
    script = """
import sys
from pathlib import Path
from ktlite.models import check_config, open_model
check_config(open_model(Path(sys.argv[1])))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, m3.write(tmp_path / "m.gguf")], check=True)
