import json
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from ktlite.cli.report import command
from ktlite.errors import KtliteError
from ktlite.profile.format import encode
from tests.ktlite.profile.made_up import blank, recorded, routing


def report(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).output


def written(tmp_path, profile):
    (path := tmp_path / "profile.json").write_bytes(encode(profile))
    return path


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_three_forms_agree(tmp_path):
    path, html = written(tmp_path, recorded(status={"drafted_tokens": 8, "accepted_tokens": 6})), tmp_path / "p.html"
    hit_rate = (routing(300) < 4).mean()
    assert json.loads(report(path, "--json", "--html", html))["decoding"]["hit_rate"] == pytest.approx(hit_rate)
    for text in (report(path), Page(html).text):
        assert f"{hit_rate:.1%}" in text and "75.0% of 8 drafts accepted" in text
        assert "Try --gpu-experts 8." in text.partition("Advice")[2]
    squares = {"hot": 0, "cold": 0}
    for attributes in (each for tag, each in Page(html).tags if tag == "path" and "use" in each["class"]):
        squares[attributes["class"].split()[0]] += attributes["d"].count("M")
    assert squares == {"hot": 2 * 4, "cold": 2 * 12}


def test_the_page_stands_alone_and_names_are_only_text(tmp_path):
    name = '</title><script>alert("x")</script><img src=x>\x1b[2J'
    path = written(tmp_path, recorded(model=name, gpu=name, tier=name))
    assert "\x1b" not in report(path, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert name in page.text and "url(" not in page.text and "@import" not in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "img"}
    assert [value for _, each in page.tags for key, value in each.items() if key in ("src", "href")] == ["data:,"]


@pytest.mark.parametrize(
    "profile",
    [blank(), recorded(routing(3)), recorded(routing(40) % 4, pool_seconds=None, upload_seconds=None, gpu_experts=16)],
    ids=["no tokens", "three tokens", "no misses"],
)
def test_runs_with_little_to_show(tmp_path, profile):
    assert "Advice:\n  - " in report(written(tmp_path, profile), "--html", tmp_path / "page.html")
    assert "The map appears after 128 tokens" in Page(tmp_path / "page.html").text


def test_mistakes_are_named(tmp_path):
    path = written(tmp_path, blank())
    for arguments, words in (
        ([tmp_path / "absent"], "absent: No such file"),
        ([tmp_path], "Is a directory"),
        ([path, "--html", tmp_path / "absent" / "page.html"], "Cannot write"),
        ([path, "--html", path], "left as it is"),
    ):
        with pytest.raises(KtliteError, match=words):
            report(*arguments)
    assert path.read_bytes() == encode(blank())
