import pytest

from tests.server.traffic import BODIES


@pytest.fixture
def translate(request, http, backend):
    """What the backend is asked for, when the test module's PATH gets these fields."""
    path = request.module.PATH

    def send(**fields):
        assert http.post(path, params={"beta": "true"}, json=BODIES[path] | fields).status_code == 200
        return backend.requests[-1]

    return send
