import pytest

from ktlite.tools.synthetic import write_checkpoint
from tests.end_to_end.servers import serving


@pytest.fixture(scope="session")
def counting_server(tmp_path_factory):
    """The URL of a real server on a synthetic checkpoint."""
    folder = write_checkpoint(tmp_path_factory.mktemp("counter"), layers=1, experts=8)
    with serving(folder, "--device", "cpu", "--cpu-threads", 1, "--max-model-len", 512) as server:
        yield server.url
