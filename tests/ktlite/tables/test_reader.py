import os

import numpy as np
import pytest

from ktlite.tables.reader import TableReader
from tests.ktlite.tables.files import ROWS, TableFile

PLACES = pytest.mark.parametrize("in_ram", [(), ("scales1",), ("codes1", "scales1")], ids=["disk", "both", "ram"])


@pytest.fixture
def file(tmp_path):
    return TableFile(tmp_path / "table.bin")


def failures(reader, *rows):
    records, faults = reader.read(0, np.array(rows))
    assert not records[faults > 0].any()
    return reader.failures(faults[None])


@PLACES
def test_rows_come_in_any_order_and_number(file, in_ram):
    reader = TableReader([file.table()], in_ram, ())
    for rows in np.arange(ROWS), np.random.default_rng(0).integers(ROWS, size=2000), np.array([ROWS - 1]):
        records, faults = reader.read(0, rows)
        assert not faults.any()
        np.testing.assert_array_equal(records[:, :99], file.records(rows))
    records, faults = reader.read(0, np.array([-1, 5]))
    assert not records[0].any() and records[1].any() and not faults.any()


def test_offsets_beyond_32_bits(tmp_path):
    file = TableFile(tmp_path / "table.bin", skipped=1 << 31)
    rows = np.array([0, 77, ROWS - 1])
    reader = TableReader([file.table()], (), ())
    np.testing.assert_array_equal(reader.read(0, rows + file.skipped)[0][:, :99], file.records(rows))
    assert not failures(reader, 12345)  # zero in both planes


@PLACES
def test_damage_is_named_for_the_rows_that_it_hits(file, in_ram):
    file.overwrite("codes", 10, b"\x01\xff")
    file.overwrite("scales", 20, b"\xff")
    file.overwrite("scales", 30, bytes(3))
    file.overwrite("codes", 40, bytes(2 * 96))  # dead rows
    file.overwrite("codes", 1000, bytes(3 * 4096))
    found = failures(TableReader([file.table()], in_ram, ()), 9, 10, 20, 30, 40, 1064)
    assert found.keys() == {1, 2, 3, 5}
    assert all(str(file.path) in message for message in found.values())
    assert "NaN or infinity in codes1" in found[1] and "NaN or infinity in scales1" in found[2]
    assert "hole of zeros in scales1" in found[3] and "hole of zeros in codes1" in found[5]
    assert failures(TableReader([file.table()], in_ram, [file.path]), 10, 30, 1064).keys() == {0}


def test_a_short_read_and_a_changed_file(file):
    reader = TableReader([file.table()], (), ())
    file.path.chmod(0o600)
    assert not failures(reader, 0, ROWS - 1)
    os.truncate(file.path, file.path.stat().st_size - 1)
    _, faults = reader.read(0, np.array([0, ROWS - 1]))
    assert not faults[0] and "is cut short, inside scales1" in reader._explain(0, faults[1])
    assert f"{file.path} has changed" in failures(reader, 0)[0]


def test_reads_that_the_system_refuses(file):
    reader = TableReader([file.table()], (), ())
    write_only = os.open(file.path, os.O_WRONLY)
    reader.planes["descriptor"][0, 0] = write_only
    found = failures(reader, *range(0, ROWS, 5))
    os.close(write_only)
    assert len(found) == ROWS // 5 and f"Cannot read {file.path}" in found[0]
