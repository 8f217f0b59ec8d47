"""Where each tensor lies in a checkpoint's safetensors files."""

import math
from pathlib import Path
from typing import Annotated

import msgspec

from ktlite.checkpoint.files import INDEX, Stamp, damaged, names_in, opened
from ktlite.checkpoint.safetensors.folder import read_index, weight_files
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError

ELEMENT_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1, "I32": 4, "I64": 8}

LONGEST_HEADER = 100_000_000  # the format's own limit

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


_decode_entry = msgspec.json.Decoder(_Entry).decode


def find_tensors(folder: Path) -> dict[str, Stored]:
    index = read_index(folder)
    tensors: dict[str, Stored] = {}
    for file in weight_files(folder, names_in(folder), index):
        found = _read_header(folder / file)
        if twice := found.keys() & tensors.keys():
            raise CheckpointError(
                f"{tensors[min(twice)].file} and {folder / file} both hold {min(twice)}. "
                "Remove the file that belongs to another copy of the model."
            )
        tensors |= found
    if absent := index.keys() - tensors.keys():
        raise damaged(folder / index[min(absent)], f"lacks the tensor {min(absent)}, which {INDEX} lists in it")
    return tensors


def _read_header(file: Path) -> dict[str, Stored]:
    with opened(file) as stream:
        stamp = Stamp.of(stream)
        start = stream.read(8)
        if start.startswith(b"GGUF"):
            raise CheckpointError(f"{file} is a GGUF file under another name. Name that file instead of its folder.")
        length = int.from_bytes(start, "little")
        size = stamp.size
        if length > LONGEST_HEADER:
            raise damaged(file, "has a broken header, or is no safetensors file")
        if 8 + length > size:
            raise damaged(file, f"is cut short: its {size} bytes end inside the header")
        entries = _parse(file, stream.read(length))
    tensors = {}
    end = 0
    for name in sorted(entries, key=lambda name: entries[name].data_offsets):
        entry = entries[name]
        first, last = entry.data_offsets
        if first < end or last < first:
            raise damaged(file, f"has a broken header: {name} overlaps another tensor")
        if entry.dtype in ELEMENT_BYTES and last - first != math.prod(entry.shape) * ELEMENT_BYTES[entry.dtype]:
            raise damaged(file, f"has a broken header: the shape of {name} does not match its bytes")
        tensors[name] = Stored(file, entry.dtype, entry.shape, 8 + length + first, last - first, stamp)
        end = last
    if 8 + length + end > size:
        raise damaged(file, f"is cut short: it has {size} of its {8 + length + end} bytes")
    if 8 + length + end < size:  # as when a download was resumed from the wrong place, which shifts the rest
        raise damaged(file, f"is too long: it has {size} bytes, and its header accounts for {8 + length + end}")
    return tensors


def _parse(file: Path, text: bytes) -> dict[str, _Entry]:
    """It makes no dicts and lists. Those of some 400,000 tensors would keep the garbage collector busy for seconds."""
    try:
        header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        return {name: _decode_entry(entry) for name, entry in header.items()}
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise damaged(file, f"has a broken header ({error})") from error
