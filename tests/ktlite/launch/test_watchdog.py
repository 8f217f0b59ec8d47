import importlib.util
import itertools
import sys

import pytest

from ktlite.launch.watchdog import STAGES, TICK_S, Heartbeat, Watchdog, heartbeat_of

DECODE, PREFILL = STAGES["ktlite.engine.decoding"], STAGES["ktlite.engine.prefilling"]
LOADING, COMPILING = STAGES["ktlite.engine.assembly"], STAGES["triton.compiler.compiler"]


def first_verdict(watchdog, seconds, heartbeats, stepping=False, stopped=False):
    """The seconds that passed until the verdict, and its words."""
    for tick, heartbeat in zip(range(int(seconds / TICK_S)), heartbeats, strict=False):
        if verdict := watchdog.tick(heartbeat, stopped=stopped, stepping=stepping):
            return round(tick * TICK_S), verdict
    return None


def still(stage):
    return itertools.repeat(Heartbeat(stage, 1))


def moving(stage):
    return (Heartbeat(stage, place) for place in itertools.count())


def test_a_thread_that_stands_still_or_holds_the_interpreter_is_stuck():
    for heartbeats in (still(DECODE), itertools.chain([Heartbeat(DECODE, 1)], itertools.repeat(None))):
        assert first_verdict(Watchdog(), 999, heartbeats) == (30, "was stuck for 30 s (stage: decode)")


def test_a_step_that_runs_in_circles_is_stuck():
    assert first_verdict(Watchdog(), 999, moving(DECODE)) == (300, "was stuck for 300 s (stage: decode)")


def test_a_stopped_process_is_noticed_soon_but_a_short_stop_is_forgiven():
    watchdog = Watchdog()
    assert not first_verdict(watchdog, 2, still(PREFILL), stopped=True)
    assert not first_verdict(watchdog, 1, still(PREFILL))
    seconds, verdict = first_verdict(watchdog, 9, itertools.repeat(None), stopped=True)
    assert seconds == 3 and "frozen" in verdict and "prefill" in verdict


def test_a_long_step_is_named_every_few_seconds():
    def delays(stepping):
        watchdog = Watchdog()
        for _ in range(int(12 / TICK_S)):
            watchdog.tick(Heartbeat(COMPILING, 1), stopped=False, stepping=stepping)
            yield watchdog.delay()

    said = [f"A step is taking long: compiling a kernel, {seconds} s so far" for seconds in (5, 10)]
    assert list(filter(None, delays(False))) == said
    assert not any(delays(True)) and not any(delays(None))


def test_slow_work_is_no_hang():
    watchdog = Watchdog()
    assert not first_verdict(watchdog, 4 * 3600, moving(LOADING), stepping=None)
    assert not first_verdict(watchdog, 3600, still(DECODE), stepping=True)
    assert not first_verdict(watchdog, 500, still(COMPILING))
    assert not first_verdict(watchdog, 10, still(DECODE))  # in the step that compiled
    for _ in range(43):
        assert not first_verdict(watchdog, 1, still(PREFILL), stepping=True)
        assert not first_verdict(watchdog, 170, still(PREFILL))


def test_loading_can_be_stuck_too():
    assert first_verdict(Watchdog(), 999, still(LOADING), stepping=None)[0] == 600


def called_through(*modules):
    def call():
        return heartbeat_of(sys._getframe())

    for name in reversed(modules):
        call = eval("lambda: inner()", {"__name__": name, "inner": call})
    return call()


def test_the_innermost_known_module_names_the_stage():
    assert called_through("ktlite.engine.service", "ktlite.engine.decoding", "torch").stage == DECODE
    assert called_through("ktlite.engine.decoding", "triton.compiler.compiler", "subprocess").stage == COMPILING


def test_filling_memory_counts_as_moving_only_while_loading():
    for module, moves in (("ktlite.engine.assembly", True), ("ktlite.engine.decoding", False)):
        filled = [(called_through(module), b"x" * (64 << 20)) for _ in range(2)]
        assert (filled[0][0] != filled[1][0]) == moves


@pytest.mark.parametrize("module", STAGES)
def test_the_stages_name_real_modules(module):
    assert importlib.util.find_spec(module)


def test_a_step_whose_other_thread_waits_for_the_drive_is_not_stuck():
    assert importlib.util.find_spec("ktlite.experts.disk")
    waiting = eval("lambda: sys._getframe()", {"__name__": "ktlite.experts.disk", "sys": sys})()
    heartbeat = heartbeat_of(sys._getframe(), [waiting])
    assert not first_verdict(Watchdog(), 3000, itertools.repeat(heartbeat))
