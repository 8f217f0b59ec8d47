"""Work and memory grow no faster than the request. Lines run stand in for time."""

import sys
from functools import partial

import pytest

from ktlite.checkpoint import open_checkpoint
from ktlite.frontend.prompter import Prompter
from ktlite.server.backend import InvalidRequest
from tests.ktlite.family.chat.checkpoints import small_v4
from tests.soak.sized_requests import CASES, LIMITS, USUAL, handle, peak_bytes, request


@pytest.fixture(scope="module")
def prompter(tmp_path_factory):
    return Prompter(open_checkpoint(small_v4(tmp_path_factory.mktemp("text"))))


def lines_run(work):
    lines, previous = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("measure", [lines_run, peak_bytes])
@pytest.mark.parametrize(("api", "kind"), CASES)
def test_ten_times_the_usual_request(prompter, api, kind, measure):
    counts = 2, USUAL[kind], 10 * USUAL[kind]  # the first only warms up
    bodies = [request(api, kind, count, f"{api} {measure.__name__} {count:04}") for count in counts]
    _, usual, tenfold = (measure(partial(handle, prompter, api, body)) for body in bodies)
    assert tenfold < 12 * usual


@pytest.mark.parametrize(("api", "kind"), CASES)
def test_past_a_limit_nothing_is_rendered(api, kind):
    class Untouchable:
        def prepare(self, request, engine):
            pytest.fail("the request reached the prompter")

    with pytest.raises(InvalidRequest, match=str(LIMITS[kind])):
        handle(Untouchable(), api, request(api, kind, LIMITS[kind] + 1, "x"))
