import pytest

from ktlite.bench.synthetic import write_checkpoint


@pytest.fixture(scope="session")
def synthetic_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("synthetic"))
