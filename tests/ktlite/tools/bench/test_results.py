import shutil
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from click.testing import CliRunner

from ktlite.cli.bench import command
from ktlite.tools.bench.results import CardUse, RunFolder, load, summarize
from ktlite.tools.bench.timing import Timed

VERSION_1 = Path(__file__).with_name("version_1")  # written by release 0.1.0


def timed(sent, *arrivals, new_tokens=None):
    counts = {"new_tokens": new_tokens or len(arrivals), "prompt_tokens": 100, "cached_tokens": 0}
    return Timed(sent=sent, arrivals=list(arrivals), text="", **counts)


def test_figures_worked_out_by_hand():
    first = [timed(0, 1, 2, 3), timed(0, 2, 2.5, 5)]
    second = [timed(50, 53, 54, new_tokens=5), timed(50, 54, 55, 56)]  # four drafted tokens came in one chunk
    figures = summarize([first, second], CardUse(joules=700, hottest_c=61))
    assert msgspec.structs.astuple(figures.first_token_s) == pytest.approx((2.5, 2.5, 3.7, 3.97))
    assert (figures.per_token_ms.mean, figures.per_token_ms.p50) == ((1000 + 1500 + 250 + 1000) / 4, 1000)
    assert figures.gap_ms.p99 == pytest.approx(2410)
    assert (figures.prefill_tok_s, figures.decode_tok_s, figures.output_tok_s) == (400 / 6, 10 / 7, 14 / 11)
    assert (figures.latency_s.mean, figures.requests_per_minute) == ((3 + 5 + 4 + 6) / 4, 4 * 60 / 11)
    assert (figures.tokens_per_joule, figures.hottest_c) == (14 / 700, 61)


def test_time_in_which_sustained_requests_overlap_counts_once():
    figures = summarize([[timed(0, 1, 4)], [timed(0, 2, 3)], [timed(3, 6, 8)]], CardUse())
    assert (figures.prefill_tok_s, figures.decode_tok_s, figures.output_tok_s) == (300 / 5, 3 / 5, 6 / 8)
    assert (figures.tokens_per_joule, figures.hottest_c) == (None, None)


def test_results_of_version_1_open_and_plot(tmp_path):
    run, samples = load(VERSION_1)
    assert (run.version, run.workload, run.server, len(samples)) == (1, "bursts", None, 1)
    assert [(case.prompt_tokens, case.concurrency) for case in run.cases] == [(20, 1), (20, 2), (40, 1), (40, 2)]
    picture = ElementTree.fromstring(CliRunner().invoke(command, ["plot", str(VERSION_1), "--out", "-"]).stdout)
    marks = {panel.findtext("{*}g/{*}text"): panel.findall("{*}circle") for panel in picture.iterfind("{*}g")}
    for length, cases in ((20, run.cases[:2]), (40, run.cases[2:])):
        drawn = [float(mark[0].text) for mark in marks[f"Output after {length} tokens, tokens a second"]]
        assert drawn == pytest.approx([case.figures.output_tok_s for case in cases], rel=1e-3)
    assert not [title for title in marks if "joule" in title or "Whole" in title]

    shutil.copy(VERSION_1 / "samples.csv", tmp_path)
    RunFolder(tmp_path)
    assert not (tmp_path / "samples.csv").read_text()  # it was known as ours


def test_one_token_has_no_decode():
    figures = summarize([[timed(0, 2)]], CardUse())
    assert (figures.per_token_ms, figures.gap_ms, figures.decode_tok_s, figures.output_tok_s) == (None, None, None, 0.5)
