"""One GGUF file's header: its metadata, and where each tensor lies.

The gguf package's own reader takes 8 s on a header with V4's tokenizer, and trusts its counts.
"""

import io
import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from cpu_experts.formats import GGUF_FORMATS
from ktlite.checkpoint.checkpoint import FLOATS
from ktlite.checkpoint.files import Stamp, damaged, opened
from ktlite.checkpoint.stored import Stored
from ktlite.errors import CheckpointError

MAGIC = b"GGUF"
LONGEST_HEADER = 1 << 25  # V4's has 5 MB. A damaged count in a file of 100 GB must not be followed to its end

_VERSIONS = (2, 3)
_MOST_DIMENSIONS = 4
_PLAIN_TYPES = (*FLOATS, "I32", "I64")
_NUMBERS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class Header(NamedTuple):
    file: Path
    stamp: Stamp
    metadata: dict[str, Any]
    tensors: dict[str, Stored]  # under GGUF's names, in the order of their bytes


class _Entry(NamedTuple):
    offset: int  # from the start of the tensors
    name: str
    type_id: int
    shape: tuple[int, ...]  # in torch's order


def read_header(file: Path) -> Header:
    with opened(file) as stream:
        stamp = Stamp.of(stream)
        try:
            metadata, entries = _Parser(stream).parse()
        except EOFError:
            raise damaged(file, f"is cut short: its {stamp.size} bytes end inside the header") from None
        except ValueError as error:
            raise damaged(file, f"has a broken header: {error}") from None
        length = stream.tell()
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise damaged(file, "has a broken header: general.alignment is no power of two")
    return Header(file, stamp, metadata, _place_tensors(file, stamp, entries, length, alignment))


def ends_inside_header(start: bytes) -> bool:
    """Whether more of a file than this is needed to read its header, or to say what is wrong with that."""
    try:
        _Parser(io.BytesIO(start)).parse()
    except EOFError:
        return True
    except ValueError:
        pass
    return False


def _place_tensors(file: Path, stamp: Stamp, entries: list[_Entry], length: int, alignment: int) -> dict[str, Stored]:
    start = length + -length % alignment
    end = length
    tensors = {}
    for entry in sorted(entries):
        kind = _supported_type(file, entry)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if entry.shape[-1] % block:
            raise damaged(file, f"has a broken header: the rows of {entry.name} are not whole blocks of {kind.name}")
        # Writers leave no gap, so one shows a wrong type, shape or offset.
        if start + entry.offset != end + -end % alignment:
            raise damaged(file, f"has a broken header: {entry.name} does not start where the tensor before it ends")
        if entry.name in tensors:
            raise damaged(file, f"has a broken header: it lists {entry.name} twice")
        size = math.prod(entry.shape) // block * block_bytes
        tensors[entry.name] = Stored(file, kind.name, entry.shape, start + entry.offset, size, stamp)
        end = start + entry.offset + size
    if stamp.size < end:
        raise damaged(file, f"is cut short: it has {stamp.size} of its {end} bytes")
    if stamp.size > end + -end % alignment:  # as when a download was resumed from the wrong place
        raise damaged(file, f"is too long: it has {stamp.size} bytes, and its header accounts for {end}")
    return tensors


def _supported_type(file: Path, entry: _Entry) -> GGMLQuantizationType:
    try:
        kind = GGMLQuantizationType(entry.type_id)
    except ValueError:
        shown = f"the unknown type id {entry.type_id}, as forks of llama.cpp write"
    else:
        if kind.name in _PLAIN_TYPES or kind.name in GGUF_FORMATS:
            return kind
        shown = f"the unsupported type {kind.name} (id {entry.type_id})"
    known = ", ".join([*FLOATS, *GGUF_FORMATS])
    raise CheckpointError(f"{file} stores {entry.name} in {shown}. Use a file whose types are among {known}.")


class _Parser:
    """Raises EOFError where the stream ends too soon, and ValueError for any other fault."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._room = LONGEST_HEADER

    def parse(self) -> tuple[dict[str, Any], list[_Entry]]:
        if self._bytes(len(MAGIC)) != MAGIC:
            raise ValueError("it does not start as a GGUF file does")
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}, and ktlite reads 2 and 3 in little-endian order")
        self._require_room(8 * (tensor_count + key_count), f"a count of {tensor_count} tensors and {key_count} keys")
        metadata = {}
        for _ in range(key_count):
            key = self._string()
            if key in metadata:
                raise ValueError(f"it has the key {key[:100]!r} twice")
            metadata[key] = self._value()
        return metadata, [self._entry() for _ in range(tensor_count)]

    def _entry(self) -> _Entry:
        name = self._string()
        (rank,) = self._numbers("I")
        if not 1 <= rank <= _MOST_DIMENSIONS:
            raise ValueError(f"the tensor {name[:100]!r} has {rank} dimensions")
        *dimensions, type_id, offset = self._numbers(f"{rank}QIQ")
        if 0 in dimensions:
            raise ValueError(f"the tensor {name[:100]!r} is empty")
        return _Entry(offset, name, type_id, tuple(reversed(dimensions)))

    def _value(self) -> Any:
        (kind,) = self._numbers("I")
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.ARRAY:
            return self._array()
        (number,) = self._numbers(_number_code(kind))
        if kind == GGUFValueType.FLOAT32:
            return float(str(np.float32(number)))  # 1e-6 as it was written, and not 9.99999997e-7
        return number

    def _array(self) -> list[Any]:
        kind, count = self._numbers("IQ")
        self._require_room(count, f"a list of {count} items")
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        return list(self._numbers(f"{count}{_number_code(kind)}"))

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode("utf-8", "replace")

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._bytes(struct.calcsize(f"<{codes}")))

    def _bytes(self, size: int) -> bytes:
        if size > self._room:
            raise _too_long(f"a length of {size} bytes")
        self._room -= size
        data = self._stream.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _require_room(self, least_bytes: int, what: str) -> None:
        if least_bytes > self._room:
            raise _too_long(what)


def _too_long(what: str) -> ValueError:
    return ValueError(f"{what} exceeds the {LONGEST_HEADER >> 20} MB that a header may take")


def _number_code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"a value has the unknown type {kind}")
    return _NUMBERS[kind]
