import os
import shutil
import time
from contextlib import closing

import pytest

from ktlite.checkpoint.files import Stamp
from ktlite.checkpoint.served import ServedFiles
from ktlite.checkpoint.stored import Stored, read_bytes, reads_through
from ktlite.errors import CheckpointError

METADATA = {
    "chmod": lambda file: file.chmod(0o400),
    "link": lambda file: os.link(file, file.with_name("backup")),
    "rename": lambda file: file.rename(file.with_name("moved")),
    "rename and back": lambda file: file.rename(file.with_name("moved")).rename(file),
    "rename the folder": lambda file: file.parent.rename(file.parent.with_name("moved")),
}


def replace_with_the_same_size_and_time(file):
    other = file.with_name("other")
    other.write_bytes(b"WEIGHTS")
    shutil.copystat(file, other)
    other.replace(file)


def grow_and_keep_the_time(file):
    before = file.stat()
    file.write_bytes(b"WEIGHTS!")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CONTENT = {
    "write": lambda file: file.write_bytes(b"WEIGHTS"),
    "rename and write": lambda file: file.rename(file.with_name("moved")).write_bytes(b"WEIGHTS"),
    "replace": replace_with_the_same_size_and_time,
    "grow": grow_and_keep_the_time,
}


def read_after(change, folder, is_serving):
    file = folder / "model/weights"
    file.parent.mkdir()
    file.write_bytes(b"weights")
    with file.open("rb") as stream:
        stamp = Stamp.of(stream)
    with closing(ServedFiles({file: stamp})) as files, reads_through(files):
        files.keep_open()
        files.is_serving = is_serving
        time.sleep(0.02)  # the file system's clock has coarse ticks
        change(file)
        return read_bytes("x", Stored(file, "U8", (7,), 0, 7, stamp), None).tobytes()


@pytest.mark.parametrize("change", METADATA)
def test_what_a_backup_does_passes_while_serving(tmp_path, change):
    assert read_after(METADATA[change], tmp_path, is_serving=True) == b"weights"


@pytest.mark.parametrize("change", METADATA)
def test_but_not_while_loading(tmp_path, change):
    with pytest.raises(CheckpointError, match="model/weights"):
        read_after(METADATA[change], tmp_path, is_serving=False)


@pytest.mark.parametrize("change", CONTENT)
def test_other_content_is_refused(tmp_path, change):
    with pytest.raises(CheckpointError, match="model/weights changed while it was being served"):
        read_after(CONTENT[change], tmp_path, is_serving=True)
