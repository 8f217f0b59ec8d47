"""Each kind of draft file against the same head inside a safetensors checkpoint."""

import re

import numpy as np
import pytest
import torch

from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.errors import KtliteError
from ktlite.family.weights import WeightReader
from ktlite.models import open_model
from tests.checkpoints import random_ids, write_v4
from tests.gguf_files import GgufModel, v4_as_gguf
from tests.ktlite.engine.harness import running

SMALL = {"num_hidden_layers": 2, "n_routed_experts": 4, "hidden_size": 128, "moe_intermediate_size": 128}
DSPARK = {"dspark_target_layer_ids": [0, 1], "dspark_markov_rank": 64, "dspark_noise_token_id": 7}
DSPARK_KEYS = {"dflash.block_size": 5, "dflash.target_layers": [1, 2], "tokenizer.ggml.mask_token_id": 7}
RENAMES = {
    "ds4": {},
    "mtp": {
        r"mtp.0.hc_head": "output_hc",
        r"mtp.0.([eh]norm)": r"blk.2.nextn.\1",
        r"mtp.0.norm": "blk.2.nextn.shared_head_norm",
        r"mtp.0": "blk.2",
    },
    "dspark": {
        r"mtp.0.main_proj": "fc",
        r"mtp.0.main_norm": "enc.output_norm",
        r"mtp.1.hc_head": "output_hc",
        r"mtp.1.norm": "output_norm",
        r"mtp.1.markov_head.markov_gate": "markov_w1",  # `v4_as_gguf` takes w1 and w2 for an expert's
        r"mtp.1.markov_head.markov_down": "markov_w2",
        r"mtp.1.confidence_head.proj": "conf_proj",
        r"mtp": "blk",
    },
}


def write(folder, kind):
    """The safetensors checkpoint, the model's GGUF file and the head's."""
    changes = DSPARK | {"compress_ratios": [0, 4, 0, 0]} if kind == "dspark" else {"compress_ratios": [0, 4, 0]}
    whole = v4_as_gguf(write_v4(folder / "official", **SMALL, **changes))
    head = {name: tensor for name, tensor in whole.tensors.items() if name.startswith("mtp.")}
    model = whole.changed(tensors=dict.fromkeys(head))
    for pattern, replacement in RENAMES[kind].items():
        head = {re.sub(pattern, replacement, name): tensor for name, tensor in head.items()}
    if kind == "mtp":
        (e_proj, dtype), (h_proj, _) = (head.pop(f"blk.2.{part}_proj.weight") for part in "eh")
        head["blk.2.nextn.eh_proj.weight"] = (np.concatenate([e_proj, h_proj], 1), dtype)
        head |= {name: model.tensors[name] for name in ("token_embd.weight", "output.weight", "output_norm.weight")}
    draft = GgufModel("dflash", DSPARK_KEYS, head) if kind == "dspark" else GgufModel("deepseek4", {}, head)
    return folder / "official", model.write(folder / "m.gguf"), str(draft.write(folder / "draft.gguf"))


def values(checkpoint, name):
    weights = WeightReader(checkpoint, torch.device("cpu"), lambda size: None)
    if (scale := name.replace(".weight", ".scale")) != name and scale in checkpoint.tensors:
        return weights.floats(name) * torch.exp2(weights.floats(scale) - 127).kron(torch.ones(128, 128))
    return weights.floats(name)


@pytest.mark.parametrize("kind", RENAMES)
def test_the_head_has_the_official_weights(tmp_path, kind):
    folder, model, draft = write(tmp_path, kind)
    official = open_model(folder)
    joined = open_model(model, draft=draft)
    joined.check_downloads()
    expected, got = (describe_model(checkpoint, Config()) for checkpoint in (official, joined))
    assert (got.draft_head, got.experts) == (expected.draft_head, expected.experts) and got.draft_head
    assert all(joined.config[key] == value for key, value in official.config.items() if key.startswith("dspark"))
    for name in joined.tensors:
        if name.startswith("mtp.") and ".experts." not in name:
            assert torch.equal(values(joined, name), values(official, name)), name
    for matrix, official_matrix in zip(got.read_expert(2, 3), expected.read_expert(2, 3), strict=True):
        assert np.array_equal(matrix.decode(), official_matrix.decode())


def test_drafting_leaves_the_reply_as_it_is(tmp_path):
    folder, model, draft = write(tmp_path, "dspark")
    with running(folder) as harness:
        expected = harness.generate(random_ids(20), 12)
    with running(model, draft=draft, speculate="dspark") as harness:
        assert harness.generate(random_ids(20), 12) == expected


def test_a_file_or_a_model_that_does_not_suit_is_refused(tmp_path, granite_gguf):
    folder, model, draft = write(tmp_path, "mtp")
    for path, head, message in [
        (model, model, "holds no MTP or DSpark head"),
        (model, tmp_path / "typo", "typo is missing"),
        (folder, draft, "--draft is for GGUF models"),
        (granite_gguf.write(tmp_path / "granite.gguf"), draft, "cannot use a draft head"),
    ]:
        with pytest.raises(KtliteError, match=message):
            open_model(path, draft=str(head))
