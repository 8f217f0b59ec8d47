"""Plans for DeepSeek-V4-Flash's popular GGUF files, from their real listings."""

import gzip
import json
import math
import os
import struct

import gguf
import pytest

from ktlite.config import Config
from ktlite.engine.headers import describe_without_weights
from ktlite.family.contract import PRECISIONS
from ktlite.plan import make_plan
from tests.ktlite.plan.machines import machine

FILES = "MXFP4_MOE MXFP4_MOE-BF16 Q8_0 ds4-IQ2XXS ds4-Q4K UD-IQ1_S UD-IQ1_M UD-Q2_K_XL UD-Q4_K_XL"


def write_hollow(file, metadata, shapes, types):
    """`metadata` is a GGUF file without tensors, whose last key is a false flag."""
    end_of_keys = metadata.rindex(b"add_eos_token") + len("add_eos_token") + 5
    header = bytearray(metadata[:end_of_keys])
    struct.pack_into("<Q", header, 8, len(shapes))
    offset = 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[types[name]]
        fields = (len(name), name.encode(), len(shape), *shape[::-1], kind, offset)
        header += struct.pack(f"<Q{len(name)}sI{len(shape)}QIQ", *fields)
        block, size = gguf.GGML_QUANT_SIZES[kind]
        offset += gguf.GGUFWriter.ggml_pad(math.prod(shape) // block * size, 32)
    file.write_bytes(header)
    os.truncate(file, gguf.GGUFWriter.ggml_pad(len(header), 32) + offset)


@pytest.mark.parametrize("name", FILES.split())
def test_every_byte_has_a_place(shared_data, tmp_path, name):
    listings = json.loads(gzip.decompress((shared_data / "gguf/listings.json.gz").read_bytes()))
    metadata = gzip.decompress((shared_data / "gguf/flash-0731-metadata.gguf.gz").read_bytes())
    listing = listings["files"][name]
    write_hollow(tmp_path / "m.gguf", metadata, listings["shapes"], listing["types"])
    model = describe_without_weights(Config(model=str(tmp_path), device="cpu"))
    is_small = listing["tensor_bytes"] < 88e9
    plan = make_plan(model, PRECISIONS["fast"], Config(), machine(gpu=24, ram=96 if is_small else 384))
    in_ram = plan.host.parts["experts"] + plan.host.parts["embedding"]
    assert plan.device.parts["dense weights"] + in_ram == listing["tensor_bytes"]
    assert plan.device.hot_slots > 0 and plan.host.gpu_only == 0
