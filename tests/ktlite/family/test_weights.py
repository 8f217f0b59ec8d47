"""Bad values are refused while the engine loads, whichever path reads them."""

import re
import shutil
import struct

import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.errors import CheckpointError
from tests.ktlite.engine.harness import DEVICES, running

BF16_NAN, BF16_MINUS_INFINITY = b"\xc0\x7f", b"\x80\xff"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "name", "value", "fault"),
    [
        ("v4", "embed.weight", BF16_NAN, "NaN or infinity"),
        ("v4", "layers.1.hc_ffn_base", struct.pack("f", float("inf")), "NaN or infinity"),
        ("v4", "layers.1.attn.indexer.wq_b.weight", b"\xff", "NaN or infinity"),
        ("v4", "layers.2.ffn.shared_experts.w3.scale", b"\xff", "NaN or infinity"),
        ("v4", "layers.2.ffn.experts.11.w2.scale", b"\xff", "NaN or infinity"),
        ("v4", "layers.0.ffn.gate.tid2eid", struct.pack("q", 12), "values outside 0 to 11"),
        ("granite", "model.layers.1.self_attn.k_proj.weight", BF16_MINUS_INFINITY, "NaN or infinity"),
        ("granite", "model.layers.1.block_sparse_moe.input_linear.weight", BF16_NAN, "NaN or infinity"),
        ("granite", "model.layers.0.block_sparse_moe.output_linear.weight", BF16_MINUS_INFINITY, "NaN or infinity"),
    ],
)
def test_one_bad_value_names_its_tensor(request, tmp_path, device, family, name, value, fault):
    folder = shutil.copytree(request.getfixturevalue(f"{family}_folder"), tmp_path / "model")
    stored = open_checkpoint(folder).tensors[name]
    with stored.file.open("r+b") as file:
        file.seek(stored.offset + stored.size - 2 * len(value))
        file.write(value)
    message = re.escape(f"{stored.file} holds {fault} in {name}.")
    with pytest.raises(CheckpointError, match=message), running(folder, device=device):
        pass
