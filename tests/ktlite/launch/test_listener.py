import pytest

from ktlite.config import Config
from ktlite.errors import ConfigError
from ktlite.launch.listener import listen, server_settings, url_of


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("KTLITE_API_KEY", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_an_open_address_is_not_bound_without_a_key(host, monkeypatch):
    monkeypatch.delattr("socket.create_server")
    monkeypatch.setenv("KTLITE_API_KEY", " ")
    with pytest.raises(ConfigError, match=r"needs a key.*--allow-no-api-key"):
        listen(Config(host=host, port=0))


def test_host_names_are_only_unchecked_behind_a_key(monkeypatch):
    keyless = server_settings(Config(host="0.0.0.0", allow_no_api_key=True), is_open=True)
    assert (keyless.api_key, keyless.allowed_hosts) == (None, ("0.0.0.0",))
    monkeypatch.setenv("KTLITE_API_KEY", "sesame")
    assert server_settings(Config(host="0.0.0.0"), is_open=True).allowed_hosts == ("*",)
    assert server_settings(Config(allowed_host=("box",)), is_open=True).allowed_hosts == ("127.0.0.1", "box")


def test_the_key_file_wins_and_must_hold_one_key(tmp_path, monkeypatch):
    monkeypatch.setenv("KTLITE_API_KEY", "other")
    config = Config(api_key_file=str(file := tmp_path / "key"))
    with pytest.raises(ConfigError, match="Cannot read --api-key-file"):
        server_settings(config, is_open=False)
    for text in (" \n", "one\ntwo"):
        file.write_text(text)
        with pytest.raises(ConfigError, match="on one line"):
            server_settings(config, is_open=False)
    file.write_text("\ufeffsesame\r\n")
    assert server_settings(config, is_open=False).api_key == "sesame"


def test_a_port_in_use():
    with listen(Config(port=0))[0] as first:
        port = first.getsockname()[1]
        assert url_of(first) == f"http://127.0.0.1:{port}"
        with pytest.raises(ConfigError, match=f"127.0.0.1:{port}: Address already in use.*another --port"):
            listen(Config(port=port))
