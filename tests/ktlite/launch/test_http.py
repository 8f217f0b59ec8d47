import socket

import httpx

from ktlite.launch.http import Downloading, answering
from ktlite.launch.listener import url_of


def test_refusals_during_a_download_are_logged_and_counted(caplog):
    downloading = Downloading()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        answering(listener, downloading),
        httpx.Client(base_url=url_of(listener), trust_env=False) as http,
    ):
        assert http.get("/health").json()["status"] == "loading"
        assert http.post("/v1/messages", json={}).json()["error"]["type"] == "overloaded_error"
    assert caplog.messages == ["Refused POST '/v1/messages' with 503: 'the model is still downloading'"]
    assert downloading.refusals == 1
