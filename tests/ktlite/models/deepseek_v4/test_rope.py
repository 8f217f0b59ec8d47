import json

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from ktlite.models.deepseek_v4.config import Config
from ktlite.models.deepseek_v4.rope import rotary_frequencies


@pytest.mark.parametrize("release", ["flash", "flash-0731", "pro"])
@pytest.mark.parametrize(("ratio", "table"), [(0, "window"), (4, "compressed"), (128, "compressed")])
def test_the_tables_of_the_real_models(shared_data, release, ratio, table):
    folder = shared_data / "deepseek-v4"
    config = msgspec.convert(json.loads((folder / release / "config.json").read_text()), Config)
    expected = load_file(folder / "ops.safetensors")[f"rope.freq.{table}"]
    torch.testing.assert_close(rotary_frequencies(config, ratio), expected, rtol=1e-6, atol=0)
