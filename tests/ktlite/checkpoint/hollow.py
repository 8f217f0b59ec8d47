"""Checkpoints of DeepSeek-V4's real sizes that take no room."""

import gzip
import json
import math
import shutil

import msgspec

from ktlite.checkpoint.safetensors.headers import ELEMENT_BYTES
from ktlite.models.deepseek_v4.config import Config
from ktlite.models.deepseek_v4.tensors import expected_tensors
from ktlite.tools.synthetic.description import model_config
from tests.ktlite.checkpoint.editing import INDEX, write_sparse


def write_from_config(folder, width, layers=None, experts=None):
    config, header, end = model_config(width, layers, experts, None), {}, 0
    for name, expected in expected_tensors(msgspec.convert(config, Config)).items():
        dtype = "F32" if "hc_" in name else expected.dtypes[0]
        start, end = end, end + math.prod(expected.shape) * ELEMENT_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": expected.shape, "data_offsets": (start, end)}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_sparse(folder / "model.safetensors", header)
    return folder


def write_from_manifest(folder, release):
    manifest = json.loads(gzip.decompress((release / "manifest.json.gz").read_bytes()))
    folder.mkdir(exist_ok=True)
    shutil.copy(release / "config.json", folder)
    for file, contents in manifest.items():
        write_sparse(folder / file, {name: each for name, each in contents["tensors"].items() if name[0] != "_"})
    weight_map = {name: file for file, contents in manifest.items() for name in contents["tensors"]}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder
