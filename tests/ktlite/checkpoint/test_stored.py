"""Reads that bypass the page cache."""

import errno
import fcntl
import os

import numpy as np
import pytest

from ktlite.checkpoint.buffers import Buffers
from ktlite.checkpoint.files import Stamp
from ktlite.checkpoint.stored import Stored, read_bytes, uncached_reads
from ktlite.config import Config
from ktlite.engine.assembly import describe_model
from ktlite.errors import CheckpointError
from ktlite.models import open_model
from tests.ktlite.models.minimax.checkpoints import write_release

BYTES = np.random.default_rng(0).integers(0, 256, 2_000_001, np.uint8)


@pytest.fixture
def stored(tmp_path):
    file = tmp_path / "weights"
    file.write_bytes(BYTES)
    with file.open("rb") as stream:
        stamp = Stamp.of(stream)
    return lambda offset, size: Stored(file, "U8", (size,), offset, size, stamp)


@pytest.mark.parametrize("has_direct", [True, False])
@pytest.mark.parametrize(("offset", "size"), [(0, 4096), (3, 1), (4095, 8194), (4095, 1 << 20), (8192, 1_991_809)])
def test_any_run_of_bytes(stored, monkeypatch, offset, size, has_direct):
    flags = []

    def preadv(descriptor, *arguments, real=os.preadv):
        flags.append(fcntl.fcntl(descriptor, fcntl.F_GETFL))
        if not has_direct:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, *arguments)

    monkeypatch.setattr(os, "preadv", preadv)
    with uncached_reads(Buffers(huge_pages=True)):
        assert (read_bytes("x", stored(offset, size), None) == BYTES[offset : offset + size]).all()
    assert all(each & os.O_DIRECT for each in flags)


def test_a_file_that_ends_too_soon(stored):
    with (
        uncached_reads(Buffers(huge_pages=True)),
        pytest.raises(CheckpointError, match="weights is cut short, inside x"),
    ):
        read_bytes("x", stored(2_000_000, 2), None)


@pytest.mark.parametrize("release", ["m2 fp8", "m3 nvfp4", "m3 mxfp8"])
def test_experts_with_scale_tensors_are_the_same(tmp_path, release):
    model = describe_model(open_model(write_release(tmp_path, release)[0]), Config())
    with uncached_reads(Buffers(huge_pages=True)):
        uncached = model.read_expert(1, 3)
    for got, want in zip(uncached, model.read_expert(1, 3), strict=True):
        assert [each.tobytes() for each in got.planes] == [each.tobytes() for each in want.planes]
