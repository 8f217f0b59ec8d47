import csv
import itertools
import json
import re
import socket
import threading
from xml.etree import ElementTree

import click
import httpx
import pytest
from click.testing import CliRunner

from ktlite import __version__
from ktlite.cli.bench import command
from ktlite.config import Config
from ktlite.launch.about import public_settings
from ktlite.llm.remote import Remote
from ktlite.server import ServerSettings
from ktlite.tools.bench import results
from ktlite.tools.bench.timing import Timer
from tests.ktlite.tools.bench.other_server import other_server, token
from tests.server import live_server
from tests.server.scripted_backend import ScriptedBackend

QUICK = ["--prompt-tokens", "20", "--concurrency", "1", "--new-tokens", "3", "--rounds", "1", "--warmup", "0"]


def bench(url, folder, *flags):
    return CliRunner().invoke(command, [url, "--out", str(folder), *QUICK, *flags])


def three_words(body):
    return [token("a"), token(" b"), token(" c", "length")]


def test_a_real_server_on_a_synthetic_checkpoint(tmp_path, counting_server):
    result = bench(counting_server, tmp_path, "--prompt-tokens", "8,600,20", "--concurrency", "1,2", "--warmup", "1")
    assert "2 of 6 cases failed" in str(result.exception) and "maximum context length is 512" in result.stdout
    run, samples = results.load(tmp_path)
    assert run.prompts == "counting"
    measured = [case for case in run.cases if case.figures]
    sizes = [(case.figures.prompt_tokens, case.figures.requests, case.figures.new_tokens) for case in measured]
    assert sizes == [(8, 1, 3), (8, 2, 3), (20, 1, 3), (20, 2, 3)]
    assert not [note for case in measured for note in case.notes]
    assert samples and all(sample.cache_use_percent is not None for sample in samples)
    about = run.server
    assert (run.version, about.software, about.version) == (2, "ktlite", __version__)
    assert (about.settings["cpu_threads"], about.settings["device"], about.chosen["max_model_len"]) == (1, "cpu", 512)
    assert about.hardware["gpu"] is None and about.hardware["ram_gb"] > 1 and about.hardware["cpu"]


def test_a_server_tells_its_settings_only_with_the_key_and_no_path_or_name():
    private = dict.fromkeys(("model", "api_key_file", "cache_dir", "profile", "draft", "host"), "/private")
    settings = public_settings(Config(**private, allowed_host=("private",), speculate="off", gpu_experts=7))
    assert "private" not in json.dumps(settings) and "api_key_file" not in settings
    assert (settings["cache_dir"], settings["speculate"], settings["gpu_experts"]) == (True, "off", 7)
    with live_server.serving(ScriptedBackend(), ServerSettings(api_key="secret")) as url:
        assert httpx.get(f"{url}/about", trust_env=False).status_code == 401


@pytest.mark.parametrize(
    ("software", "route", "page", "settings"),
    [
        ("vllm", "/version", {"version": "1.2"}, {}),
        ("llamacpp", "/props", {"build_info": "1.2", "total_slots": 4, "model_path": "/private"}, {"total_slots": 4}),
        ("sglang", "/get_server_info", {"version": "1.2", "api_key": "private", "dtype": "half"}, {"dtype": "half"}),
    ],
)
def test_other_servers_tell_what_they_can(tmp_path, software, route, page, settings):
    pages = {"/v1/models": {"data": [{"id": "m", "owned_by": software, "max_model_len": 99}]}, route: page}
    with other_server(three_words, pages) as url:
        assert f"({software} 1.2)" in bench(url, tmp_path).stdout
    assert results.load(tmp_path)[0].server.settings == {"max_model_len": 99, **settings}


def uneven_tokens(text):
    """Short runs of letters or single other characters, of which some take three tokens."""
    return [0] * (len(re.findall(r" ?[a-z]{1,5}|[^a-z]", text)) + 2 * text.count("語"))


@pytest.mark.parametrize(("field", "text"), [("prompt", None), ("content", "語")])
def test_prompts_have_exactly_the_length_asked_for(tmp_path, field, text):
    def reply(body):
        usage = {"prompt_tokens": 7 + len(uneven_tokens(body["messages"][0]["content"])), "completion_tokens": 3}
        return [*three_words(body), {"choices": [], "usage": usage}]

    flags = ["--api", "chat", "--prompt-tokens", "5,20,21,22,3000", "--concurrency", "2"]
    if text:
        (tmp_path / "text").write_text(text)
        flags += ["--text", str(tmp_path / "text")]
    with other_server(reply, tokenize=lambda body: uneven_tokens(body.get(field, ""))) as url:
        assert bench(url, tmp_path, *flags).exit_code == 0
    too_short, *cases = results.load(tmp_path)[0].cases
    assert [(case.figures.prompt_tokens, case.notes) for case in cases] == [(20, []), (21, []), (22, []), (3000, [])]
    assert "Prompts had 16 tokens, not 5" in too_short.notes[0]


def test_sustained_load_sends_a_request_whenever_one_ends(tmp_path):
    """The first reply ends only when all later requests have come, which in bursts they never would."""
    arrivals = itertools.count(1)
    all_came = threading.Event()

    def reply(body):
        if body["max_tokens"] == 3:
            number = next(arrivals)
            if number == 6:
                all_came.set()
            assert number > 1 or all_came.wait(20)
        return three_words(body)

    with other_server(reply) as url:
        assert bench(url, tmp_path, "--sustained", "--concurrency", "2", "--rounds", "3").exit_code == 0
    run = results.load(tmp_path)[0]
    assert (run.workload, run.cases[0].figures.requests) == ("sustained", 6)


def test_a_round_runs_at_once_with_fresh_prompts_of_the_right_length(tmp_path):
    together, prompts = threading.Barrier(3, timeout=20), []

    def reply(body):
        if body["max_tokens"] == 3:
            prompts.append(body["prompt"])
            together.wait()
        usage = {"prompt_tokens": 30 + len(body["prompt"]) // 3, "completion_tokens": 2}
        return [token("a"), token("b", "stop"), {"choices": [], "usage": usage}]

    with other_server(reply) as url:
        for name in "ab":
            assert bench(url, tmp_path / name, "--concurrency", "3", "--prompt-tokens", "900").exit_code == 0
    assert len({prompt[:9] for prompt in prompts}) == 6
    assert {prompt[9:] for prompt in prompts[:3]} == {prompt[9:] for prompt in prompts[3:]}
    [case] = results.load(tmp_path / "a")[0].cases
    assert case.figures.prompt_tokens == pytest.approx(900, rel=0.01)
    assert "3 of 3 replies ended early" in case.notes[0]


def test_absent_sources_are_named(tmp_path):
    with other_server(three_words) as url:
        screen = bench(url, tmp_path, "--gpu", "99").stdout
    for absence in ("PCIe traffic are not recorded", "Cache use is not recorded", "no usage", "not tell its version"):
        assert absence in screen and absence in (tmp_path / "results.json").read_text()
    row = next(csv.DictReader((tmp_path / "samples.csv").read_text().splitlines()))
    assert row["gpu_power_w"] == row["gpu_temperature_c"] == row["cache_use_percent"] == ""
    figures = results.load(tmp_path)[0].cases[0].figures
    assert (figures.new_tokens, figures.prefill_tok_s) == (3, None)
    assert (figures.tokens_per_joule, figures.hottest_c) == (None, None) and "joule" not in screen


def test_a_miscount_fails_the_case(tmp_path):
    def reply(body):
        first = int(body["prompt"].rpartition("w")[2]) + 1
        steps = range(4) if body["max_tokens"] == 4 else (0, 1, 1)
        return [*(token(f" w{first + step}") for step in steps), token("", "length")]

    with other_server(reply) as url:
        result = bench(url, tmp_path)
    assert "Wrong output" in result.stdout and "1 of 1 cases failed" in str(result.exception)


def test_an_empty_opening_chunk_is_no_first_token():
    def reply(body):
        changes = [{"role": "assistant", "content": ""}, {"reasoning": "Hm"}, {}, {"content": "Yes"}]
        return [*({"choices": [{"delta": change}]} for change in changes), token("", "stop")]

    with other_server(reply) as url:
        timed = Timer(Remote(url), "chat", "any", {}).time("Hi", 3)
    assert (timed.text, len(timed.arrivals)) == ("HmYes", 3)


def test_chat_with_a_key_a_text_and_extra_fields(tmp_path, monkeypatch):
    backend, text = ScriptedBackend(), tmp_path / "text"
    text.write_text("é")
    flags = [
        "--api",
        "chat",
        "--prompt-tokens",
        "200",
        "--text",
        str(text),
        "--extra",
        '{"ignore_eos": null, "top_k": 5}',
    ]
    with live_server.serving(backend, ServerSettings(api_key="secret")) as url:
        monkeypatch.delenv("KTLITE_API_KEY", raising=False)
        assert "Set KTLITE_API_KEY" in str(bench(url, tmp_path, *flags).exception)
        monkeypatch.setenv("KTLITE_API_KEY", "secret")
        assert "60 prompt tokens came from the server's cache" in bench(url, tmp_path, *flags).stdout
    request = backend.requests[-1]
    assert (request.ignore_eos, request.sampling.top_k) == (False, 5)
    assert request.prompt.messages[0].content[10] == "é"


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([token("a")], "ended its stream"),
        ([token("a"), {"error": {"message": "out of memory"}}], "out of memory"),
        ([token("", "stop")], "no token"),
        (["nonsense"], "No usable answer"),
    ],
)
def test_a_broken_stream_is_an_error(tmp_path, chunks, message):
    with other_server(lambda body: chunks) as url:
        assert message in str(bench(url, tmp_path).exception)


def test_lengths_are_typed_as_for_serve():
    def read(name, *flags):
        return command.commands[name].make_context(name, ["host:1", *flags]).params

    sweep = read("server", "--prompt-tokens", "64,512, 4k", "--new-tokens", "1K")
    assert (sweep["prompt_tokens"], sweep["new_tokens"]) == ([64, 512, 4096], 1024)
    agents = read("agents", "--context", "100K")
    assert (agents["context"], agents["turn_tokens"]) == ([102400], 3800)
    for typed in ("4,096", "131,072", "32.768", "0", "-1", "1.5", "64,"):
        with pytest.raises(click.BadParameter):
            read("server", "--prompt-tokens", typed)


def test_no_server_and_bad_flags(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "Connection refused" in str(bench(f"http://{address}", tmp_path).exception)
        assert f"http://{address}/v1/models: " in str(bench(address, tmp_path).exception)
        assert "not a server's URL" in str(bench(f"ftp://{address}", tmp_path).exception)
        for flag, value in {"--concurrency": "1,0", "--extra": "[]", "--text": str(tmp_path / "none")}.items():
            assert f"Invalid value for '{flag}'" in bench(f"http://{address}", tmp_path, flag, value).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["results.json", "samples.csv", "plot.svg"])
def test_a_file_of_the_user_in_the_folder_is_kept(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with other_server(three_words) as url:
        assert f"{name} was not written by this command" in str(bench(url, tmp_path).exception)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_what_is_left_of_our_own_run_is_replaced(tmp_path):
    with other_server(three_words) as url:
        bench(url, tmp_path)
        (tmp_path / "results.json").unlink()
        assert bench(url, tmp_path).exit_code == 0


def test_a_plot_replaces_only_a_plot(tmp_path):
    def plot(out):
        return CliRunner().invoke(command, ["plot", str(tmp_path), "--out", str(out)])

    with other_server(three_words) as url:
        bench(url, tmp_path)
    logo = '<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="40"></svg>'
    (tmp_path / "logo.svg").write_text(logo)
    assert "left as it is" in str(plot(tmp_path / "logo.svg").exception)
    assert (tmp_path / "logo.svg").read_text() == logo
    assert plot(tmp_path / "plot.svg").exit_code == 0
    assert plot("-").stdout == (tmp_path / "plot.svg").read_text()


def test_runs_are_kept_and_overlaid(tmp_path):
    folders, picture = [tmp_path / "first", tmp_path / "second"], tmp_path / "both.svg"
    with other_server(three_words) as url:
        for folder in folders:
            bench(url, folder, "--prompt-tokens", "20,40")
        assert "earlier run" in str(bench(url, folders[0]).exception)
    plot = ["plot", *map(str, folders), "--out", str(picture)]
    assert CliRunner().invoke(command, plot).exit_code == 0
    svg = ElementTree.parse(picture)
    assert {"first: <other>", "second: <other>"} <= {text.text for text in svg.iterfind(".//{*}text")}
    marks = list(svg.find("{*}g").iterfind("{*}circle"))
    first_tokens = [case.figures.first_token_s.p50 for folder in folders for case in results.load(folder)[0].cases]
    assert [float(mark[0].text) for mark in marks] == pytest.approx(first_tokens, rel=1e-3)
    assert len({mark.get("fill") for mark in marks}) == 2

    (folders[0] / "results.json").write_text(json.dumps({"version": 3}))
    assert "version 3" in str(CliRunner().invoke(command, plot).exception)
    (folders[0] / "results.json").unlink()
    assert "does not hold the results" in str(CliRunner().invoke(command, plot).exception)
