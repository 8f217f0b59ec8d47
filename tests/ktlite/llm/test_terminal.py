"""`ktlite chat` as a process, on a terminal of its own."""

import os
import pty
import select
import signal
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

from ktlite.cli.chat import command
from ktlite.server import ServerSettings
from ktlite.server.backend import BackendError
from tests.server.live_server import serving, wait_until
from tests.server.scripted_backend import ANSWER, ScriptedBackend, finish, say, think

CHAT = [sys.executable, "-m", "ktlite", "chat"]


class Terminal:
    def __init__(self, *arguments):
        self._ours, theirs = pty.openpty()
        # Tests that were started in the background ignore Ctrl-C, and would pass that on.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.process = subprocess.Popen([*CHAT, *arguments], stdin=theirs, stdout=theirs, stderr=theirs)
        signal.signal(signal.SIGINT, inherited)
        os.close(theirs)

    def read(self, until="\n> "):
        seen = b""
        while until.encode() not in seen:
            assert select.select([self._ours], [], [], 30)[0], seen
            seen += os.read(self._ours, 4096)
        return seen.decode()

    def type(self, text, until="\n> "):
        os.write(self._ours, text.encode())
        return self.read(until)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
def url(backend):
    with serving(backend, ServerSettings()) as url:
        yield url


@pytest.fixture
def terminal(url):
    terminal = Terminal(url, "--system", "Be brief.")
    terminal.read()
    yield terminal
    terminal.close()


def heard(backend):
    return [message.content for message in backend.prompt.messages]


def test_a_conversation(terminal, backend):
    screen = terminal.type("Capital?\n")
    assert "\x1b[2mHm\x1b[0m" in screen and "\r\nParis ✓\r\n" in screen and "6 tokens" in screen
    terminal.type('"""Two\n', until="… ")
    terminal.type('lines"""\n')
    assert heard(backend) == ["Be brief.", "Capital?", "Paris ✓", "Two\nlines"]
    terminal.type("/undo\n")
    terminal.type("Again\n")
    assert heard(backend) == ["Be brief.", "Capital?", "Paris ✓", "Again"]
    terminal.type("/clear\n")
    assert "/undo" in terminal.type("/nonsense\n")
    backend.script = [*say("\x1b[2Jclean"), *finish()]
    assert "\x1b[2J" not in terminal.type("Anew\n")
    assert heard(backend) == ["Be brief.", "Anew"]
    terminal.type("\x04", until="\n")
    assert terminal.process.wait(10) == 0


def test_it_goes_on_after_ctrl_c_and_after_an_error(terminal, backend):
    backend.script = [*say("Once upon"), threading.Event()]
    terminal.type("Story\n", until="Once upon")
    terminal.process.send_signal(signal.SIGINT)
    assert "Stopped" in terminal.read()
    wait_until(lambda: backend.open_streams == 0)
    backend.script = [*say("Half"), BackendError("the pool broke")]
    assert "the pool broke" in terminal.type("Lost\n")
    backend.script = ANSWER
    terminal.type("More\n")
    assert heard(backend) == ["Be brief.", "Story", "Once upon", "More"]


def test_a_long_prefill_is_not_silent(terminal, backend):
    prefilled = threading.Event()
    backend.script = [prefilled, *ANSWER]
    terminal.type("Capital?\n", until="Waiting for the first token: 1 s so far")
    prefilled.set()
    assert "Paris" in terminal.read()


def test_piped_input_gets_only_the_answer(url, backend):
    flags = ["--no-think", "--temperature", "0", "--max-tokens", "9"]
    result = CliRunner().invoke(command, [f"{url}/v1/", *flags], input="One\nmessage\n")
    assert result.stdout == "Paris ✓\n"
    [request] = backend.requests
    assert heard(backend) == ["One\nmessage"]
    assert (request.prompt.thinking, request.sampling.temperature, request.max_tokens) == (False, 0, 9)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([*think("Hm"), *finish("length")], "before the answer began"),
        ([*think("Hm"), *say("\n"), *finish("length")], "before the answer began"),
        ([*think("Hm"), *finish()], "without an answer"),
    ],
)
def test_piped_input_without_an_answer_fails(url, backend, script, message):
    backend.script = script
    result = CliRunner().invoke(command, [url], input="Hi")
    assert result.exit_code == 1 and message in str(result.exception) and not result.stdout.strip()


def test_a_message_and_a_key_that_are_not_ascii(backend, monkeypatch):
    monkeypatch.setenv("KTLITE_API_KEY", "clé €")
    with serving(backend, ServerSettings(api_key="clé €")) as url:
        assert CliRunner().invoke(command, [url], input=b"caf\xe9").stdout == "Paris ✓\n"
        assert heard(backend) == ["caf\ufffd"]
        assert "No usable answer" in str(CliRunner().invoke(command, [f"{url}/é"], input="Hi").exception)


def test_host_and_port_name_a_server(url, backend):
    flags = ["--reasoning", "on", "--reasoning-effort", "max", "--top-p", "50%"]
    assert CliRunner().invoke(command, [url.removeprefix("http://"), *flags], input="Hi").stdout == "Paris ✓\n"
    [request] = backend.requests
    assert (request.prompt.thinking, request.prompt.effort, request.sampling.top_p) == (True, "max", 0.5)


def test_the_help_lists_no_flag_of_the_server():
    text = CliRunner().invoke(command, ["--help"]).stdout
    assert "--gpu-experts" in text and "--port" not in text and "--in-process" not in text


def test_a_url_takes_no_settings_of_the_engine(url):
    result = CliRunner().invoke(command, [url, "--gpu-experts", "4"])
    assert result.exit_code == 2 and "--gpu-experts is for loading" in result.stderr


def test_it_loads_a_model_itself(counter):
    flags = ["--device", "cpu", "--cpu-threads", "1", "--max-model-len", "256", "--max-tokens", "4"]
    result = subprocess.run([*CHAT, counter, *flags], input="w100", capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["w8", "w9"] and "cut short" in result.stderr
