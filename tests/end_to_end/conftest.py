import pytest

from tests.end_to_end.servers import serving
from tests.end_to_end.tiny_model import EXACT, write_chat_model


@pytest.fixture(scope="session")
def default_server():
    """The base URL of what `make serve` starts."""
    with serving() as server:
        yield server.url


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("tiny model"))


@pytest.fixture(scope="session")
def tiny_flags(tiny_model):
    return tiny_model, *EXACT, "--device", "cpu", "--cpu-threads", 1, "--max-model-len", 1024
