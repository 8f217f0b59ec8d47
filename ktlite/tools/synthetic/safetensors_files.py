"""Lays a synthetic checkpoint out in safetensors files."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from ktlite.checkpoint.files import INDEX
from ktlite.checkpoint.progress import progress
from ktlite.checkpoint.safetensors.headers import ELEMENT_BYTES
from ktlite.family.synthetic import Layout, Part, Role
from ktlite.tools.synthetic.folder import make_room
from ktlite.tools.synthetic.weights import Weights

_BLOCK = re.compile(r"(layers|mtp)\.(\d+)\.")


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    part: Part
    holds: Literal["values", "scales", "global scale", "calibration"]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]


Shard = dict[str, StoredTensor]


def write_safetensors(
    folder: Path, documents: dict[str, Any], parts: Mapping[str, Part], weights: Weights, sparse: bool
) -> None:
    shards = shards_of(parts)
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    holes = {name for name, tensor in tensors.items() if sparse and ".experts." in name and tensor.holds == "values"}
    size = sum(tensors[name].size for name in tensors.keys() - holes)
    index = {
        "metadata": {"total_size": sum(tensor.size for tensor in tensors.values())},
        "weight_map": {name: file for file in shards for name in shards[file]},
    }
    json_files = documents | {INDEX: index}
    make_room(folder, [*json_files, *shards], size)
    for name, document in json_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(msgspec.json.encode(document))
    with progress("Writing", size) as advance, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as writers:
        list(writers.map(lambda file: _write_shard(folder / file, shards[file], weights, holes, advance), shards))


def shards_of(parts: Mapping[str, Part]) -> dict[str, Shard]:
    """As DeepSeek does it: a file for the embedding, one for each layer, the head's, and one for each draft block."""
    shards: dict[tuple[int, int], Shard] = defaultdict(dict)
    for name, part in parts.items():
        if part.role is Role.EMBEDDING:
            place = 0, 0
        elif block := _BLOCK.search(name):
            place = 3 if name.startswith("mtp.") else 1, int(block[2])
        else:
            place = 2, 0
        shards[place] |= _stored_tensors(name, part)
    count = len(shards)
    return {f"model-{n:05}-of-{count:05}.safetensors": shards[place] for n, place in enumerate(sorted(shards), 1)}


def _stored_tensors(name: str, part: Part) -> Shard:
    layout = part.storage
    if not isinstance(layout, Layout):
        return {name: StoredTensor(part.shape, layout, part, "values")}
    rows, columns = part.shape
    codes_shape = (rows, columns // 2 if layout.is_fp4 else columns)
    scales_shape = (math.ceil(rows / layout.block[0]), math.ceil(columns / layout.block[1]))
    by_suffix = {
        layout.codes_suffix: StoredTensor(codes_shape, layout.codes_dtype, part, "values"),
        layout.scales_suffix: StoredTensor(scales_shape, layout.scales_dtype, part, "scales"),
        layout.global_scale_suffix: StoredTensor((), "F32", part, "global scale"),
        layout.calibration_suffix: StoredTensor((), "F32", part, "calibration"),
    }
    return {name.removesuffix("weight") + suffix: tensor for suffix, tensor in by_suffix.items() if suffix}


def _write_shard(path: Path, shard: Shard, weights: Weights, holes: set[str], advance: Callable[[int], None]) -> None:
    names = sorted(shard, key=lambda name: (-ELEMENT_BYTES[shard[name].dtype], name))  # widest first keeps all aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = shard[name]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (offset, offset + tensor.size)}
        offset += tensor.size
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            if name in holes:
                file.seek(shard[name].size, os.SEEK_CUR)
            else:
                advance(sum(file.write(piece.data) for piece in _pieces(name, shard[name], weights)))
        file.truncate()  # to its full length, should it end in a hole


def _pieces(name: str, tensor: StoredTensor, weights: Weights) -> Iterable[np.ndarray]:
    match tensor.holds:
        case "values":
            return weights.values(name, tensor.part)
        case "scales":
            return [weights.scales(name, tensor.part, tensor.shape)]
        case "global scale":
            return [weights.global_scale(tensor.part)]
        case "calibration":
            return [np.ones(1, np.float32)]
