import os
import shutil

import pytest

from ktlite.checkpoint.safetensors.headers import find_tensors
from ktlite.checkpoint.unfinished import check_finished
from ktlite.errors import CheckpointError


@pytest.fixture
def shard(v4_folder, tmp_path):
    return shutil.copytree(v4_folder, tmp_path / "model") / "model-00003-of-00004.safetensors"


def test_a_file_that_was_only_half_filled_is_named(shard, caplog):
    check_finished(find_tensors(shard.parent))
    assert not caplog.records
    size = shard.stat().st_size
    os.truncate(shard, size // 2)
    os.truncate(shard, size)
    check_finished(find_tensors(shard.parent))
    assert f"{shard} looks not fully downloaded" in caplog.text


def test_a_file_that_aria2_has_marked_is_refused(shard):
    shard.with_name(f"{shard.name}.aria2").touch()
    with pytest.raises(CheckpointError, match=f"{shard.name} is not fully downloaded"):
        check_finished(find_tensors(shard.parent))
