"""Every request goes to the test's own server; only its headers name other places."""

import pytest

from tests.server.traffic import BODIES

PAGE = "https://chat.example"


def status(http, path="/v1/models", **headers):
    return http.get(path, headers={name.replace("_", "-"): value for name, value in headers.items()}).status_code


def test_a_key_guards_all_but_health_and_metrics(serve):
    http = serve(api_key="secret")
    assert status(http, authorization="bearer secret") == status(http, x_api_key="secret") == 200
    assert status(http, authorization="Bearer other", x_api_key="secret") == 200
    for wrong in ("Bearer secre", "Basic secret", "Bearer", "Bearer sécret".encode()):
        assert status(http, authorization=wrong) == 401
    assert status(http, "/health") == status(http, "/metrics") == 200
    assert status(http, "/openapi.json") == status(http, "/health/") == status(http, "/unknown") == 401
    for path in (*BODIES, "/tokenize"):
        response = http.post(path, json={})
        assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")


def test_without_a_key_any_will_do(http):
    assert status(http) == status(http, authorization="Bearer anything") == 200


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:8000", "127.0.0.2:1", "[::1]:8000"])
def test_loopback_hosts(http, host):
    assert status(http, host=host) == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.example", "127.0.0.1.example:80", "192.0.2.1", "[::2]"])
def test_other_hosts(http, host):
    assert status(http, host=host) == status(http, "/health", host=host) == 403


def test_listed_hosts(serve):
    http = serve(allowed_hosts=("Box.example",))
    assert (status(http, host="box.example:8000"), status(http, host="other.example"), status(http)) == (200, 403, 200)
    assert status(serve(allowed_hosts=("*",)), host="other.example") == 200


def test_only_the_servers_own_origin_by_default(http):
    assert status(http, origin=str(http.base_url).rstrip("/")) == 200
    assert status(http, origin=PAGE) == status(http, origin="null") == status(http, origin="http://localhost:1") == 403
    preflight = http.options("/v1/messages", headers={"origin": PAGE, "access-control-request-method": "POST"})
    assert (preflight.status_code, "access-control-allow-origin" in preflight.headers) == (403, False)


def test_a_listed_origin_gets_cors(serve):
    http = serve(allowed_origins=(f"{PAGE}/",), api_key="secret")
    asking = {"origin": PAGE, "access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    assert http.options("/v1/messages", headers=asking).status_code == 200
    response = http.get("/v1/models", headers={"origin": PAGE, "x-api-key": "secret"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, PAGE)
    assert (status(http, origin=PAGE), status(http, origin="https://other.example", x_api_key="secret")) == (401, 403)
