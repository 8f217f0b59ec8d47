import pytest

from ktlite.tools.synthetic import write_checkpoint


@pytest.fixture(scope="session")
def counter(tmp_path_factory):
    """A checkpoint that counts up. In a chat it reasons "w6", and its answer begins at "w8"."""
    return write_checkpoint(tmp_path_factory.mktemp("counter"), layers=1, experts=8)
