"""Where each tensor lies in a checkpoint's safetensors files."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ktlite.errors import CheckpointError

INDEX = "model.safetensors.index.json"
ELEMENT_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "I32": 4, "I64": 8}


class Stored(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.MsgspecError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Download it again.") from error


def find_tensors(folder: Path) -> dict[str, Stored]:
    if (folder / INDEX).exists():
        names = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
    else:
        names = ["model.safetensors"]
    return {name: stored for file in names for name, stored in _read_header(folder / file).items()}


def _read_header(file: Path) -> dict[str, Stored]:
    try:
        with file.open("rb") as stream:
            length, size = int.from_bytes(stream.read(8), "little"), file.stat().st_size
            if length + 8 > size:
                raise CheckpointError(f"{file} is cut short, or is no safetensors file. Download it again.")
            header = msgspec.json.decode(stream.read(length), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (OSError, msgspec.MsgspecError) as error:
        raise CheckpointError(f"Cannot read {file}: {error}. Download it again.") from error
    tensors = {}
    for name, entry in entries.items():
        first, last = entry.data_offsets
        if 8 + length + last > size:
            raise CheckpointError(f"{file} ends before its tensor {name}. Download it again.")
        if entry.dtype in ELEMENT_BYTES and last - first != math.prod(entry.shape) * ELEMENT_BYTES[entry.dtype]:
            raise CheckpointError(f"{file} has a broken header: {name} does not fill its bytes. Download it again.")
        tensors[name] = Stored(file, entry.dtype, entry.shape, 8 + length + first, last - first)
    return tensors
