import os
import shutil

import pytest

from ktlite.config import Config
from ktlite.errors import CheckpointError
from ktlite.launch.preflight import obtain_model


def leave_unfilled(file):
    size = file.stat().st_size
    os.truncate(file, size // 2)
    os.truncate(file, size)


def mark_as_aria2_does(file):
    file.with_name(f"{file.name}.aria2").touch()


@pytest.mark.parametrize("interrupt", [leave_unfilled, mark_as_aria2_does])
def test_an_unfinished_download_of_the_full_length_is_refused(v4_folder, tmp_path, interrupt):
    folder = shutil.copytree(v4_folder, tmp_path / "model")
    assert obtain_model(Config(model=str(folder))) == folder
    interrupt(folder / "model-00003-of-00004.safetensors")
    with pytest.raises(CheckpointError, match=r"00003-of-00004\.safetensors is not fully downloaded"):
        obtain_model(Config(model=str(folder)))
