"""A slip in an output's name costs no file."""

import os

import pytest
from click.testing import CliRunner

from ktlite.cli import ktlite
from ktlite.profile.format import encode
from tests.ktlite.profile.made_up import blank

FOREIGN = {
    "weights": b"\x88\x00\x00\x00\x00\x00\x00\x00{}",
    "notes": b"# What to buy\n",
    "project": b'[project]\nname = "mine"\n',
    "page": b'<!doctype html>\n<html lang="en">\n<head>\n<title>ktlite: my notes</title>\n',
}
RELEASED_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>ktlite: an earlier model</title>
"""


def run(*words):
    return CliRunner().invoke(ktlite, list(map(str, words)))


@pytest.fixture
def profile(tmp_path):
    (tmp_path / "profile.json").write_bytes(encode(blank()))
    return tmp_path / "profile.json"


@pytest.mark.parametrize("through_link", [False, True])
@pytest.mark.parametrize("kind", FOREIGN)
def test_other_files_are_left_alone(tmp_path, profile, kind, through_link):
    file = named = tmp_path / kind
    file.write_bytes(FOREIGN[kind])
    if through_link:
        named = tmp_path / "link"
        named.symlink_to(file)
    for words in (["report", profile, "--html"], ["tune", tmp_path, "--force", "--output"]):
        assert "left as it is" in str(run(*words, named).exception)
    assert file.read_bytes() == FOREIGN[kind]


@pytest.mark.parametrize("earlier", ["", RELEASED_PAGE], ids=["empty", "released"])
def test_a_page_replaces_a_page(tmp_path, profile, earlier):
    page = tmp_path / "page.html"
    page.write_text(earlier)
    for _ in range(2):
        assert run("report", profile, "--html", page).exit_code == 0
        assert "</html>" in page.read_text()
    assert run("report", profile, "--html", os.devnull).exit_code == 0


def test_tune_replaces_a_config_only_by_force(tmp_path, monkeypatch):
    monkeypatch.setattr("ktlite.tools.tune.run.tune", lambda *_: "cpu_threads = 2\n")
    config = tmp_path / "ktlite.toml"
    config.write_text("cpu_threads = 1\n")
    assert "--force" in str(run("tune", tmp_path, "--output", config).exception)
    assert run("tune", tmp_path, "--output", config, "--force").exit_code == 0
    assert config.read_text() == "cpu_threads = 2\n"
