import math

import pytest
from click.testing import CliRunner

from ktlite.cli.bench import command
from ktlite.llm.remote import Remote
from ktlite.tools.bench.perplexity import score, windows
from tests.ktlite.tools.bench.other_server import other_server


def perplexity(url, *flags):
    return CliRunner().invoke(command, ["perplexity", url, *map(str, flags)])


def bytes_model(body):
    """Each byte is a token. "a" has a chance of 1/2, every other byte of 1/8, and the reply's token of almost none."""
    if isinstance(body["prompt"], str):
        return {"tokens": list(body["prompt"].encode())}
    logprobs = [math.log(1 / 2 if token == ord("a") else 1 / 8) for token in body["prompt"]]
    return {"choices": [{"logprobs": {"token_logprobs": [None, *logprobs[1:], -99]}}]}


def test_figures_worked_out_by_hand(tmp_path):
    (tmp_path / "text").write_text("xab" + "ab" * 100)
    with other_server(bytes_model) as url:
        rows = [line.split() for line in perplexity(url, "--text", tmp_path / "text").stdout.splitlines()[-3:]]
    assert [row[:2] for row in rows] == [["prose", str(8 * 511)], ["code", str(4 * 511)], ["text", "202"]]
    assert float(rows[2][2]) == 4


@pytest.mark.parametrize(("size", "lengths"), [(513, [512]), (514, [512, 2]), (10**6, [512] * 8)])
def test_a_text_is_cut_into_windows_that_have_something_to_predict(size, lengths):
    texts = dict(windows(lambda text: list(text.encode()), "a" * size))
    assert [len(window) for window in texts["text"]] == lengths


def test_a_real_server_scores_each_token_in_its_place(counting_server):
    logprobs = score(Remote(counting_server), "any", [500, 501, 502, 900, 901])
    assert [logprob > -0.1 for logprob in logprobs] == [True, True, False, True]


def test_what_cannot_be_scored(tmp_path):
    (tmp_path / "text").write_text("a")
    with other_server(bytes_model) as url:
        assert "at least two tokens" in str(perplexity(url, "--text", tmp_path / "text").exception)
        (tmp_path / "text").write_text("Some words", "utf-16")
        assert "not text in UTF-8" in perplexity(url, "--text", tmp_path / "text").stderr
    only_the_reply = {"tokens": [1, 2, 3], "choices": [{"logprobs": {"token_logprobs": [-1]}}]}
    with other_server(lambda body: only_the_reply) as url:
        assert "does not give a prompt's log-probabilities" in str(perplexity(url).exception)
