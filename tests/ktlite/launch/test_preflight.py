import pytest

from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.launch.preflight import obtain_model


def test_a_file_is_refused_as_the_cache_folder(v4_folder, tmp_path):
    config = Config(model=str(v4_folder), cache_dir=str(tmp_path / "cache"))
    assert obtain_model(config) == v4_folder
    (tmp_path / "cache").touch()
    with pytest.raises(ConfigError, match="cache is a file"):
        obtain_model(config)
