import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktlite.checkpoint.gguf.header import ends_inside_header, read_header
from ktlite.errors import CheckpointError
from tests.gguf_files import GgufModel

KEYS = {"a.text": "é｜", "a.count": 7, "a.float": 1e-6, "a.flag": True, "a.words": ["x", ""], "a.numbers": [1, -2]}
TENSORS = {
    "stack": (np.ones((2, 3, 68), np.uint8), gguf.GGMLQuantizationType.Q8_0),
    "vector": (np.ones(5, np.float32), None),
    "table": (np.ones((3, 2), np.int32), None),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return GgufModel("a", KEYS, TENSORS).write(tmp_path_factory.mktemp("header") / "sound.gguf")


def reading(sound, data):
    (file := sound.with_name("changed.gguf")).write_bytes(data)
    return read_header(file)


def test_it_reads_what_the_gguf_package_reads(sound):
    header = read_header(sound)
    assert header.metadata == KEYS | {"general.architecture": "a"}
    assert [(name, *stored[1:5]) for name, stored in header.tensors.items()] == [
        (each.name, each.tensor_type.name, tuple(each.shape[::-1]), each.data_offset, each.n_bytes)
        for each in gguf.GGUFReader(sound).tensors
    ]


def test_every_shorter_file_is_refused(sound):
    data = sound.read_bytes()
    last = read_header(sound).tensors["table"]
    for size in range(last.offset + last.size):
        with pytest.raises(CheckpointError, match="is cut short"):
            reading(sound, data[:size])
    header_end = data.index(b"table") + len("table") + struct.calcsize("<I2QIQ")
    assert ends_inside_header(data[: header_end - 1]) and not ends_inside_header(data[:header_end])


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "message"),
    [
        (b"", 0, "4s", b"<htm", "does not start as a GGUF file"),
        (b"GGUF", 0, "I", 3 << 24, "little-endian"),
        (b"GGUF", 4, "Q", 2**63, "count of 9223372036854775808 tensors"),
        (b"GGUF", 12, "Q", 2**40, "1099511627776 keys"),
        (b"a.text", 0, "I", 13, "unknown type 13"),
        (b"a.text", 4, "Q", 2**64 - 1, "length of 18446744073709551615 bytes"),
        (b"a.text", 4, "Q", 100_000, "end inside the header"),
        (b"a.words", 8, "Q", 2**60, "list of 1152921504606846976 items"),
        (b"stack", 0, "I", 2**31, "2147483648 dimensions"),
        (b"stack", 4, "Q", 48, "rows of stack are not whole blocks of Q8_0"),
        (b"stack", 28, "I", 137, "stores stack in the unknown type id 137"),
        (b"stack", 28, "I", 3, r"stores stack in the unsupported type Q4_1 \(id 3\)"),
        (b"vector", 16, "Q", 32, "vector does not start where"),
        (b"table", 12, "Q", 2**50, "is cut short"),
    ],
)
def test_a_wrong_field_is_named(sound, after, skip, code, value, message):
    data = bytearray(sound.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + skip, value)
    with pytest.raises(CheckpointError, match=message):
        reading(sound, data)


def test_a_file_that_goes_on_after_its_tensors(sound):
    with pytest.raises(CheckpointError, match="is too long"):
        reading(sound, sound.read_bytes() + b"x")


NUMBERS = st.sampled_from([0, 1, 8, 9, 2**24, 2**31, 2**32 - 1, 2**63, 2**64 - 1]).map(struct.Struct("<Q").pack)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 420), st.integers(0, 8), st.binary(max_size=8) | NUMBERS), max_size=3))
def test_a_changed_header_is_refused_or_stays_inside_its_file(sound, edits):
    data = bytearray(sound.read_bytes())
    for start, growth, new in edits:
        data[start : start + len(new) - (growth == 8)] = new
    try:
        header = reading(sound, data)
    except CheckpointError as error:
        assert "changed.gguf" in str(error)
        return
    end = 0
    for stored in header.tensors.values():
        assert end <= stored.offset < stored.offset + stored.size <= len(data)
        end = stored.offset + stored.size
