"""Tells linear work from quadratic without a clock."""

import sys


def calls_made(work, count):
    calls = 0

    def note(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(note)
    try:
        work(count)
    finally:
        sys.setprofile(None)
    return calls


def assert_linear(work):
    assert calls_made(work, 200) < 5 * calls_made(work, 50)
