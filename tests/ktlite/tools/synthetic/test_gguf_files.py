import gzip
import json

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from cpu_experts.formats import GGUF_FORMATS
from ktlite.errors import ConfigError
from ktlite.models import open_model
from ktlite.tools.synthetic import gguf_files, write_checkpoint
from ktlite.tools.synthetic.description import families, model_config
from ktlite.tools.synthetic.noise import Noise
from tests.ktlite.engine.harness import running

SMALL = {"layers": 2, "experts": 8, "pattern": "official"}


def test_splits_count_and_route_as_the_safetensors_files_do(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_files, "_SPLIT_BYTES", 5 << 20)
    folder = write_checkpoint(tmp_path / "gguf", gguf=True, expert_types="q8_0", **SMALL)
    files = sorted(folder.iterdir())
    assert len(files) > 1
    tensors = {each.name: each.data for file in files for each in gguf.GGUFReader(file).tensors}
    plain = write_checkpoint(tmp_path / "plain", **SMALL)
    official = {name: each for file in plain.glob("*.safetensors") for name, each in load_file(file).items()}
    for name, official_name in {
        "token_embd.weight": "embed.weight",
        "blk.0.ffn_gate_tid2eid.weight": "layers.0.ffn.gate.tid2eid",
        "blk.1.ffn_gate_inp.weight": "layers.1.ffn.gate.weight",
    }.items():
        np.testing.assert_allclose(tensors[name], official[official_name].float(), rtol=0.01)

    tokenizer = open_model(folder).tokenizer()
    prompt = tokenizer.encode(" w50 w500 w501").ids
    assert prompt == [50, 500, 501]
    with running(folder, precision="fast") as harness:
        assert tokenizer.decode(harness.generate(prompt, 3)) == " w502 w503 w504"


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_random_blocks_have_the_wanted_size(name):
    (blocks,) = Noise(1 << 16, seed=0).windows(name, 5e-4, 128, np.random.default_rng(0))
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    assert values.std() == pytest.approx(5e-4, rel=0.5)
    assert abs(values.mean()) < 1e-4


def test_full_depth_has_the_tensors_of_ds4s_file(shared_data):
    inventory = json.loads(gzip.decompress((shared_data / "gguf/ds4-inventory.json.gz").read_bytes()))
    config = model_config("flash", None, None, None)
    family = families()["deepseek_v4"]
    contents = family.gguf(config, family.parts(config, None), ("IQ2_XXS", "Q2_K"))
    types = {name: kind for name, (kind, _) in contents.tensors.items()}
    assert types == {tensor["name"]: tensor["type"] for tensor in inventory["tensors"]}


def test_only_a_synthetic_model_is_replaced(tmp_path):
    write_checkpoint(tmp_path, gguf=True, expert_types="Q4_0", **SMALL)
    write_checkpoint(tmp_path, **SMALL)
    assert not list(tmp_path.glob("*.gguf"))
    (tmp_path / "synthetic.gguf").write_text("mine")
    with pytest.raises(ConfigError, match="not as this command wrote it"):
        write_checkpoint(tmp_path, gguf=True, expert_types="Q4_0", **SMALL)
    assert (tmp_path / "synthetic.gguf").read_text() == "mine"
