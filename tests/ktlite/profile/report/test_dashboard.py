"""A real server with a key and a profile, seen through a real browser and through `ktlite report`."""

import json
import re

import pytest
from click.testing import CliRunner

from ktlite.cli.report import command
from ktlite.errors import KtliteError
from tests.end_to_end.servers import serving, wait_until
from tests.end_to_end.tiny_model import write_chat_model
from tests.ktlite.profile.report.browser import CHROMIUM, browsing

KEY = "a-secret"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("profile") / "profile.json"


@pytest.fixture(scope="module")
def server(tmp_path_factory, path):
    flags = "--device", "cpu", "--precision", "reference", "--cpu-threads", 1, "--max-model-len", 256, "--in-process"
    model = write_chat_model(tmp_path_factory.mktemp("model"))
    with serving(model, *flags, "--gpu-experts", 3, "--profile", path, KTLITE_API_KEY=KEY) as server:
        yield server


def decode(server, tokens):
    """A reply's first token comes from its prefill."""
    body = {"prompt": "my private words", "max_tokens": 1 + tokens, "ignore_eos": True, "seed": 1}
    with server.http(headers={"x-api-key": KEY}) as http:
        http.post("/v1/completions", json=body).raise_for_status()


def figures(source, key=KEY):
    result = CliRunner(env={"KTLITE_API_KEY": key}).invoke(command, [str(source), "--json"], catch_exceptions=False)
    return json.loads(result.output)


def decoded(source):
    return (figures(source)["decoding"] or {"tokens": 0})["tokens"]


def luminance(colour):
    return sum(weight * (int(part) / 255) ** 2.2 for weight, part in zip((0.21, 0.72, 0.07), colour, strict=True))


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_a_browser_signs_in_and_follows_the_run(server):
    with browsing(server.url) as tab:
        assert "Advice" not in tab.wait_for("asks for its API key")
        tab.submit("wrong")
        tab.wait_for("not the server's key")
        tab.submit(KEY)
        tab.wait_for("Advice")
        before = decoded(server.url)
        decode(server, 40)
        tab.wait_for(f"over {before + 40} tokens")
        rows = tab.evaluate("[...document.querySelectorAll('#requests tr')].slice(1).map((row) => row.innerText)")
        for row, name in zip(rows, ("Last 5 minutes", "Since the start"), strict=True):
            assert row.startswith(name) and row.count("tok/s") == 2 and row.count("at most") == 2
        assert KEY not in tab.evaluate("location.href")

        brightness = {}
        for scheme in ("light", "dark"):
            tab.prefer(scheme)
            style = "getComputedStyle(document.querySelector('{}')).{}".format
            colours = [tab.evaluate(style("section", "backgroundColor")), tab.evaluate(style("section p", "color"))]
            card, text = (luminance(re.findall(r"\d+", colour)) + 0.05 for colour in colours)
            assert max(card / text, text / card) > 4.5
            brightness[scheme] = card
        assert brightness["light"] > 10 * brightness["dark"]


def test_the_key_host_and_origin_rules_hold(server):
    with server.http() as http:
        for route in ("/dashboard", "/profile"):
            for headers, status in (({}, 200), ({"host": "other.example"}, 403), ({"origin": "null"}, 403)):
                assert http.get(route, headers={"x-api-key": KEY, **headers}).status_code == status
            refusal = http.get(route, params={"key": KEY})
            assert refusal.status_code == 401 and "DeepSeek" not in refusal.text
    with pytest.raises(KtliteError, match="Set KTLITE_API_KEY"):
        figures(server.url, key="")


def test_the_file_ends_with_what_the_server_last_showed(server, path):
    """Ends the server."""
    before = decoded(server.url)
    decode(server, 8)
    wait_until(lambda: decoded(f"{server.url}/dashboard") == before + 8)
    report = figures(server.url.removeprefix("http://"))
    wait_until(lambda: server.metrics()["ktlite_expert_hit_rate"] == pytest.approx(report["decoding"]["hit_rate"]))
    assert report["pools"][0]["bandwidth"] > 0
    server.process.terminate()
    server.process.wait(30)
    assert decoded(path) == before + 8 and "private" not in path.read_text()
