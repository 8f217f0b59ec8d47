import io
import logging
import re
import sys
import time

import numba
import pytest
import triton

from ktlite import waiting as waits
from ktlite.checkpoint.progress import progress
from ktlite.engine.compiling import compiling
from ktlite.logs import WAITING
from ktlite.waiting import echo, waiting
from tests.server.live_server import wait_until


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        lines = []
        for written in self.getvalue().split("\n"):
            line = ""
            for piece in written.split("\r"):
                line = piece.removeprefix("\x1b[K") if piece.startswith("\x1b[K") else piece + line[len(piece) :]
            lines.append(line)
        return lines


@pytest.fixture
def until_logged(monkeypatch, caplog):
    monkeypatch.setattr(waits, "LOG_INTERVAL_S", 0.01)
    caplog.set_level(logging.INFO, WAITING)

    def wait(pattern):
        caplog.clear()
        wait_until(lambda: any(re.fullmatch(pattern, message) for message in caplog.messages))

    return wait


def test_a_log_hears_of_the_innermost_wait_even_if_it_stands_still(until_logged):
    with waiting("Starting"):
        until_logged(r"Starting: \d+ s so far")
        with progress("Loading", 4 << 30) as advance:
            until_logged(r"Loading: 0.00 of 4.00 GB, \d+ s so far")
            advance(1 << 30)
            until_logged(r"Loading: 1.00 of 4.00 GB, about \d+ s left, \d+ s so far")
        until_logged(r"Starting: \d+ s so far")


def test_a_short_wait_says_nothing(caplog, capsys):
    caplog.set_level(logging.INFO, WAITING)
    with waiting("Starting"):
        pass
    assert not caplog.messages and not capsys.readouterr().err


def test_a_terminal_has_one_line_that_gives_way_to_output_and_is_gone_after_an_error(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(waits, "_REDRAW_INTERVAL_S", 0.05)
    with pytest.raises(KeyboardInterrupt), waiting("Measuring"):
        wait_until(lambda: terminal.screen()[0].startswith("Measuring: "))
        echo("ok")
        wait_until(lambda: terminal.screen()[1].startswith("Measuring: "))
        raise KeyboardInterrupt
    assert terminal.screen() == ["ok", ""]


def test_a_quiet_wait_leaves_a_half_written_line_alone(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(waits, "_REDRAW_INTERVAL_S", 0.001)
    with waiting("Generating", quiet_s=60):
        time.sleep(0.02)
    assert not sys.stderr.getvalue()


def test_what_numba_and_triton_compile_is_counted(until_logged):
    with compiling("Checking"):
        assert numba.njit(lambda x: x + 1)(1) == 2
        for cache_hit in (True, False):
            triton.knobs.compilation.listener(src=None, metadata={}, metadata_group={}, times=None, cache_hit=cache_hit)
        until_logged(r"Checking: 2 functions compiled, \d+ s so far")
    assert triton.knobs.compilation.listener is None
