import pytest

from tests.end_to_end.servers import serving


@pytest.fixture(scope="session")
def default_server():
    """The base URL of what `make serve` starts."""
    with serving() as server:
        yield server.url
