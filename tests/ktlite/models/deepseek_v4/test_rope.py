import json
import shutil

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from ktlite.models.deepseek.rope import rotary_frequencies
from ktlite.models.deepseek_v4.config import Config
from tests.ktlite.checkpoint.editing import edit_json
from tests.ktlite.engine.harness import running


@pytest.mark.parametrize("release", ["flash", "flash-0731", "pro"])
@pytest.mark.parametrize(("ratio", "table"), [(0, "window"), (4, "compressed"), (128, "compressed")])
def test_the_tables_of_the_real_models(shared_data, release, ratio, table):
    folder = shared_data / "deepseek-v4"
    config = msgspec.convert(json.loads((folder / release / "config.json").read_text()), Config)
    expected = load_file(folder / "ops.safetensors")[f"rope.freq.{table}"]
    torch.testing.assert_close(rotary_frequencies(config, ratio), expected, rtol=1e-6, atol=0)


def moved_to_one_table(config):
    config["rope_parameters"] = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}


def moved_to_two_tables(config):
    config["rope_parameters"] = {
        "main": {"rope_type": "default", "rope_theta": config.pop("rope_theta")},
        "compress": config.pop("rope_scaling") | {"rope_type": "yarn", "rope_theta": config["compress_rope_theta"]},
    }


@pytest.mark.parametrize("move", [moved_to_one_table, moved_to_two_tables])
def test_yarn_under_rope_parameters_gives_the_golden_tokens(shared_data, tmp_path, move):
    folder = shutil.copytree(shared_data / "deepseek-v4/tiny", tmp_path / "model", copy_function=shutil.copyfile)
    edit_json(folder / "config.json", move)
    golden = load_file(folder / "expected.safetensors")
    prompt = golden["input_ids"][: int(golden["greedy.prompt_length"])].tolist()
    with running(folder) as harness:
        assert harness.generate(prompt, 8) == golden["greedy.ids"][:8].tolist()
